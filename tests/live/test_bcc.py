"""BCC on the host that it traces."""

import json
import os
import shutil
from pathlib import Path

import pytest

from cmtrace.loader import bcc
from tests.live import loads
from tests.live.world import PORT, SERVER
from tests.program import cmtrace, hiding

pytestmark = pytest.mark.own_run

#: An emulated guest takes minutes even over one program.
PATIENCE_S = 1200


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A copy that a test may change."""
    monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path / "cache"))
    return shutil.copytree(bcc.CACHE, tmp_path / "cache")


def change_program(cache, name, code):
    (path,) = cache.glob("tcp-*.json")
    programs = json.loads(path.read_text()) | {name: code}
    path.write_text(json.dumps({name: code for name, code in programs.items() if code}))


def sees_a_refusal(net, tracer):
    net.client.call(loads.knock, SERVER[4], [PORT, 81])
    seen = [(row["event"], row["port"], row["cause"]) for row in tracer.rows()]
    return sorted(seen) == [("connect", PORT, "no_listener"), ("reject", PORT, "no_listener")]


def test_it_compiles_here_says_so_and_keeps_the_result(net, program, cache):
    change_program(cache, "kfree_skb__tracepoint", None)  # the one that finds the cause
    for first in (True, False):
        tracer = program.json("--engine", "bcc", scope=["--port", PORT], patience_s=PATIENCE_S)
        assert tracer.err.read_text().startswith("cmtrace: compiling the tcp probes") == first
        assert sees_a_refusal(net, tracer)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("mount -t tmpfs none /sys/kernel/btf", "no BTF"),
        ("mount --bind /dev/null $(realpath /usr/lib/*/libbpf.so.1)", "needs libbpf.so.1"),
    ],
    ids=["no_btf", "no_libbpf"],
)
def test_auto_takes_it_and_says_why(net, program, script, reason):
    tracer = program.json(scope=["--port", PORT], prefix=hiding(script))
    why, banner = tracer.err.read_text().splitlines()
    assert "using BCC" in why and reason in why and banner.endswith("kprobe hooks (BCC)")
    assert sees_a_refusal(net, tracer)


def test_a_refused_program_is_our_bug_and_other_hooks_are_tried(cache):
    change_program(cache, "tcp_v4_err__kprobe", "9500000000000000")  # it exits with no result
    said = cmtrace("--engine", "bcc", "--duration", "1ms").stderr
    assert "with syscall hooks (BCC)" in said
    (line,) = [line for line in said.splitlines() if "kprobe hooks are not used: a bug in" in line]
    log = Path(line.split()[-1]).read_text()
    assert "tcp_v4_err__kprobe" in log and "R0 !read_ok" in log and os.uname().release in log
