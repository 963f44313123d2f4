"""The Python API. docs/python.md has examples, and the command line is built on it."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from cmtrace.errors import BadValue, RecordingWarning
from cmtrace.events import KINDS, Event, Lost
from cmtrace.model import values
from cmtrace.model.batch import Batch
from cmtrace.model.filters import FilterOptions, Filters, parse_filters
from cmtrace.model.options import ENGINES, HOOKS, Options, ring_size
from cmtrace.model.values import parse_option

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from cmtrace.recording.replay import Replay
    from cmtrace.session.live import Live

PathName = str | os.PathLike[str]


class Source(Protocol):
    notes: list[str]

    def batches(self, interval_ns: int | None, duration_ns: int | None) -> Iterator[Batch]: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...


S = TypeVar("S", bound=Source)


class Events(Generic[S]):
    """An iterator of events, and a context manager that frees what is behind them."""

    def __init__(self, source: S, duration_ns: int | None, count: int | None) -> None:
        self.source = source
        self._duration_ns, self._remaining = duration_ns, count
        self._events = self._each()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> "Self":
        return self

    def __next__(self) -> Event:
        return next(self._events)

    @property
    def notes(self) -> list[str]:
        """What a live trace cannot see on this host: the sentences of the command's banner."""
        return list(self.source.notes)

    def stop(self) -> None:
        """Ends the iteration once what is pending is given. Safe in a thread or signal handler."""
        self.source.stop()

    def close(self) -> None:
        self._events = iter(())
        self.source.close()

    def batches(self, interval_ns: int | None = None) -> Iterator[Batch]:
        for batch in self.source.batches(interval_ns, self._duration_ns):
            yield self.within_count(batch)
            if self._remaining == 0:
                return

    def within_count(self, batch: Batch) -> Batch:
        if self._remaining is not None:
            kept = []
            for event in batch.events:
                if self._remaining:
                    kept.append(event)
                    self._remaining -= type(event) is not Lost
            batch.events = kept
        return batch

    def _each(self) -> Iterator[Event]:
        with closing(self.source):
            for batch in self.batches():
                yield from batch.events


def open_trace(
    filters: Filters,
    options: Options,
    duration_ns: int | None = None,
    count: int | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> "Events[Live]":
    if filters.since_ns or filters.until_ns:
        raise BadValue("it applies to recordings only: add --read, or use --duration", "since")
    from cmtrace.session.live import Live

    return Events(Live(filters, options, tell), duration_ns, count)


def open_recordings(
    paths: Iterable[PathName],
    filters: Filters,
    warn: Callable[[str], None],
    private_data: bool = False,
    duration_ns: int | None = None,
    count: int | None = None,
) -> "Events[Replay]":
    from cmtrace.recording.replay import Replay

    return Events(Replay([*map(Path, paths)], filters, warn, private_data), duration_ns, count)


def _count(count: int | None) -> int | None:
    if count is not None and count < 1:
        raise BadValue(f"{count!r} is not a count: give a number above zero", "count")
    return count


def trace(
    *,
    duration: str | float | None = None,
    count: int | None = None,
    phases: bool = False,
    private_data: bool = False,
    engine: str = "auto",
    hooks: str = "auto",
    buffer_size: str | int = "8M",
    **filters: "Unpack[FilterOptions]",
) -> "Events[Live]":
    """Traces the live kernel. No event is missed from the moment this returns.

    The arguments are the command line's options. A duration without a unit is in seconds.
    """
    options = Options(
        engine=values.choice(engine, ENGINES, "an engine"),
        hooks=values.choice(hooks, HOOKS, "a kind of hook"),
        buffer_size=parse_option("buffer_size", ring_size, buffer_size),
        phases=phases,
        private_data=private_data,
    )
    ns = None if duration is None else parse_option("duration", values.duration_ns, duration)
    return open_trace(parse_filters(filters), options, ns, _count(count))


def read(
    *paths: PathName,
    count: int | None = None,
    private_data: bool = False,
    **filters: "Unpack[FilterOptions]",
) -> "Events[Replay]":
    """Reads recordings, or folders of them, merged by time. It needs no privilege.

    Every kind of event is given unless `events` says otherwise. Damage is a RecordingWarning.
    """

    def warn(message: str) -> None:
        warnings.warn(message, RecordingWarning, stacklevel=1)

    parsed = parse_filters(filters, KINDS)
    return open_recordings(paths, parsed, warn, private_data, count=_count(count))
