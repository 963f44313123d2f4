"""Where a filter cannot give from a recording what it would have given live, the user is told."""

from collections.abc import Iterator, Sequence

from cmtrace.events import Event, Socket
from cmtrace.model import matching
from cmtrace.model.filters import Filters
from cmtrace.model.text import plural
from cmtrace.model.unmatched import Unmatched

#: For each filter, the fields that it goes by and that a folded event may have lost.
_FOLDABLE = {
    "port": ("port",),
    "lport": ("lport",),
    "rport": ("rport",),
    "addr": ("laddr", "raddr"),
    "laddr": ("laddr",),
    "raddr": ("raddr",),
}


class RecordedFilters:
    def __init__(self, filters: Filters) -> None:
        self._tests, self._wants_sockets = filters.tests(), Socket.event in filters.events
        in_use = [name for name in _FOLDABLE if getattr(filters, name)]
        self._fields = {field for name in in_use for field in _FOLDABLE[name]}
        self._other_tests = filters.but(**dict.fromkeys(in_use, ())).tests()
        self._unjudged = 0
        self._unmatched, self._any_read = Unmatched(filters), False

    def select(self, events: list[Event]) -> list[Event]:
        self._unmatched.see(events)
        self._any_read = True
        if not self._wants_sockets and Socket in map(type, events):
            events = [event for event in events if type(event) is not Socket]
        selected = matching.select(events, self._tests)
        if self._fields and (folded := [event for event in events if event.count > 1]):
            self._count_unjudged(folded, selected)
        return selected

    def caveats(self) -> Iterator[str]:
        for test in self._tests:
            if isinstance(test, matching.FirstLife | matching.ContainerIn):
                yield from filter(None, [test.caveat()])
        if self._any_read:
            yield from self._unmatched.sentences(recorded=True)
        if self._unjudged:
            yield (
                f"{plural(self._unjudged, 'event')} of a flood had been folded, without the "
                "address or port that the filter needs: leave the filter out to see them"
            )

    def _count_unjudged(self, folded: list[Event], selected: Sequence[Event]) -> None:
        shown = set(map(id, selected))
        for event in matching.select(folded, self._other_tests):
            lacking = any(getattr(event, field) is None for field in self._fields)
            if lacking and id(event) not in shown:
                self._unjudged += event.count
