"""The screen that Enter opens in `top`: the events of one row, with their sentences."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

from msgspec.structs import replace

from cmtrace.causes import CAUSES
from cmtrace.events import Event, Lost
from cmtrace.host.widths import wrap
from cmtrace.model.matching import is_problem
from cmtrace.model.text import plural, printable
from cmtrace.views.columns import Line
from cmtrace.views.entries import Entries
from cmtrace.views.keys import moved
from cmtrace.views.repeats import sort_of
from cmtrace.views.tables import Row, cell, key_getter
from cmtrace.views.times import local_clock

#: Of the problems, and of the other events.
_KEPT = 200
_KEYS = "esc back  up/down scroll  p pause"


class RowSource(Protocol):
    """A trace of its own, which gives whole events where `top` has only counts."""

    #: The time from which it has them.
    began: str

    def take(self) -> list[Event]:
        """Those since the last call. It may give more than the row's."""

    def close(self) -> None: ...


class RowEvents:
    """Problems come first, each sort once with its count. Then come the latest other events."""

    def __init__(self, row: Row, with_harmless: bool) -> None:
        """`row` has the value of each field that `top` groups by."""
        self._row, self._with_harmless = row, with_harmless
        self._key, self._wanted = key_getter([*row]), tuple(row.values())
        #: The latest of each sort, with the count of them all.
        self._problems: dict[Hashable, Event] = {}
        self._others: deque[Event] = deque(maxlen=_KEPT)
        self._events = self._harmless = self._lost = self._scrolled = 0
        self._length = self._page = 0
        #: What the title says of where new events come from.
        self.remark = ""
        #: Whether there is anything new since it last gave its lines.
        self.changed = False

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if type(event) is not Lost and self._key(event) != self._wanted:
                continue
            self.changed = True
            if type(event) is Lost:
                self._lost += event.count
            elif event.harmless and not self._with_harmless:
                self._harmless += event.count
            else:
                self._events += event.count
                if is_problem(event):
                    self._add_problem(event)
                else:
                    self._others.append(event)

    def press(self, key: str) -> None:
        last = max(self._length - self._page, 0)
        if (position := moved(self._scrolled, key, self._page, last)) is not None:
            self._scrolled = position

    def lines(self, width: int, height: int, paused: bool) -> list[Line]:
        """With the keys as the last."""
        self.changed = False
        title = [Line(line) for text in self._title(paused) for line in wrap(text, width, "  ")]
        events = [*reversed(self._problems.values()), *reversed(self._others)]
        heading, body = _entries(events, width) if events else ([], [Line("no event yet")])
        self._length, self._page = len(body), max(height - len(title) - len(heading) - 1, 1)
        self._scrolled = max(min(self._scrolled, self._length - self._page), 0)
        below = self._length - self._scrolled - self._page
        keys = f"{_KEYS}  ({plural(below, 'more line')})" if below > 0 else _KEYS
        shown = body[self._scrolled : self._scrolled + self._page]
        return [*title, *heading, *shown, Line("", keys, "dim")]

    def _add_problem(self, event: Event) -> None:
        if earlier := self._problems.pop(sort := sort_of(event), None):
            event = replace(event, count=event.count + earlier.count)
        self._problems[sort] = event
        if len(self._problems) > _KEPT:
            del self._problems[next(iter(self._problems))]

    def _title(self, paused: bool) -> list[str]:
        row = ", ".join(f"{field} {cell(self._row, field)}" for field in self._row)
        totals = plural(self._events, "event")
        totals += f", {self._harmless:,} harmless hidden" * bool(self._harmless)
        totals += f", {self._lost:,} lost" * bool(self._lost)
        return [
            f"{'PAUSED ' * paused}cmtrace top: events of {row}",
            f"{totals}; {printable(self.remark) or 'problems first, and the newest on top'}",
        ]


def _entries(events: Sequence[Event], width: int) -> tuple[list[Line], list[Line]]:
    entries = Entries()
    rows = [entries.cells(event, local_clock(event.time)) for event in events]
    entries.measure(rows, all_at_once=True)
    entries.lay_out(width)
    body = []
    for event, cells in zip(events, rows, strict=True):
        if not (event.detail or event.laddr) and (cause := CAUSES.get(event.cause or "")):
            event = replace(event, detail=f"{cause.meaning} (only counted at the time)")
        body += entries.lines(event, cells)
    return [Line("", text, "bold") for text in entries.heading()], body
