"""`top`: what the screen shows, and what its keys change."""

import heapq
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from cmtrace.events import Event, Lost
from cmtrace.model.batch import Backlog, Batch, View
from cmtrace.model.text import duration, endpoint, printable, process
from cmtrace.views.groups import Figures, Groups
from cmtrace.views.screen import Screen, Section
from cmtrace.views.tables import Key, cell, in_order, key_getter, named

GROUPINGS = (("comm", "port"), ("pid", "comm"), ("port",), ("cgroup",), ("container",))
DEFAULT_BY = GROUPINGS[0]
SORTS = ("rate", "count", "failed", "p99")
_KEYS = "q quit  p pause  s sort  g group  r reset"


def counted_fields(by: Sequence[str]) -> tuple[str, ...]:
    """Enough for every grouping, so that regrouping loses nothing."""
    return tuple(dict.fromkeys(field for fields in (by, *GROUPINGS) for field in fields))


def _is_shown(event: Event) -> bool:
    return event.event in ("connect", "accept") if event.ok else type(event) is not Lost


def _commonest(causes: Mapping[str, int]) -> str:
    return printable(max(causes, key=causes.__getitem__, default=""))


def _cells(figures: Figures, rate: float) -> list[str]:
    counts = (figures.connects, figures.accepts, figures.failed)
    times = (duration(ns) if ns else "-" for ns in map(figures.percentile, (50, 99)))
    return [f"{rate:,.1f}", *(f"{count:,}" for count in counts), *times, _commonest(figures.causes)]


class Top(View):
    def __init__(
        self,
        screen: Screen,
        by: tuple[str, ...],
        sort: str,
        limit: int | None,
        backlogs: Callable[[], list[Backlog]],
        stop: Callable[[], None],
        open_counts: Callable[[], list[Event]] = list,
    ) -> None:
        self._open_counts = open_counts
        self._screen, self._limit, self._backlogs, self._stop = screen, limit, backlogs, stop
        self._groupings = deque(dict.fromkeys((by, *GROUPINGS)))
        self._sorts = deque(SORTS)
        self._sorts.rotate(-SORTS.index(sort))
        self._paused = False
        self._reset()
        self._draw()

    def add(self, batch: Batch) -> None:
        self._lost += sum(e.count for e in (*batch.events, *batch.other) if type(e) is Lost)
        events, other = ([*filter(_is_shown, each)] for each in (batch.events, batch.other))
        handshakes = [t for t in batch.timings() if t.event.ok and t.phase == "handshake"]
        for groups in self._groups.values():
            if events or other or handshakes:
                groups.add(events, other, handshakes)
            if batch.interval_end:
                groups.end_interval(time.monotonic())
        if (batch.interval_end and not self._paused) or self._screen.resized():
            self._draw()

    def press(self) -> None:
        for key in self._screen.keys():  # noqa: SIM118
            if key == "q":
                self._stop()
            elif key in "p ":
                self._paused = not self._paused
            elif key == "r":
                self._reset()
            elif key in "sg":
                (self._sorts if key == "s" else self._groupings).rotate(-1)
        self._draw()

    def finish(self) -> None:
        self._screen.close()

    abandon = finish

    def _reset(self) -> None:
        # Each grouping counts for itself, so a scan that overfills one by port leaves the others
        # whole. The grouping by nothing has the totals.
        self._groups = {by: Groups(by, time.monotonic()) for by in (*self._groupings, ())}
        self._since, self._lost = time.strftime("%H:%M:%S"), 0

    def _draw(self) -> None:
        by, sort, height = self._groupings[0], self._sorts[0], self._screen.height()
        total = self._groups[()].figures(())
        rate, connects, accepts, failed, p50, p99, _ = _cells(total, self._groups[()].rate(()))
        state = "PAUSED " if self._paused else ""
        lost = f", {self._lost:,} lost" if self._lost else ""
        sockets = self._open_counts()
        stalled = sum(each.count for each in sockets if not each.ok)
        now = f"{sum(each.count for each in sockets):,} open, {stalled:,} stalled"
        title = f"{state}cmtrace top: by {','.join(by)}, sorted by {sort}, since {self._since}"
        self._screen.draw(
            [
                f"{title}; {now}",
                f"{rate}/s, {connects} connects, {accepts} accepts, {failed} failed{lost}; "
                f"handshake p50 {p50}, p99 {p99}",
            ],
            [
                self._table(by, sort, height),
                _causes(total),
                _open(sockets, by, height),
                _queues(self._backlogs(), height),
            ],
            _KEYS,
        )

    def _table(self, by: tuple[str, ...], sort: str, height: int) -> Section:
        groups = self._groups[by]
        length = min(len(groups), self._limit or len(groups))
        rows = [
            [cell(named(by, key), field) for field in by]
            + _cells(groups.figures(key), groups.rate(key))
            for key in groups.first(min(length, height), sort)
        ]
        headings = [*by, "rate/s", "connects", "accepts", "failed", "p50", "p99", "top cause"]
        return Section(headings, rows, range(len(by), len(by) + 6), length)


def _causes(total: Figures) -> Section:
    commonest = sorted(total.causes.items(), key=lambda pair: -pair[1])
    rows = [[printable(cause), f"{count:,}"] for cause, count in commonest]
    return Section(["failures by cause", "count"], rows, range(1, 2), len(rows))


def _open(sockets: Sequence[Event], by: tuple[str, ...], height: int) -> Section:
    """The groups with the most stalled connections, and then with the most open."""
    key_of = key_getter(by)
    counts: Counter[Key] = Counter()
    stalls: defaultdict[Key, Counter[str]] = defaultdict(Counter)
    for socket in sockets:
        counts[key := key_of(socket)] += socket.count
        if not socket.ok:
            stalls[key][socket.cause or "unknown"] += socket.count
    stalled = Counter({key: causes.total() for key, causes in stalls.items()})
    first = heapq.nsmallest(
        height, counts, key=lambda key: (-stalled[key], -counts[key], in_order(key or ()))
    )
    rows = [
        [cell(named(by, key), field) for field in by]
        + [f"{counts[key]:,}", f"{stalled[key]:,}", _commonest(stalls.get(key, {}))]
        for key in first
    ]
    headings = [*by, "open", "stalled", "top cause"]
    return Section(headings, rows, range(len(by), len(by) + 2), len(counts))


def _queues(backlogs: Sequence[Backlog], height: int) -> Section:
    used = [q for q in backlogs if q.depth or q.drops]
    fullest = heapq.nsmallest(height, used, key=lambda q: (-q.depth / (q.limit + 1), -q.drops))
    fullest += islice((q for q in backlogs if not (q.depth or q.drops)), height - len(fullest))
    rows = [
        [
            endpoint(q.address, q.port),
            printable(process(q.comm, q.pid)),
            f"{q.depth}/{q.limit}",
            f"{q.drops:,}",
        ]
        for q in fullest
    ]
    return Section(["listener", "owner", "queue", "drops"], rows, range(2, 4), len(backlogs))
