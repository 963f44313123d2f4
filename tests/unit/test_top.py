"""What `top` counts and builds, without a terminal."""

import os
import re
import sys
from itertools import takewhile

import pytest

from cmtrace.errors import CmtraceError
from cmtrace.host.widths import width_of
from cmtrace.model.batch import Backlog, Batch
from cmtrace.model.filters import Filters
from cmtrace.run.row_trace import narrowed
from cmtrace.views.groups import MAX_GROUPS, Groups
from cmtrace.views.keys import parse_keys
from cmtrace.views.top import DEFAULT_BY, Top
from tests.unit.samples import event

REFUSED = {"ok": False, "errno": "ECONNREFUSED", "cause": "no_listener"}
HEIGHT = 30
LONG_V6 = "2001:db88:85a3:1234:5678:8a2e:3700:7334"


class FakeScreen:
    def __init__(self, width):
        self.width, self.typed = width, b""

    def keys(self):
        return parse_keys(self.typed)

    def size(self):
        return os.terminal_size((self.width, HEIGHT))

    def resized(self):
        return False

    def draw(self, lines):
        assert len(lines) <= HEIGHT and max(width_of(line.text) for line in lines) <= self.width
        self.lines = [" ".join(line.text.split()) for line in lines]
        self.text = "\n".join(self.lines)
        self.selected = [" ".join(each.text.split()) for each in lines if each.style == "reverse"]

    def rows(self):
        """Those of the first table."""
        first = next(n for n, line in enumerate(self.lines) if "RATE/S" in line) + 1
        return [line.split() for line in takewhile(bool, self.lines[first:-1])]


def start(sort="count", limit=None, backlogs=(), by=DEFAULT_BY, width=120, stop=list, **more):
    screen = FakeScreen(width)
    return Top(screen, by, sort, limit, lambda: backlogs, stop, **more), screen


