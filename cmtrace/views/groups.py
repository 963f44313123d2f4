"""The counts behind `top`: a bounded table of groups, with rates over the last few seconds."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from cmtrace.events import Event
from cmtrace.model.batch import Timing
from cmtrace.model.text import printable
from cmtrace.views import words
from cmtrace.views.histogram import Histogram
from cmtrace.views.tables import Key, in_order, key_getter

MAX_GROUPS = 5_000
_RATE_S = 3
_OUTCOME = ("event", "ok", "cause", "errno", "count", "proto", *words.PLACE_FIELDS)


class Whereabouts:
    """The protocols of a group's events, and their place if they all have the same."""

    __slots__ = ("_places", "_protocols")

    def __init__(self) -> None:
        self._protocols: tuple[str, ...] = ()
        self._places: tuple[str | None, ...] = ()

    def add(self, proto: str | None, place: str | None) -> None:
        if proto and proto not in self._protocols:
            self._protocols += (proto,)
        if place not in self._places and len(self._places) < 2:
            self._places += (place,)

    def place(self) -> str | None:
        return "(several)" if len(self._places) > 1 else next(iter(self._places), None)

    def protocols(self) -> str:
        return printable("+".join(sorted(self._protocols, reverse=True)))


class Figures:
    __slots__ = ("accepts", "causes", "connects", "failed", "handshakes", "whereabouts")

    def __init__(self) -> None:
        self.connects = self.accepts = self.failed = 0
        self.causes: defaultdict[str, int] = defaultdict(int)
        self.whereabouts = Whereabouts()
        #: Made at the first success, which most groups of a scan never have.
        self.handshakes: Histogram | None = None

    def count(self) -> int:
        return self.connects + self.accepts + self.failed

    def percentile(self, percent: int) -> int:
        return self.handshakes.percentile(percent) if self.handshakes else 0

    def histogram(self) -> Histogram:
        self.handshakes = self.handshakes or Histogram()
        return self.handshakes

    def merge(self, other: Figures) -> None:
        self.connects += other.connects
        self.accepts += other.accepts
        self.failed += other.failed
        for cause, count in other.causes.items():
            self.causes[cause] += count
        if other.handshakes:
            self.histogram().merge(other.handshakes)


class Groups:
    """What has no room is counted under the key None, so the groups always add up."""

    def __init__(self, by: Sequence[str], now: float) -> None:
        self._key, self._key_and_outcome = key_getter(by), key_getter((*by, *_OUTCOME))
        #: For events that the kernel counted without their fields. A total needs none.
        self._unknown: Key = None if by else ()
        self._figures: defaultdict[Key, Figures] = defaultdict(Figures)
        #: When each recent interval began, and its counts. The last one has not ended.
        self._intervals: deque[tuple[float, Counter[Key]]] = deque([(now, Counter())])
        #: The sum of those that have ended.
        self._recent: Counter[Key] = Counter()
        #: What first() has given since the counts last changed.
        self._ranked: dict[tuple[int, str], list[Key]] = {}

    def __len__(self) -> int:
        return len(self._figures)

    def add(
        self, events: Iterable[Event], unknown: Iterable[Event], handshakes: Iterable[Timing]
    ) -> None:
        """The events are connects, accepts and failures."""
        self._ranked.clear()
        for timing in handshakes:
            key = self._unknown if timing.other else self._key(timing.event)
            self._figures[key].histogram().add(timing)
        current = self._intervals[-1][1]
        for known, part in ((True, events), (False, unknown)):
            for values, times in Counter(map(self._key_and_outcome, part)).items():
                key = values[: -len(_OUTCOME)] if known else self._unknown
                kind, ok, cause, errno, count, proto, *names = values[-len(_OUTCOME) :]
                figures, count = self._figures[key], count * times
                if key:
                    figures.whereabouts.add(proto, words.place_among(*names))
                if not ok:
                    figures.failed += count
                    figures.causes[cause or errno or "unknown"] += count
                elif kind == "connect":
                    figures.connects += count
                else:
                    figures.accepts += count
                current[key] = current.get(key, 0) + count
        if len(self._figures) > MAX_GROUPS:
            self._fold_smallest()

    def end_interval(self, now: float) -> None:
        if self._recent or self._intervals[-1][1]:
            self._ranked.clear()
        self._recent.update(self._intervals[-1][1])
        while len(self._intervals) > 1 and now - self._intervals[1][0] > _RATE_S - 0.5:
            if expired := self._intervals.popleft()[1]:
                self._recent -= expired
        self._intervals.append((now, Counter()))

    def figures(self, key: Key) -> Figures:
        return self._figures.get(key) or Figures()

    def rate(self, key: Key) -> float:
        seconds = self._intervals[-1][0] - self._intervals[0][0]
        return self._recent[key] / seconds if seconds else 0.0

    def first(self, count: int, sort: str) -> list[Key]:
        """The keys that rank highest. Ties go by count and then by key, and None comes last."""
        figures = self._figures
        measures: dict[str, Callable[[Key], int]] = {
            "rate": self._recent.__getitem__,
            "count": lambda key: figures[key].count(),
            "failed": lambda key: figures[key].failed,
            "p99": lambda key: figures[key].percentile(99),
        }

        def rank(key: Key) -> tuple[object, ...]:
            return key is None, -measures[sort](key), -figures[key].count(), in_order(key or ())

        if (count, sort) not in self._ranked:
            self._ranked[count, sort] = heapq.nsmallest(count, figures, key=rank)
        return self._ranked[count, sort]

    def _fold_smallest(self) -> None:
        """Frees half of the table at once, so that each new key pays only a little of the sort."""
        keys = sorted(filter(None, self._figures), key=lambda key: self._figures[key].count())
        folded, other = keys[: -(MAX_GROUPS // 2)], self._figures[None]
        for key in folded:
            other.merge(self._figures.pop(key))
        for counts in (self._recent, *(counts for _, counts in self._intervals)):
            if gone := [key for key in counts if key not in self._figures]:
                counts[None] += sum(map(counts.pop, gone))
