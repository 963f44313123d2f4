"""The Python API. docs/python.md has examples, and the command line is built on it."""

import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, Self, Unpack

from cmtrace.errors import BadValue, RecordingWarning, naming_descriptor_shortage
from cmtrace.events import DEFAULT_KINDS, KINDS, Event, Lost, Socket
from cmtrace.model import keywords, values
from cmtrace.model.batch import Batch
from cmtrace.model.filters import FOR_EVENTS_ONLY, FilterOptions, Filters
from cmtrace.model.options import ENGINES, HOOKS, Options, ring_size, stall_time
from cmtrace.model.states import in_states, parse_states
from cmtrace.model.values import Given, parse_option
lazy from cmtrace.diagnosis import sources
lazy from cmtrace.diagnosis.diagnosis import Report
lazy from cmtrace.diagnosis.problem import Problem
lazy from cmtrace.recording.replay import Replay
lazy from cmtrace.session.live import Live

PathName = str | os.PathLike[str]
_UNUSED_RING_BYTES = 1 << 16


class Source(Protocol):
    @property
    def notes(self) -> list[str]: ...
    def batches(self, interval_ns: int | None, duration_ns: int | None) -> Iterator[Batch]: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...


class Events[S: Source]:
    """An iterator of events, and a context manager that frees what is behind them."""

    def __init__(
        self, source: S, duration_ns: int | None, count: int | None, hides_harmless: bool = False
    ) -> None:
        self.source, self._hides_harmless = source, hides_harmless
        #: How many harmless failures have been left out.
        self.hidden = 0
        self._duration_ns, self._remaining = duration_ns, count
        # Nothing here refers back to self, so one that is dropped is freed at once.
        self._batches = source.batches(None, duration_ns)
        self._due: deque[Event] = deque()
        self._closed = False
        #: The threads that are in a call of the source, which a signal handler may interrupt.
        self._inside: set[int] = set()
        weakref.finalize(self, source.close).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while not self._closed:
            try:
                return self._due.popleft()
            except IndexError:
                self._refill()
        raise StopIteration

    @property
    def notes(self) -> list[str]:
        """What a live trace cannot see on this host, or a filter cannot tell from a recording."""
        return list(self.source.notes)

    def stop(self) -> None:
        """Ends the iteration once what is pending is given. Safe in a thread or signal handler."""
        self.source.stop()

    def close(self) -> None:
        """Ends the iteration at once, and frees the source. Safe in a thread or signal handler."""
        self._closed = True
        if threading.get_ident() in self._inside:
            self.source.stop()  # the interrupted call closes it
        else:
            with self._in_source():
                self.source.close()

    def batches(self, interval_ns: int | None = None) -> Iterator[Batch]:
        batches = self.source.batches(interval_ns, self._duration_ns)
        while (batch := self._next_of(batches)) is not None:
            yield batch

    def wanted_part(self, batch: Batch) -> Batch:
        """What is hidden does not use up the count."""
        if self._hides_harmless:
            self.hidden += sum(e.count for e in (*batch.events, *batch.other) if e.harmless)
            batch = batch.select([lambda event: not event.harmless])
        return self.within_count(batch)

    def within_count(self, batch: Batch) -> Batch:
        if self._remaining is not None:
            kept = []
            for event in batch.events:
                if self._remaining:
                    kept.append(event)
                    self._remaining -= type(event) is not Lost
            batch.events = kept
        return batch

    def _refill(self) -> None:
        batch = None
        try:
            if (batch := self._next_of(self._batches)) is not None:
                self._due += batch.events
        finally:
            if batch is None:
                self.close()

    def _next_of(self, batches: Iterator[Batch]) -> Batch | None:
        if self._closed or self._remaining == 0:
            return None
        try:
            with self._in_source(), naming_descriptor_shortage():
                batch = next(batches, None)
        finally:
            if self._closed:
                self.close()
        return None if batch is None or self._closed else self.wanted_part(batch)

    @contextmanager
    def _in_source(self) -> Iterator[None]:
        try:
            self._inside.add(threading.get_ident())
            yield
        finally:
            self._inside.discard(threading.get_ident())


