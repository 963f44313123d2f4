"""Counting in the kernel gives what the events give."""

from collections import Counter

import pytest

from cmtrace import api
from cmtrace.model.filters import parse_filters
from cmtrace.model.options import Counting, Options
from cmtrace.views.latency import Latency
from cmtrace.views.tables import Layout
from tests.live import loads
from tests.live.world import PORT, SERVER


def test_the_kernel_counts_by_field_and_times_each_phase(net, how):
    filters = parse_filters({"netns": [net.near.inode, net.far.inode]})
    options = Options(counting=Counting(("pid", "port"), timing=True), phases=None, **how)
    counts, latency = Counter(), Latency(Layout(()))
    with api.open_trace(filters, options) as events:
        loads.exchange(net, SERVER[4], PORT, 23)
        net.client.call(loads.knock, SERVER[6], [80] * 13)
        events.stop()
        for batch in events.batches():
            latency.add(batch)
            for event in batch.events:
                counts[event.event, event.pid, event.port, event.cause] += event.count
    client, server = net.client.pid, net.server.pid
    assert counts == {
        ("listen", server, PORT, None): 1,
        ("connect", client, PORT, None): 23,
        ("accept", server, PORT, None): 23,
        ("close", client, PORT, None): 23,
        ("close", server, PORT, None): 23,
        ("connect", client, 80, "no_listener"): 13,
        ("reject", None, 80, "no_listener"): 13,
    }
    phases = ["socket", "app", "route", "handshake", "wakeup", "setup", "runqueue", "accept_queue"]
    expected = dict.fromkeys(["handshake"] if how["hooks"] == "tracepoint" else phases, 23)
    assert {row["phase"]: row["count"] for row in latency.rows()} == expected


@pytest.mark.native
def test_one_dropped_syn_in_fifty_shows_in_the_maximum_only(net, program):
    net.far.firewall("input", "tcp flags == syn numgen inc mod 1000 == 25 drop")
    counted, streamed = program.json("latency"), program.json("--events", "connect")
    loads.exchange(net, SERVER[4], PORT, 50)
    (row,) = [row for row in counted.rows() if row["phase"] == "handshake"]
    assert row["count"] == 50 and row["p90_ns"] < 0.5e9 < row["max_ns"] == row["p99_ns"]
    assert row["max_ns"] == pytest.approx(max(e["handshake_ns"] for e in streamed.rows()), rel=0.01)


@pytest.mark.native
def test_intervals_add_up(net, program):
    tracer = program.json("summary", "--by", "event", "--events", "connect", "--interval", "50ms")
    net.client.call(loads.churn, PORT, 5003)
    rows = tracer.rows()
    assert sum(row["count"] for row in rows) == 5003
    assert len({row["time"] for row in rows}) == len(rows)
