"""The one file on a Debian 11 with its own kernel, and on arm64."""

import json
import re
from functools import cache

import pytest

from tests.guest.project import REPOSITORY

pytestmark = pytest.mark.whole_matrix

_MANIFEST = (REPOSITORY / "deploy/daemonset.yaml").read_text()
_OF_THE_POD = ",+".join(["-all", *re.findall(r"^ +- ([A-Z_]+) #", _MANIFEST, re.M)]).lower()
#: Debian 11 limits locked memory so. Each run leaves its events, and what it said.
_SCRIPT = f"""
ulimit -l 64
file=dist/cmtrace-$(uname -m) knock="--json -- busybox nc 127.0.0.1 81"
run() {{ name=$1; shift; "$@" >results/$name.out 2>results/$name.err; }}
run refused $file $knock
run limit $file -- busybox sh -c 'ulimit -l'
run demo $file demo --json
run pod setpriv --bounding-set={_OF_THE_POD} $file $knock
run no_syslog setpriv --bounding-set={_OF_THE_POD},-syslog $file $knock
run no_resource setpriv --bounding-set={_OF_THE_POD},-sys_resource $file $knock
uname -r >results/release
"""


@pytest.fixture(scope="module")
def said_on(on_guest):
    @cache
    def boot(system):
        results = on_guest(system, ["sh", "-c", _SCRIPT])
        return {each.name: each.read_text() for each in results.iterdir()}

    return boot


def outcomes(said, run):
    events = map(json.loads, said[f"{run}.out"].splitlines())
    return [(each["comm"], each["errno"], each["cause"]) for each in events]


@pytest.mark.parametrize(("system", "release"), [("bullseye", "5.10."), ("arm64", "6.1.")])
def test_it_traces_a_refused_connect(said_on, system, release):
    said = said_on(system)
    assert said["release"].startswith(release)
    assert "Connection refused" in said["refused.err"] and "(libbpf)" in said["refused.err"]
    for run in ("refused", "pod"):
        assert outcomes(said, run) == [("busybox", "ECONNREFUSED", "no_listener")]
    assert "64" in said["limit.out"].splitlines()
    causes = {cause for _, _, cause in outcomes(said, "demo")}
    assert causes >= {"address_in_use", "no_listener", "unread_data"}


def test_only_the_old_kernel_needs_two_of_the_daemonsets_capabilities(said_on):
    old, new = said_on("bullseye"), said_on("arm64")
    assert "locked memory" in old["no_resource.err"] and outcomes(old, "no_resource") == []
    assert "kallsyms" in old["no_syslog.err"]
    assert outcomes(old, "no_syslog") == [("busybox", "ECONNREFUSED", "refused")]
    assert outcomes(new, "no_syslog") == outcomes(new, "no_resource") == outcomes(new, "pod")