@naming_descriptor_shortage()
def open_trace(
    filters: Filters,
    options: Options,
    duration_ns: int | None = None,
    count: int | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> Events[Live]:
    if filters.since_ns or filters.until_ns:
        remedy = "use --duration" if filters.events else "leave it out"
        raise BadValue(f"it applies to recordings only: add --read, or {remedy}", "since")
    return Events(Live(filters, options, tell, duration_ns), None, count, filters.harmless is False)


@naming_descriptor_shortage()
def open_recordings(
    paths: Iterable[PathName],
    filters: Filters,
    warn: Callable[[str], None],
    private_data: bool = False,
    duration_ns: int | None = None,
    count: int | None = None,
    counted_by: tuple[str, ...] | None = None,
) -> Events[Replay]:
    replay = Replay([*map(Path, paths)], filters, warn, private_data, None if count else counted_by)
    return Events(replay, duration_ns, count, filters.harmless is False)


@naming_descriptor_shortage()
def live_sockets(filters: Filters, options: Options, tell: Callable[[str], None]) -> list[Socket]:
    # With no kind of event to trace, nothing is attached.
    options = options.but(lists_sockets=True, hooks="tracepoint", buffer_size=_UNUSED_RING_BYTES)
    with open_trace(filters.but(events=()), options, tell=tell) as trace:
        found = trace.source.sockets()
        for note in (*trace.notes, *trace.source.shortages()):
            tell(note)
        return found


def recorded_sockets(
    paths: Iterable[PathName], filters: Filters, warn: Callable[[str], None]
) -> list[Socket]:
    """Each host's first list. All the rows of a list have one time."""
    firsts: dict[str | None, str] = {}
    with open_recordings(paths, filters.but(events=(Socket.event,)), warn) as events:
        rows = (event for event in events if isinstance(event, Socket))
        found = [row for row in rows if firsts.setdefault(row.host, row.time) == row.time]
        for note in events.notes:
            warn(note)
        return found


def _warn_of_damage(message: str) -> None:
    warnings.warn(message, RecordingWarning, stacklevel=1)


def _options(engine: str, stall: str | float, hooks: str = "auto") -> Options:
    return Options(
        engine=keywords.choice("engine", engine, ENGINES, "an engine"),
        hooks=keywords.choice("hooks", hooks, HOOKS, "a kind of hook"),
        stall_ns=parse_option("stall", stall_time, stall),
    )


def trace(
    *,
    duration: str | float | None = None,
    count: int | None = None,
    phases: bool = False,
    private_data: bool = False,
    engine: str = "auto",
    hooks: str = "auto",
    buffer_size: str | int = "8M",
    stall: str | float = "3s",
    **filters: Unpack[FilterOptions],
) -> Events[Live]:
    """Traces the live kernel. No event is missed from the moment this returns.

    The arguments are the command line's options. A duration without a unit is in seconds, and
    counts from when this returns.
    """
    options = _options(engine, stall, hooks).but(
        buffer_size=parse_option("buffer_size", ring_size, buffer_size),
        phases=keywords.flag("phases", phases),
        private_data=keywords.flag("private_data", private_data),
    )
    ns = None if duration is None else parse_option("duration", values.duration_ns, duration)
    return open_trace(keywords.filters(filters, DEFAULT_KINDS), options, ns, keywords.count(count))


def read(
    *paths: PathName,
    count: int | None = None,
    private_data: bool = False,
    **filters: Unpack[FilterOptions],
) -> Events[Replay]:
    """Reads recordings, or folders of them, merged by time. It needs no privilege.

    Every kind of event is given unless `events` says otherwise. Damage is a RecordingWarning.
    """
    parsed = keywords.filters(filters, KINDS)
    private_data = keywords.flag("private_data", private_data)
    return open_recordings(
        keywords.paths(paths), parsed, _warn_of_damage, private_data, count=keywords.count(count)
    )


def sockets(
    *paths: PathName,
    state: Given = None,
    stall: str | float = "3s",
    engine: str = "auto",
    **filters: Unpack[FilterOptions],
) -> list[Socket]:
    """The connections and listeners that are open now, or were as these recordings began."""
    for name in FOR_EVENTS_ONLY:
        if filters.get(name) is not None:
            raise BadValue(f"{name} selects events, and not sockets: leave it out", name)
    parsed, states = keywords.filters(filters, ()), parse_states(state)
    options = _options(engine, stall)
    if paths:
        found = recorded_sockets(keywords.paths(paths), parsed, _warn_of_damage)
    else:
        found = live_sockets(parsed, options, lambda note: None)
    return in_states(found, states)


def why(
    *paths: PathName,
    duration: str | float | None = None,
    stall: str | float = "3s",
    engine: str = "auto",
    hooks: str = "auto",
    **filters: Unpack[FilterOptions],
) -> list[Problem]:
    """What is wrong, most serious first: in these recordings, or on this host in the next 5 s."""
    asked, live = keywords.filters(filters, sources.KINDS), not paths
    options = _options(engine, stall, hooks).but(lists_sockets=True)
    ns = None if duration is None else parse_option("duration", values.duration_ns, duration)
    wanted = sources.source_filters(asked, live)
    reports: list[Report] = []
    with (
        open_trace(wanted, options, ns or sources.DEFAULT_NS)
        if live
        else open_recordings(
            keywords.paths(paths), wanted, _warn_of_damage, duration_ns=ns, counted_by=()
        )
    ) as events:
        diagnosis = sources.diagnosis_of(events.source, live, asked, reports.append)
        for batch in events.batches():
            diagnosis.add(batch)
        diagnosis.finish()
    return reports[0].problems
