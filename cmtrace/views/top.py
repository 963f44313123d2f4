"""`top`: what the screen shows, and what its keys change."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter

from cmtrace.errors import CmtraceError, naming_descriptor_shortage
from cmtrace.events import Event, Lost
from cmtrace.host.widths import wrap
from cmtrace.model.batch import Backlog, Batch, View
from cmtrace.views import top_tables, words
from cmtrace.views.columns import Line
from cmtrace.views.groups import Groups
from cmtrace.views.keys import moved
from cmtrace.views.row_events import RowEvents, RowSource
from cmtrace.views.screen import Screen
from cmtrace.views.sections import set_sections
from cmtrace.views.tables import WHERE, Key, Row, named

GROUPINGS = (("comm", "port"), ("pid", "comm"), ("port",), (WHERE,), ("cgroup",), ("container",))
DEFAULT_BY = GROUPINGS[0]
SORTS = ("rate", "count", "failed", "p99")
_KEYS = "q quit  p pause  s sort  g group  r reset  up/down select  enter events"
#: How many of the latest failures are kept for a row's screen, and as many successes.
_RECENT = 5000
_ROW_REDRAW_S = 0.5
#: With fewer lines, the rows need the room more than the end of the title does.
_LOW_SCREEN = 16


def counted_fields(by: Sequence[str]) -> tuple[str, ...]:
    """Enough for every grouping, so that regrouping loses nothing."""
    fields = [field for fields in (by, *GROUPINGS) for field in fields if field != WHERE]
    return tuple(dict.fromkeys([*fields, *words.PLACE_FIELDS, "harmless"]))


def _is_shown(event: Event) -> bool:
    return event.event in ("connect", "accept") if event.ok else type(event) is not Lost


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
        trace_row: Callable[[Row], RowSource] | None = None,
        with_harmless: bool = False,
    ) -> None:
        """Without `trace_row`, a row's screen has the events that are added here."""
        self._open_counts, self._trace_row = open_counts, trace_row
        self._screen, self._limit, self._backlogs, self._stop = screen, limit, backlogs, stop
        self._with_harmless = with_harmless
        self._groupings = deque(dict.fromkeys((by, *GROUPINGS)))
        self._sorts = deque(SORTS)
        self._sorts.rotate(-SORTS.index(sort))
        self._paused, self._drawn_at = False, 0.0
        #: While a row's events are shown: that screen, and its trace if it has one.
        self._row: RowEvents | None = None
        self._row_source: RowSource | None = None
        self._reset()
        self._draw()

    def add(self, batch: Batch) -> None:
        self._count(batch)
        due = bool(batch.interval_end)
        if self._row:
            self._feed_row(self._row, batch)
            due = time.monotonic() - self._drawn_at >= _ROW_REDRAW_S and self._row.changed
        if (due and not self._paused) or self._screen.resized():
            self._draw()

    def press(self) -> None:
        keys = self._screen.keys()
        for key in keys:
            if key in ("p", "space"):
                self._paused = not self._paused
            elif key == "hangup" or (key == "q" and not self._row):
                self._stop()
            elif not self._row:
                self._press_in_table(key)
            elif key in ("q", "esc", "left"):
                self._close_row()
            else:
                self._row.press(key)
        self._draw()

    def finish(self) -> None:
        self._screen.close()
        self._close_row()

    abandon = finish

    def _reset(self) -> None:
        # Each grouping counts for itself, so a scan that overfills one by port leaves the others
        # whole. The grouping by nothing has the totals.
        self._groups = {by: Groups(by, time.monotonic()) for by in (*self._groupings, ())}
        self._since, self._lost, self._harmless = time.strftime("%H:%M:%S"), 0, 0
        self._recent_failures: deque[Event] = deque(maxlen=_RECENT)
        self._recent_successes: deque[Event] = deque(maxlen=_RECENT)
        self._select_first()

    def _select_first(self) -> None:
        #: The keys of the rows as last drawn, and the place of the selected one among them.
        self._keys: list[Key] = []
        self._selected = 0
        #: Once the user has picked a row, the selection stays with it as the order changes.
        self._picked: list[Key] = []

    def _count(self, batch: Batch) -> None:
        self._lost += sum(e.count for e in (*batch.events, *batch.other) if type(e) is Lost)
        events, other = ([*filter(_is_shown, each)] for each in (batch.events, batch.other))
        self._recent_successes += (event for event in events if event.ok or event.harmless)
        self._recent_failures += (event for event in events if not (event.ok or event.harmless))
        self._harmless += sum(event.count for event in (*events, *other) if event.harmless)
        if not self._with_harmless:
            events, other = ([e for e in each if not e.harmless] for each in (events, other))
        handshakes = [t for t in batch.timings() if t.event.ok and t.phase == "handshake"]
        for groups in self._groups.values():
            if events or other or handshakes:
                groups.add(events, other, handshakes)
            if batch.interval_end:
                groups.end_interval(time.monotonic())

    def _press_in_table(self, key: str) -> None:
        page = self._screen.size().lines // 2
        if key == "r":
            self._reset()
        elif key in ("s", "g"):
            (self._sorts if key == "s" else self._groupings).rotate(-1)
            self._select_first()
            self._rank()
        elif not self._keys:
            return
        elif key in ("enter", "right"):
            self._open_row(self._keys[self._selected])
        elif (position := moved(self._selected, key, page, len(self._keys) - 1)) is not None:
            self._selected, self._picked = position, [self._keys[position]]

    def _open_row(self, key: Key) -> None:
        if key is None:  # "(other)" has no values to tell its events by
            return
        row, self._picked = named(self._groupings[0], key), [key]
        self._row = RowEvents(row, self._with_harmless)
        recent = (*self._recent_failures, *self._recent_successes)
        self._row.add(sorted(recent, key=attrgetter("time")))
        if not self._trace_row:
            return
        self._row.remark = "attaching probes for the new ones"
        self._draw()
        try:
            with naming_descriptor_shortage():
                self._row_source, self._row.remark = self._trace_row(row), ""
        except CmtraceError as error:
            self._row.remark = f"only counts, as a second trace cannot start: {error}"

    def _feed_row(self, row: RowEvents, batch: Batch) -> None:
        if source := self._row_source:
            row.add(event for event in batch.events if event.time <= source.began)
            row.add(source.take())
        else:
            row.add(batch.events)

    def _close_row(self) -> None:
        source, self._row, self._row_source = self._row_source, None, None
        if source:
            source.close()

    def _rank(self) -> int:
        """Orders the rows that can come on the screen. Gives how many there are in all."""
        groups, height = self._groups[self._groupings[0]], self._screen.size().lines
        length = min(len(groups), self._limit or len(groups))
        # In whole screens, so that the groups need not be ranked again at each key.
        wanted = height * (1 + -(-self._selected // height))
        self._keys = groups.first(min(length, wanted), self._sorts[0])
        if self._picked and self._picked[0] in self._keys:
            self._selected = self._keys.index(self._picked[0])
        self._selected = max(min(self._selected, len(self._keys) - 1), 0)
        return length

    def _draw(self) -> None:
        width, height = self._screen.size()
        self._drawn_at = time.monotonic()
        if self._row:
            self._screen.draw(self._row.lines(width, height, self._paused))
            return
        by, length, sockets = self._groupings[0], self._rank(), self._open_counts()
        title = [*map(Line, self._title(sockets, width, height))]
        sections = [
            top_tables.of_groups(self._groups[by], by, self._keys, length, self._selected),
            top_tables.of_causes(self._groups[()].figures(())),
            top_tables.of_open(sockets, by, height),
            top_tables.of_queues(self._backlogs(), height),
        ]
        tables = set_sections(sections, width, height - len(title) - 1)
        self._screen.draw([*title, *tables, Line("", _KEYS, "dim")])

    def _title(self, sockets: Sequence[Event], width: int, height: int) -> list[str]:
        total = self._groups[()]
        figures = top_tables.figure_cells(total.figures(()), total.rate(()))
        rate, connects, accepts, failed, p50, p99, _ = figures
        failures = f"{failed} failed"
        if self._harmless:
            how = "of them harmless" if self._with_harmless else "harmless left out"
            failures += f" ({self._harmless:,} {how})"
        lost = f", {self._lost:,} lost" if self._lost else ""
        stalled = sum(each.count for each in sockets if not each.ok)
        view = f"by {','.join(self._groupings[0])}, sorted by {self._sorts[0]}, since {self._since}"
        now = f"{sum(each.count for each in sockets):,} open, {stalled:,} stalled"
        counts = f"{rate}/s, {connects} connects, {accepts} accepts, {failures}{lost}"
        times = f"handshake p50 {p50}, p99 {p99}"
        title = f"{'PAUSED ' * self._paused}cmtrace top: {view}"
        lines = [f"{title}; {now}", f"{counts}; {times}"]
        if max(map(len, lines)) <= width or height < _LOW_SCREEN:
            return lines
        lines = [title, counts, f"{now}; {times}"]
        return [line for text in lines for line in wrap(text, width, "  ")]
