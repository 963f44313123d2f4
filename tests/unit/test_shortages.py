"""What is said when a map, or the memory for one, runs out."""

import resource

import pytest

from cmtrace.host import privileges
from cmtrace.loader.objects import open_object
from cmtrace.model import shortages


def test_every_shortage_has_words_and_only_those_that_the_option_cures_advise_it():
    names = [name.lower() for name in open_object("tcp").types.enum("shortage")]
    advised = [name for name in names if "--max-connections" in shortages.warning(name, 2)]
    assert advised == ["connections", "older_sockets"]


@pytest.mark.parametrize(
    ("release", "limit", "blamed"),
    [((5, 10), 65536, True), ((5, 10), resource.RLIM_INFINITY, False), ((5, 11), 65536, False)],
)
def test_locked_memory_is_blamed_only_where_it_counts(monkeypatch, release, limit, blamed):
    monkeypatch.setattr(privileges, "kernel_release", lambda: release)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    assert ("limited to 64 KiB: use `ulimit -l" in str(privileges.memory_lock_remedy())) == blamed
