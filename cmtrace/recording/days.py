"""Which day --since or --until means, when it is given a time of day alone."""

from collections.abc import Callable
from datetime import datetime, timedelta

from cmtrace.events import NS_PER_S
from cmtrace.model.filters import Filters
from cmtrace.model.values import TimeOfDay

_MINUTE_NS = 60 * NS_PER_S


def _on_day(clock: TimeOfDay, of_ns: int, days_later: int) -> int:
    day = datetime.fromtimestamp(of_ns // NS_PER_S, clock.time.tzinfo).date()
    moment = datetime.combine(day + timedelta(days_later), clock.time)
    return int(moment.timestamp()) * NS_PER_S + clock.fraction_ns


class Days:
    """The first such time in the recording; or if it has none, the nearest, from its first day."""

    def __init__(self, filters: Filters, start_ns: int, reaches: Callable[[int], bool]) -> None:
        """`reaches` says whether the recording goes on until a given time."""
        self._reaches = reaches
        #: For each option: the time that was chosen, and from when on the choice is worth a note.
        self._chosen: dict[str, tuple[int, int]] = {}
        since = self._choose("since", filters.since_ns, start_ns)
        until = self._choose("until", filters.until_ns, max(start_ns, since or 0))
        self.filters = filters.but(since_ns=since, until_ns=until)

    def notes(self, end_ns: int) -> list[str]:
        return [
            f"--{option} was taken as {datetime.fromtimestamp(ns // NS_PER_S)}: "
            "for another day, give the date too"
            for option, (ns, doubtful_ns) in self._chosen.items()
            if end_ns >= doubtful_ns
        ]

    def _choose(self, option: str, given: int | TimeOfDay | None, start_ns: int) -> int | None:
        if not isinstance(given, TimeOfDay):
            return given
        try:
            first, second = (_on_day(given, start_ns, days) for days in (0, 1))
        except ValueError, OverflowError:  # a damaged time, at an end of the calendar
            return start_ns
        early_ns = start_ns - first
        if early_ns >= _MINUTE_NS and (
            second - early_ns <= start_ns or self._reaches(second - early_ns)
        ):
            self._chosen[option] = second, 0
        else:
            self._chosen[option] = first, second
        return self._chosen[option][0]
