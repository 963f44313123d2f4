"""Cgroups that are named as a container runtime names them."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from cmtrace.host import cgroups
from tests.conftest import IN_GUEST

CONTAINER = "ab12" * 16
POD = "0d5e3f1a-7c44-4b6e-9a10-2f8e6b1c9d07"
#: Mounting cgroup v1 takes a controller from the whole machine. So a test with this mark runs on a
#: host that has it mounted, and otherwise only in a guest that is asked for its file.
with_cgroup_v1 = pytest.mark.native if cgroups.v1_hierarchy() else pytest.mark.own_run


@contextmanager
def container_cgroup():
    own = Path(cgroups.Tree().point, f"cmtrace-test-{os.getpid()}")
    pod = own / f"kubepods-burstable-pod{POD.replace('-', '_')}.slice"
    leaf = pod / f"cri-containerd-{CONTAINER}.scope"
    leaf.mkdir(parents=True)
    try:
        yield leaf
    finally:
        for folder, _, _ in os.walk(own, topdown=False):
            Path(folder).rmdir()


class Cgroups:
    """Makes cgroups below one of its own, in one tree."""

    def __init__(self, point):
        self.path = f"/cmtrace-names-{os.getpid()}"
        self._top = Path(point + self.path)

    def put(self, actor, path):
        (self._top / path).mkdir(parents=True, exist_ok=True)
        (self._top / path / "cgroup.procs").write_text(str(actor.pid))

    def remove(self, path=""):
        for folder, _, _ in os.walk(self._top / path, topdown=False):
            Path(folder).rmdir()


@contextmanager
def memory_limit(pid, limit):
    """Turns on a controller for the whole machine, so it is only for a guest. Gives a function that
    counts the OOM killer's victims. The process must have gone by the end."""
    assert IN_GUEST
    root = Path(cgroups.Tree().point)
    (root / "cgroup.subtree_control").write_text("+memory")
    own = root / f"cmtrace-limit-{pid}"
    own.mkdir()
    try:
        (own / "memory.max").write_text(str(limit))
        (own / "cgroup.procs").write_text(str(pid))
        yield lambda: int((own / "memory.events").read_text().partition("oom_kill ")[2].split()[0])
    finally:
        own.rmdir()
