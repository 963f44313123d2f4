"""The views that record: everything, or only what surrounds an incident."""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress

from cmtrace.errors import CmtraceError
from cmtrace.events import NS_PER_S, Event, Lost, Socket, format_time, make
from cmtrace.model.batch import Batch, View
from cmtrace.model.encoding import recorded_lines
from cmtrace.model.problems import needs_attention
from cmtrace.model.states import in_states
from cmtrace.recording.files import Files

ANY_FAILURE, ANY_PROBLEM = "failed", "problem"
_FLUSH_S = 0.5
_FLUSH_BYTES = 1 << 20
#: What Python spends on a kept event, beyond its line.
_OVERHEAD_BYTES = 190
#: A trigger can arrive after events that are this much newer, and its window must still be there.
_LATENESS_NS = 2 * NS_PER_S
_MOST_SLICES = 10_000
#: Lists of what is open may take this share of a CPU, and one part in so many of a later file.
_LISTING_SHARE, _FILE_TO_LIST = 0.01, 4
_ROWS_AT_ONCE = 1024


class Recorder(View):
    def __init__(self, files: Files, sockets: Callable[[], Sequence[Socket]] = tuple) -> None:
        """`sockets` gives those that are open."""
        self._files, self._sockets = files, sockets
        self._unwritten = bytearray()
        self._flush_at = self._may_list_at = 0.0
        #: The file that was being written when they were last listed, and the list's size.
        self._listed_in, self._list_bytes = files.path, 0

    def add(self, batch: Batch) -> None:
        self.write(recorded_lines(batch.events))
        # The earlier files may be removed, or read apart.
        has_room = self._list_bytes * _FILE_TO_LIST < (self._files.max_size or 0)
        if self._files.path != self._listed_in and has_room:
            self.list_sockets()

    def list_sockets(self, when: str | None = None) -> None:
        """Writes what is open, as of `when` or now, unless that has had its share of the time."""
        if time.monotonic() < self._may_list_at:
            return
        working = time.thread_time()
        rows = in_states(self._sockets(), ())
        for row in rows:
            row.time = when or row.time
        self._list_bytes = 0
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            self.write(lines := recorded_lines(rows[start : start + _ROWS_AT_ONCE]))
            self._list_bytes += len(lines)
        self._listed_in = self._files.path
        self._may_list_at = time.monotonic() + (time.thread_time() - working) / _LISTING_SHARE

    def write(self, lines: bytes) -> None:
        self._unwritten += lines
        if len(self._unwritten) >= _FLUSH_BYTES or time.monotonic() >= self._flush_at:
            self.dump()

    def dump(self) -> None:
        lines, self._unwritten = bytes(self._unwritten), bytearray()
        self._flush_at = time.monotonic() + _FLUSH_S
        self._files.write(lines)

    def finish(self) -> None:
        with closing(self._files):
            self.dump()

    def abandon(self) -> None:
        with suppress(CmtraceError, OSError):  # the error that ended the run is the one to tell
            self.finish()


def _slice_width(span_ns: int) -> int:
    """How much of a time's text names its slice: down to the millisecond, if that is few enough."""
    fine_enough = (n for n in (3, 2, 1) if span_ns * 10**n <= _MOST_SLICES * NS_PER_S)
    return len("2026-03-01T14:02:11.") + next(fine_enough, 0)


class FlightRecorder(View):
    """Keeps the last `before_ns` in memory. A trigger writes that, what is open, and the next
    `after_ns`.

    What memory cannot hold is counted by slices of time. An incident starts where a slice does,
    so each of its events is either written or counted.
    """

    def __init__(
        self,
        recorder: Recorder,
        triggers: Collection[str],
        before_ns: int,
        after_ns: int,
        max_bytes: int,
        tell: Callable[[str], None],
    ) -> None:
        self._recorder, self._triggers, self._tell = recorder, triggers, tell
        self._before_ns, self._after_ns, self._max_bytes = before_ns, after_ns, max_bytes
        self._kept: deque[tuple[str, bytes, int]] = deque()
        self._kept_bytes = 0
        #: The events that the memory limit has pushed out, by their slice.
        self._evicted: Counter[str] = Counter()
        self._slice_width = _slice_width(before_ns)
        self._writing_until = ""
        self._in_incident = self._list_is_due = False

    def add(self, batch: Batch) -> None:
        lines = recorded_lines(batch.events).splitlines(keepends=True)
        for event, line in zip(batch.events, lines, strict=True):
            if self._is_trigger(event):
                reason = event.cause or event.errno or ("a retry" if event.ok else "a failure")
                self._open_incident(event.time_ns, reason)
            # A loss is timed when it is noticed, but began just after the event before it.
            self._in_incident = event.time <= self._writing_until or (
                self._in_incident and type(event) is Lost
            )
            if self._in_incident:
                self._recorder.write(line)
            else:
                self._kept.append((event.time, line, event.count))
                self._kept_bytes += len(line) + _OVERHEAD_BYTES
        if batch.events:
            self._forget(batch.events[-1].time_ns - _LATENESS_NS)
        self._list_if_due()
        self._recorder.write(b"")

    def dump(self) -> None:
        self._open_incident(time.time_ns(), "dump")
        self._list_if_due()
        self._recorder.dump()

    def finish(self) -> None:
        self._recorder.finish()

    def abandon(self) -> None:
        self._recorder.abandon()

    def _list_if_due(self) -> None:
        if self._list_is_due:
            self._list_is_due = False
            self._recorder.list_sockets()

    def _is_trigger(self, event: Event) -> bool:
        if event.cause in self._triggers:
            return True
        if ANY_PROBLEM in self._triggers and needs_attention(event):
            return True
        return not event.ok and ANY_FAILURE in self._triggers and type(event) is not Lost

    def _open_incident(self, time_ns: int, reason: str) -> None:
        if format_time(time_ns) > self._writing_until:
            self._tell(f"{reason} at {format_time(time_ns)[:19]}Z: writing the incident")
            self._list_is_due = True
        start = self._forget(time_ns)
        evicted = sum(count for when, count in self._evicted.items() if when >= start)
        self._evicted.clear()
        if evicted:
            when = self._kept[0][0] if self._kept else format_time(time_ns)
            detail = "these did not fit in --max-memory"
            lost = make(Lost, time=when, ok=False, count=evicted, detail=detail)
            self._recorder.write(recorded_lines([lost]))
        while self._kept:
            self._recorder.write(self._kept.popleft()[1])
        self._kept_bytes = 0
        self._writing_until = max(self._writing_until, format_time(time_ns + self._after_ns))

    def _forget(self, now_ns: int) -> str:
        """Drops what is too old or does not fit. Gives the slice with which the window starts."""
        start = format_time(max(now_ns - self._before_ns, 0))[: self._slice_width]
        while self._kept and (self._kept[0][0] < start or self._kept_bytes > self._max_bytes):
            when, line, count = self._kept.popleft()
            self._kept_bytes -= len(line) + _OVERHEAD_BYTES
            if when >= start:
                self._evicted[when[: self._slice_width]] += count
        while self._evicted and (oldest := next(iter(self._evicted))) < start:
            del self._evicted[oldest]
        return start
