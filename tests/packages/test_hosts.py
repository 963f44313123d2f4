"""The one file on a Debian 11 with its own kernel, and on arm64."""

import json

import pytest

pytestmark = pytest.mark.whole_matrix

#: Debian 11 limits locked memory so. Each run leaves its events, and what it said.
_SCRIPT = """
ulimit -l 64
run() { name=$1; shift; dist/cmtrace-$(uname -m) "$@" >results/$name.out 2>results/$name.err; }
run refused --json -- busybox nc 127.0.0.1 81
run limit -- busybox sh -c 'ulimit -l'
run demo demo --json
uname -r >results/release
"""


@pytest.mark.parametrize(("system", "release"), [("bullseye", "5.10."), ("arm64", "6.1.")])
def test_it_traces_a_refused_connect(on_guest, system, release):
    results = on_guest(system, ["sh", "-c", _SCRIPT])
    said = {each.name: each.read_text() for each in results.iterdir()}
    print(said)
    assert said["release"].startswith(release)
    assert "Connection refused" in said["refused.err"] and "(libbpf)" in said["refused.err"]
    (event,) = map(json.loads, said["refused.out"].splitlines())
    assert (event["comm"], event["errno"], event["cause"]) == (
        "busybox",
        "ECONNREFUSED",
        "no_listener",
    )
    assert "64" in said["limit.out"].splitlines()
    causes = {json.loads(line)["cause"] for line in said["demo.out"].splitlines()}
    assert causes >= {"address_in_use", "no_listener", "unread_data"}
