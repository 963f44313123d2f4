"""No program of ours runs for a read or a write, by the kernel's own counts."""

import os
import socket
from itertools import pairwise

import cmtrace
from cmtrace.loader.bpf import enable_statistics
from tests.conftest import IN_GUEST
from tests.live import actors
from tests.live.world import PORT

#: An emulated guest takes minutes over a million, so there it does that only on request.
CALLS = int(os.getenv("DATA_PATH_CALLS", 10_000 if IN_GUEST else 1_000_000))
PARTS = 10


def chatter(calls):
    with actors.listen("127.0.0.1", PORT) as listener, actors.connect("127.0.0.1", PORT) as ours:
        ours.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with actors.take(listener) as theirs:
            for _ in range(calls // 2):
                os.write(ours.fileno(), b"x")
                os.read(theirs.fileno(), 1)


def test_reads_and_writes_run_no_program(net, how):
    """The counts take in the whole host's connections and drops. Those can only add, so the work
    is done in parts, and the quietest part stands for each."""
    statistics = enable_statistics()
    with cmtrace.trace(netns=net.near.inode, events="all", **how) as tracer:
        totals = [0]
        for _ in range(PARTS):
            net.client.begin(chatter, CALLS // PARTS)
            net.client.result(timeout=1200)
            totals.append(
                sum(each.runs for each in tracer.source.tracers[0].probes.runs().values())
            )
    os.close(statistics)
    runs = PARTS * min(after - before for before, after in pairwise(totals))
    print(f"{runs} runs of our programs during {CALLS:,} reads and writes")
    assert 0 < runs < 1000
