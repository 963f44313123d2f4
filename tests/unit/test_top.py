"""What `top` counts and builds, without a terminal."""

import sys

import pytest

from cmtrace.model.batch import Backlog, Batch
from cmtrace.views.groups import MAX_GROUPS, Groups
from cmtrace.views.top import DEFAULT_BY, Top
from tests.unit.samples import event

REFUSED = {"ok": False, "errno": "ECONNREFUSED", "cause": "no_listener"}
HEIGHT = 30


class FakeScreen:
    typed = ""

    def keys(self):
        return self.typed

    def height(self):
        return HEIGHT

    def resized(self):
        return False

    def draw(self, title, sections, keys):
        self.totals, (self.table, self.causes, self.open, self.queues) = title[1], sections


def start(sort="count", limit=None, backlogs=()):
    screen = FakeScreen()
    return Top(screen, DEFAULT_BY, sort, limit, lambda: backlogs, lambda: None), screen


def scan(ports):
    """In batches of 100, with an interval's end after each 3,000."""
    for first in range(1, ports, 100):
        events = [event(port=port, comm="nmap", **REFUSED) for port in range(first, first + 100)]
        yield Batch(events, interval_end="now" if (first + 99) % 3000 == 0 else None)


def lines_run(function):
    """A measure of work that, unlike time, is the same on every run."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(before)
    return lines


def test_a_scan_costs_in_proportion_to_its_ports():
    def work(ports):
        top, batches = start()[0], [*scan(ports)]
        return lines_run(lambda: [top.add(batch) for batch in batches])

    assert work(27_000) < 4 * work(9_000)


def test_a_scan_loses_no_count_and_no_service():
    top, screen = start()
    top.add(Batch([event(handshake_ns=10**6)] * 3, other=[event(count=4, **REFUSED)]))
    top.add(Batch([event("lost", ok=False, count=13)]))
    for batch in scan(60_000):
        top.add(batch)
    assert "3 connects, 0 accepts, 60,004 failed, 13 lost; handshake p50 1.00 ms" in screen.totals
    assert screen.table.rows[0][:2] == ["psql", "5432"] and screen.table.rows[0][3] == "3"
    assert len(screen.table.rows) == HEIGHT < screen.table.length <= MAX_GROUPS
    screen.typed = "g"
    top.press()
    assert [(row[1], row[5]) for row in screen.table.rows] == [
        ("nmap", "60,000"),
        ("psql", "0"),
        ("(other)", "4"),
    ]


def test_folded_groups_keep_their_counts_times_and_rates():
    groups = Groups(["port"], now=0)
    for second in (1, 2):
        ports = range(second * 10_000, second * 10_000 + 6_000)
        batch = Batch([event(port=port, handshake_ns=port) for port in ports])
        groups.add(batch.events, [], batch.timings())
        groups.end_interval(second)
    keys = groups.first(len(groups), "rate")
    assert len(keys) <= MAX_GROUPS and keys[-1] is None
    assert sum(groups.figures(key).connects for key in keys) == 12_000
    assert sum(groups.figures(key).handshakes.samples.total() for key in keys) == 12_000
    assert sum(map(groups.rate, keys)) == 12_000 / 2


def test_the_rate_is_of_the_last_three_seconds_and_the_order_follows_it():
    groups, seen = Groups(["port"], now=0), []
    script = {1: [event(port=1, count=30)], 2: [event(port=2, count=6)]}
    for second in range(1, 6):
        if second in script:
            groups.add(script[second], [], [])
        groups.end_interval(second)
        seen.append((groups.rate((1,)), groups.rate((2,)), *groups.first(1, "rate")[0]))
    assert seen == [(30, 0, 1), (15, 3, 1), (10, 2, 1), (0, 2, 2), (0, 0, 1)]


def test_an_idle_table_is_not_ranked_again():
    groups = Groups(["port"], now=0)
    groups.add([event(port=port) for port in range(MAX_GROUPS)], [], [])

    def tick(second):
        groups.end_interval(second)
        groups.first(HEIGHT, "p99")

    work = [lines_run(lambda second=second: tick(second)) for second in range(1, 7)]
    assert work[0] > MAX_GROUPS and work[-1] < 100


@pytest.mark.parametrize(("limit", "length"), [(None, 100), (3, 3)])
def test_only_a_screenful_of_rows_is_built_and_the_rest_counted(limit, length):
    backlogs = [Backlog("::", port, "nginx", 1, port == 7777, 128, 0) for port in range(10_000)]
    top, screen = start(limit=limit, backlogs=backlogs)
    top.add(Batch([event(port=port) for port in range(100)], interval_end="now"))
    assert (len(screen.table.rows), screen.table.length) == (min(length, HEIGHT), length)
    assert (len(screen.queues.rows), screen.queues.length) == (HEIGHT, 10_000)
    assert screen.queues.rows[0][0] == "[::]:7777"
