"""`top`: what the screen shows, and what its keys change."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

from cmtrace.events import Lost
from cmtrace.model.batch import Backlog, Batch, View
from cmtrace.model.text import duration, endpoint, printable, process
from cmtrace.views.histogram import Histogram
from cmtrace.views.screen import Screen, Section
from cmtrace.views.tables import Key, cell, in_order, key_getter, named

GROUPINGS = (("comm", "port"), ("pid", "comm"), ("port",), ("cgroup",), ("container",))
DEFAULT_BY = GROUPINGS[0]
SORTS = ("rate", "count", "failed", "p99")
_MAX_ROWS = 5_000
_RATE_S = 3
_KEYS = "q quit  p pause  s sort  g group  r reset"


def counted_fields(by: Sequence[str]) -> tuple[str, ...]:
    """Enough for every grouping, so that regrouping loses nothing."""
    return tuple(dict.fromkeys(field for fields in (by, *GROUPINGS) for field in fields))


class Figures:
    def __init__(self) -> None:
        #: By the kind of a success, or the cause of a failure.
        self.opened: Counter[str] = Counter()
        self.failed: Counter[str] = Counter()
        self.handshakes = Histogram()
        self.rate = 0.0

    def merge(self, other: "Figures") -> None:
        self.opened += other.opened
        self.failed += other.failed
        self.handshakes.merge(other.handshakes)
        self.rate += other.rate

    def percentile(self, percent: int) -> int:
        return self.handshakes.percentile(percent) if self.handshakes.samples else 0

    def rank(self, sort: str) -> tuple[float, int]:
        count = self.opened.total() + self.failed.total()
        values = (self.rate, count, self.failed.total(), self.percentile(99))
        return -values[SORTS.index(sort)], -count

    def cells(self) -> list[str]:
        counts = (self.opened["connect"], self.opened["accept"], self.failed.total())
        times = (duration(ns) if ns else "-" for ns in map(self.percentile, (50, 99)))
        cause = self.failed.most_common(1)[0][0] if self.failed else ""
        return [f"{self.rate:,.1f}", *(f"{count:,}" for count in counts), *times, printable(cause)]


class Top(View):
    def __init__(
        self,
        screen: Screen,
        by: tuple[str, ...],
        sort: str,
        limit: int | None,
        backlogs: Callable[[], list[Backlog]],
        stop: Callable[[], None],
    ) -> None:
        self._screen, self._limit, self._backlogs, self._stop = screen, limit, backlogs, stop
        self._fields = counted_fields(by)
        self._key = key_getter(self._fields)
        self._groupings = deque(dict.fromkeys((by, *GROUPINGS)))
        self._sorts = deque(SORTS)
        self._sorts.rotate(-SORTS.index(sort))
        self._paused = False
        self._reset()
        self._draw()

    def add(self, batch: Batch) -> None:
        for other, events in ((False, batch.events), (True, batch.other)):
            for event in events:
                if type(event) is Lost:
                    self._lost += event.count
                elif not event.ok or event.event in ("connect", "accept"):
                    key = self._row(None if other else self._key(event))
                    figures = self._rows[key]
                    name = event.event if event.ok else event.cause or event.errno or "unknown"
                    (figures.opened if event.ok else figures.failed)[name] += event.count
                    self._recent[-1][1][key] += event.count
        for timing in batch.timings():
            if timing.event.ok and timing.phase == "handshake":
                key = self._row(None if timing.other else self._key(timing.event))
                self._rows[key].handshakes.add(timing)
        if batch.interval_end:
            self._update_rates()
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
        self._rows: defaultdict[Key, Figures] = defaultdict(Figures)
        self._recent: deque[tuple[float, Counter[Key]]] = deque([(time.monotonic(), Counter())])
        self._since, self._lost = time.strftime("%H:%M:%S"), 0

    def _row(self, key: Key) -> Key:
        if key in self._rows or len(self._rows) < _MAX_ROWS:
            return key
        # Short-lived processes would fill the table: the idlest half makes room.
        idle = (k for k, figures in self._rows.items() if k is not None and not figures.rate)
        for old in [k for k in idle if k not in self._recent[-1][1]][: _MAX_ROWS // 2]:
            self._rows[None].merge(self._rows.pop(old))
        return key if len(self._rows) < _MAX_ROWS else None

    def _update_rates(self) -> None:
        now = time.monotonic()
        while len(self._recent) > 1 and now - self._recent[1][0] > _RATE_S - 0.5:
            self._recent.popleft()
        for key, figures in self._rows.items():
            count = sum(counts[key] for _, counts in self._recent)
            figures.rate = count / (now - self._recent[0][0])
        self._recent.append((now, Counter()))

    def _draw(self) -> None:
        by, sort = self._groupings[0], self._sorts[0]
        groups: defaultdict[Key, Figures] = defaultdict(Figures)
        total = Figures()
        places = [self._fields.index(field) for field in by]
        for key, figures in self._rows.items():
            groups[key and tuple(key[place] for place in places)].merge(figures)
            total.merge(figures)
        keys = sorted(groups, key=lambda k: (k is None, groups[k].rank(sort), in_order(k or ())))
        rows = [
            [*(cell(named(by, key), field) for field in by), *groups[key].cells()]
            for key in keys[: self._limit]
        ]
        figures_at = len(by)
        headings = [*by, "rate/s", "connects", "accepts", "failed", "p50", "p99", "top cause"]
        causes = [[printable(cause), f"{n:,}"] for cause, n in total.failed.most_common()]

        rate, connects, accepts, failed, p50, p99, _ = total.cells()
        state = "PAUSED " if self._paused else ""
        lost = f", {self._lost:,} lost" if self._lost else ""
        self._screen.draw(
            [
                f"{state}cmtrace top: by {','.join(by)}, sorted by {sort}, since {self._since}",
                f"{rate}/s, {connects} connects, {accepts} accepts, {failed} failed{lost}; "
                f"handshake p50 {p50}, p99 {p99}",
            ],
            [
                Section(headings, rows, range(figures_at, figures_at + 6)),
                Section(["failures by cause", "count"], causes, range(1, 2)),
                self._queues(),
            ],
            _KEYS,
        )

    def _queues(self) -> Section:
        fullest = sorted(self._backlogs(), key=lambda q: (-q.depth / (q.limit + 1), -q.drops))
        rows = [
            [
                endpoint(q.address, q.port),
                printable(process(q.comm, q.pid)),
                f"{q.depth}/{q.limit}",
                f"{q.drops:,}",
            ]
            for q in fullest
        ]
        return Section(["listener", "owner", "queue", "drops"], rows, range(2, 4))
