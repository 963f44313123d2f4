"""No program of ours runs for a read or a write, by the kernel's own counts."""

import os
import socket

import cmtrace
from cmtrace.kernel.syscalls import Bpf, bpf
from tests.conftest import IN_GUEST
from tests.live import actors
from tests.live.world import PORT

#: An emulated guest takes minutes over a million, so there it does that only on request.
CALLS = int(os.getenv("DATA_PATH_CALLS", 10_000 if IN_GUEST else 1_000_000))


def chatter(calls):
    with actors.listen("127.0.0.1", PORT) as listener, actors.connect("127.0.0.1", PORT) as ours:
        ours.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with actors.take(listener) as theirs:
            for _ in range(calls // 2):
                os.write(ours.fileno(), b"x")
                os.read(theirs.fileno(), 1)


def test_reads_and_writes_run_no_program(net, how):
    statistics = bpf(Bpf.ENABLE_STATS, "I", 0)
    with cmtrace.trace(netns=net.near.inode, events="all", **how) as tracer:
        net.client.begin(chatter, CALLS)
        net.client.result(timeout=1200)
        runs = sum(each.runs for each in tracer.source.tracers[0].probes.runs().values())
    os.close(statistics)
    print(f"{runs} runs of our programs during {CALLS:,} reads and writes")
    assert 0 < runs < 1000