def press(top, screen, typed):
    screen.typed = typed
    top.press()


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
    assert "3 connects, 0 accepts, 60,004 failed, 13 lost; handshake p50 1.00 ms" in screen.text
    assert screen.rows()[0][:2] == ["psql", "5432"] and screen.rows()[0][3] == "3"
    assert HEIGHT < int(re.search(r"([\d,]+) more", screen.text)[1].replace(",", "")) < MAX_GROUPS
    press(top, screen, b"g")
    assert [(row[1], row[5]) for row in screen.rows()] == [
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
def test_the_rows_that_have_no_room_are_counted(limit, length):
    backlogs = [Backlog("::", p, "nginx", 1, int(p == 7777), 128, 0) for p in range(10_000)]
    top, screen = start(limit=limit, backlogs=backlogs)
    top.add(Batch([event(port=port) for port in range(100)], interval_end="now"))
    hidden = re.search(r"TOP CAUSE(?: \((\d+) more)?", screen.text)[1]
    assert len(screen.rows()) + int(hidden or 0) == length
    listeners = [line for line in screen.lines if "nginx" in line]
    assert f"({10_000 - len(listeners):,} more)" in screen.text
    assert listeners[0].startswith("[::]:7777")


@pytest.mark.parametrize("width", [80, 100, 160])
@pytest.mark.parametrize("by", [DEFAULT_BY, ("raddr",), ("laddr", "raddr", "cgroup"), ("pod",)])
def test_the_cause_and_the_addresses_are_whole(by, width):
    names = {"comm": "数据库服务", "pod": "checkout-" * 9 + "\x1b[2J", "cgroup": "/kubepods" * 20}
    long = names | {"laddr": LONG_V6, "raddr": LONG_V6, "ok": False, "cause": "address_unavailable"}
    backlog = Backlog(LONG_V6, 5432, "postgres", 1, 0, 128, 0, event("listen", **names))
    top, screen = start(by=by, width=width, backlogs=[backlog], open_counts=lambda: [event(**long)])
    top.add(Batch([event(count=10**7, **long), event(proto="rdma")], interval_end="now"))
    assert screen.text.count("address_unavailable") == 3 and "\x1b" not in screen.text
    assert screen.text.count(LONG_V6) == 1 + 2 * sum(field.endswith("addr") for field in by)
    assert "rdma" in screen.text and "chec" in "".join(screen.selected)


def test_a_row_has_its_place_and_protocols_and_g_groups_by_place():
    top, screen = start()
    events = [event(pod="web-1", count=3), event(pod="web-2", proto="rdma", count=2)]
    top.add(Batch([*events, event(port=80, netns_name="blue")], interval_end="now"))
    assert [row[1:4] for row in screen.rows()] == [
        ["5432", "(several)", "tcp+rdma"],
        ["80", "blue", "tcp"],
    ]
    press(top, screen, b"ggg")
    assert [row[0] for row in screen.rows()] == ["web-1", "web-2", "blue"]


@pytest.mark.parametrize(
    ("with_harmless", "said"),
    [(False, "1 failed (30 harmless left out)"), (True, "31 failed (30 of them harmless)")],
)
def test_harmless_failures(with_harmless, said):
    top, screen = start(with_harmless=with_harmless)
    checks = event("close", ok=False, cause="linger_abort", harmless="deliberate_reset", count=30)
    top.add(Batch([checks, event(**REFUSED)], interval_end="now"))
    assert said in screen.text and ("linger_abort" in screen.text) == with_harmless
    press(top, screen, b"\n")
    assert ("30 harmless hidden" in screen.text) != with_harmless


def test_the_selection_scrolls_and_stays_with_its_row():
    top, screen = start()
    top.add(Batch([event(port=port, count=200 - port) for port in range(100)], interval_end="now"))
    for _ in range(70):
        press(top, screen, b"\x1b[B")
    press(top, screen, b"jk\x1bOA")
    assert screen.selected[0].startswith("psql 69 ")
    top.add(Batch([event(port=69, count=1000)], interval_end="now"))
    assert screen.selected[0].split() == screen.rows()[0] and screen.rows()[0][1] == "69"


class FakeRowTrace:
    began, closed = event(at=5).time, False

    def __init__(self):
        self.events = []

    def take(self):
        taken, self.events = self.events, []
        return taken

    def close(self):
        self.closed = True


def test_a_rows_events_are_each_shown_once_and_its_trace_ends_with_its_screen():
    source, stops = FakeRowTrace(), []
    top, screen = start(trace_row=lambda row: source, stop=lambda: stops.append(1))
    counted = {"laddr": None, "raddr": None, **REFUSED}
    top.add(Batch([event(count=3, **counted), event(port=80)], interval_end="now"))
    press(top, screen, b"\r")
    source.events = [event(at=6, lport=n, detail=f"closed {n} s ago", **REFUSED) for n in (1, 2)]
    source.events.append(event(at=6, port=80, detail="of another row", **REFUSED))
    top.add(Batch([event(at=5, count=4, **counted), event(at=7, count=2, **counted)]))
    press(top, screen, b"k")
    assert "9 events" in screen.text and "another row" not in screen.text
    assert re.findall(r"no_listener x(\d+)", screen.text) == ["2", "7"]
    assert "closed 2 s ago" in screen.text and not source.closed
    press(top, screen, b"q")
    assert source.closed and not stops and "9 failed" in screen.text


def test_a_row_has_its_counts_if_a_second_trace_cannot_start():
    def refuse(row):
        raise CmtraceError("no room")

    top, screen = start(trace_row=refuse)
    top.add(Batch([event(**REFUSED)], interval_end="now"))
    press(top, screen, b"\n")
    top.add(Batch([event(at=9, **REFUSED)]))
    press(top, screen, b"j")
    assert "no room" in screen.text and "no_listener x2" in screen.text


def test_a_rows_trace_only_adds_to_the_users_filters():
    given = Filters(port=(range(40000, 40001),), pid=(1,), netns=(7,))
    row = {"comm": "psql", "port": 5432, "pid": os.getpid(), "raddr": None, "cause": "refused"}
    assert narrowed(given, row) == given.but(comm=(b"psql",))
    assert narrowed(Filters(), row | {"comm": r"a\xff"}) == Filters(
        port=(range(5432, 5433),), pid=(os.getpid(),), children=False
    )
