"""Reads recordings for a view that only counts healthy events, as the kernel would count them.

Most of the time of reading goes into making each event. So only a few fields of a healthy line are
decoded, and the lines of a block that agree in those become one event with a `count`.
"""

from collections import ChainMap, Counter
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from cmtrace.events import KINDS, TYPES, Event, make
from cmtrace.model.filters import Filters
from cmtrace.model.matching import is_problem
from cmtrace.model.memo import Memo
from cmtrace.recording import decoding

_ALWAYS = ("ok", "cause", "retries", "count", "host")
#: Skimming is slower than reading unless it leaves one event in so many, or fewer.
_PAYS_FROM = 4
_BLOCKS_TO_REST = 32


def allows_skimming(filters: Filters) -> bool:
    """Whether they judge a healthy event by its kind alone."""
    return filters.without("kind", "outcome", "decoded") == Filters() and not filters.slow_ns


def _row_type(names: Iterable[str]) -> Any:
    bases = {base for kind in TYPES.values() for base in kind.__mro__}
    declared = ChainMap(*(getattr(base, "__annotations__", {}) for base in bases))
    fields: list[Any] = [("event", Literal[KINDS])]
    for name in dict.fromkeys(name for name in (*names, *_ALWAYS) if name != "event"):
        default = () if name in Event.__match_args__ else (1 if name == "count" else None,)
        fields.append((name, declared[name], *default))
    return msgspec.defstruct("Row", fields, frozen=True, kw_only=True, gc=False)


def _event_like(row: Any) -> Event:
    kind = TYPES[row.event]
    known = msgspec.structs.asdict(row)
    event = make(kind, **{name: known[name] for name in known.keys() & kind.__struct_fields__})
    decoding.check_sizes(event, known.keys() & kind.__struct_fields__)
    if event.count < 1:
        raise ValueError("its count is below 1")
    return event


class Skimmer:
    def __init__(self, fields: Iterable[str]) -> None:
        self._rows_in = msgspec.json.Decoder(_row_type(fields), strict=False).decode_lines
        self._events = Memo(_event_like)
        self._rest = 0

    def skim(self, lines: bytes, line_count: int) -> list[Event] | None:
        """The problems whole, and then the counted events, with the time of the last line. None
        unless each line has one event, so far as is seen, and skimming pays."""
        if self._rest:
            self._rest -= 1
            return None
        try:
            events = self._skim(lines, line_count)
        except (*decoding.DAMAGE, decoding.LongField):
            return None
        if events and len(events) * _PAYS_FROM > line_count:
            self._rest = _BLOCKS_TO_REST
        return events

    def _skim(self, lines: bytes, line_count: int) -> list[Event] | None:
        rows = self._rows_in(lines)
        last = decoding.events_in(lines[lines.rfind(b"\n", 0, -1) + 1 :])
        if len(rows) != line_count or not last:
            return None
        healthy = {row: times for row, times in Counter(rows).items() if not is_problem(row)}
        events: list[Event] = []
        if problems := line_count - sum(healthy.values()):
            paired = zip(lines.split(b"\n"), rows, strict=False)
            events = decoding.events_in(b"\n".join(line for line, row in paired if is_problem(row)))
            if len(events) != problems or not all(map(is_problem, events)):
                return None
        for row, times in healthy.items():
            events.append(event := self._events[row].__copy__())  # type: ignore[attr-defined]
            event.time, event.count = last[-1].time, row.count * times
        return events
