"""The recorded source: any number of files, merged by time, as one stream of batches."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from operator import attrgetter
from pathlib import Path

from cmtrace.errors import BadValue
from cmtrace.events import Event, format_time, parse_time
from cmtrace.model.batch import Batch
from cmtrace.model.filters import Filters
from cmtrace.recording.caveats import RecordedFilters
from cmtrace.recording.days import Days
from cmtrace.recording.lines import Lines
from cmtrace.recording.merge import merged
from cmtrace.recording.reader import Reader
from cmtrace.recording.skimming import Skimmer, allows_skimming
from cmtrace.recording.sources import File, Sources, Stopped

#: Each run's connection numbers start at another multiple of this.
RUN_STRIDE = 10**12
_RECORDING_NAME = re.compile(r"[^.].*\.(jsonl|ndjson|json|gz)")
_TIME = attrgetter("time")
_LAST_NS = parse_time("9999-12-31T23:59:59.999999999Z")


def find_files(paths: Iterable[Path]) -> list[Path]:
    """Folders give their recordings. A file that is named twice is read once."""
    found: dict[str, Path] = {}
    for path in paths:
        inside = [path]
        if path.is_dir():
            named = (each for each in path.rglob("*") if _RECORDING_NAME.fullmatch(each.name))
            if not (inside := sorted(each for each in named if each.is_file())):
                raise BadValue(
                    f"the folder {str(path)!r} has no .jsonl or .gz file: name the files", "read"
                )
        found |= {os.path.realpath(each): each for each in inside}
    return list(found.values())


def _time_at(ns: int) -> str:
    return format_time(min(ns, _LAST_NS))


class Replay:
    def __init__(
        self,
        paths: Sequence[Path],
        filters: Filters,
        warn: Callable[[str], None],
        private_data: bool,
        counted_by: Sequence[str] | None = None,
    ) -> None:
        """With `counted_by`, healthy events may come counted, with only those fields."""
        self._counted_by = counted_by if allows_skimming(filters) else None
        self.paths = find_files(paths)
        self._private_data = private_data
        self._given = filters
        #: These are made once the first event has shown what day it is.
        self._filters: RecordedFilters | None = None
        self._days: Days | None = None
        self._latest = ""
        self._warn = warn
        self._sources = Sources()
        self._files = [Lines(self._sources.source(path)) for path in self.paths]
        self._offsets: dict[tuple[object, int], int] = {}
        self._started: str | None = None
        #: How many separate runs the files come from, as far as their first lines show.
        self.runs = len(self.paths)
        self._starts = [""] * len(self.paths)
        self._look_ahead()

    @property
    def notes(self) -> list[str]:
        """Where the filters could not give what they would have live, in what has been read."""
        if not (self._filters and self._days):
            return []
        return [*self._days.notes(parse_time(self._latest)), *self._filters.caveats()]

    def progress(self) -> float | None:
        """The fraction that has been read, unless a pipe is among the files."""
        with suppress(OSError):
            if all(path.is_file() for path in self.paths):
                total = sum(path.stat().st_size for path in self.paths)
                return sum(file.source.reached for file in self._files) / max(total, 1)
        return None

    def stop(self) -> None:
        """Safe in a signal handler: it only sets a flag."""
        self._sources.stopping = True

    def close(self) -> None:
        """Frees every descriptor. Another thread that is iterating comes to a quiet end."""
        self._sources.close()

    def batches(
        self, interval_ns: int | None = None, duration_ns: int | None = None
    ) -> Iterator[Batch]:
        """Intervals and the duration count in recorded time, from the start of the first run."""
        fields = None if interval_ns or duration_ns else self._counted_by
        skimmer = None if fields is None else Skimmer(fields)
        streams = [self._labelled(Reader(file, self._warn, skimmer)) for file in self._files]
        with suppress(Stopped), closing(self):
            yield from self._batches(merged(streams, self._starts), interval_ns, duration_ns)

    def _batches(
        self, stream: Iterator[list[Event]], interval_ns: int | None, duration_ns: int | None
    ) -> Iterator[Batch]:
        start_ns, last, interval_end = 0, "", None
        for events in stream:
            self._sources.check()
            self._latest = max(self._latest, events[-1].time)
            if not self._filters:
                start_ns = parse_time(min(self._started or events[0].time, events[0].time))
                last = _time_at(start_ns + duration_ns) if duration_ns else ""
                self._days = Days(self._given, start_ns, self._reaches)
                self._filters = RecordedFilters(self._days.filters)
            if last and min(map(_TIME, events)) > last:
                return
            events = self._filters.select(events)
            if last:
                events = [event for event in events if event.time <= last]
            first = 0
            for index, event in enumerate(events if interval_ns else ()):
                if interval_ns and event.time >= (interval_end or ""):
                    self._sources.check()
                    if interval_end:
                        yield Batch(events[first:index], interval_end=interval_end)
                    passed = max(event.time_ns - start_ns, 0) // interval_ns + 1
                    first, interval_end = index, _time_at(start_ns + passed * interval_ns)
            yield Batch(events[first:])
        if interval_end:
            yield Batch(interval_end=interval_end)

    def _reaches(self, time_ns: int) -> bool:
        """Whether a file has an event so late. A pipe does not count: it is read only once."""
        wanted = _time_at(time_ns)
        for path, file in zip(self.paths, self._files, strict=True):
            if isinstance(file.source, File):
                again = Reader(Lines(self._sources.source(path)), lambda warning: None)
                with closing(iter(again)) as blocks:
                    if any(max(map(_TIME, events)) >= wanted for events in blocks):
                        return True
        return False

    def _look_ahead(self) -> None:
        """Refuses a bad file before any output, and learns when each one's turn comes."""
        runs: set[object] = set()
        for index, file in enumerate(self._files):
            reader = Reader(file, lambda warning: None)
            if isinstance(file.source, File):
                with closing(iter(reader)) as blocks:
                    self._starts[index] = min(map(_TIME, next(blocks, [])), default="")
                file.source.reached = 0
            runs.add((reader.header and reader.header.run) or file)
            if reader.header and (started := reader.header.started):
                with suppress(ValueError):
                    started = format_time(parse_time(started))
                    self._started = min(started, self._started or started)
        self.runs = len(runs)

    def _labelled(self, reader: Reader) -> Iterator[list[Event]]:
        for events in reader:
            header = reader.header
            run = (header and header.run) or (reader, reader.part)
            host = header.host if header else None
            low = high = shift = 0
            for event in events:
                event.host = event.host or host
                if event.private_data and not self._private_data:
                    event.private_data = None
                if conn := event.conn:
                    if not low <= conn < high:
                        low = conn - conn % RUN_STRIDE  # above 0 in the saved output of a merge
                        high = low + RUN_STRIDE
                        offset = self._offsets.setdefault((run, low), len(self._offsets))
                        shift = offset * RUN_STRIDE - low
                    if shift:
                        event.conn = conn + shift
            yield events
