"""The views that record: everything, or only what surrounds an incident."""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection

from cmtrace.events import Event, Lost, format_time, make
from cmtrace.model.batch import Batch, View
from cmtrace.model.encoding import event_lines
from cmtrace.recording.files import Files

ANY_FAILURE = "failed"
_FLUSH_S = 0.5
_FLUSH_BYTES = 1 << 20
#: What Python spends on a kept event, beyond its line.
_OVERHEAD_BYTES = 180


class Recorder(View):
    def __init__(self, files: Files) -> None:
        self._files = files
        self._unwritten = bytearray()
        self._flush_at = 0.0

    def add(self, batch: Batch) -> None:
        self.write(event_lines(batch.events))

    def write(self, lines: bytes) -> None:
        self._unwritten += lines
        if len(self._unwritten) >= _FLUSH_BYTES or time.monotonic() >= self._flush_at:
            self.dump()

    def dump(self) -> None:
        lines, self._unwritten = bytes(self._unwritten), bytearray()
        self._flush_at = time.monotonic() + _FLUSH_S
        self._files.write(lines)

    def finish(self) -> None:
        self.dump()
        self._files.close()


class FlightRecorder(View):
    """Keeps the last `before_ns` in memory. A trigger writes that, and the next `after_ns`."""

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
        self._kept: deque[tuple[str, bytes]] = deque()
        self._kept_bytes = 0
        #: The events that the memory limit has pushed out, by their second.
        self._evicted: Counter[str] = Counter()
        self._writing_until = ""

    def add(self, batch: Batch) -> None:
        lines = event_lines(batch.events).splitlines(keepends=True)
        for event, line in zip(batch.events, lines, strict=True):
            if self._is_trigger(event):
                self._open_incident(event.time_ns, event.cause or event.errno or "a failure")
            if event.time <= self._writing_until:
                self._recorder.write(line)
            else:
                self._kept.append((event.time, line))
                self._kept_bytes += len(line) + _OVERHEAD_BYTES
        if batch.events:
            self._forget(batch.events[-1].time_ns)
        self._recorder.write(b"")

    def dump(self) -> None:
        self._open_incident(time.time_ns(), "dump")
        self._recorder.dump()

    def finish(self) -> None:
        self._recorder.finish()

    def _is_trigger(self, event: Event) -> bool:
        if event.cause in self._triggers:
            return True
        return not event.ok and ANY_FAILURE in self._triggers and type(event) is not Lost

    def _open_incident(self, time_ns: int, reason: str) -> None:
        if format_time(time_ns) > self._writing_until:
            self._tell(f"{reason} at {format_time(time_ns)[:19]}Z: writing the incident")
        self._forget(time_ns)
        if self._evicted:
            when = self._kept[0][0] if self._kept else format_time(time_ns)
            detail = "these did not fit in --max-memory"
            lost = make(Lost, time=when, ok=False, count=self._evicted.total(), detail=detail)
            self._recorder.write(event_lines([lost]))
            self._evicted.clear()
        while self._kept:
            self._recorder.write(self._kept.popleft()[1])
        self._kept_bytes = 0
        self._writing_until = max(self._writing_until, format_time(time_ns + self._after_ns))

    def _forget(self, now_ns: int) -> None:
        start = format_time(max(now_ns - self._before_ns, 0))
        while self._kept and (self._kept[0][0] < start or self._kept_bytes > self._max_bytes):
            when, line = self._kept.popleft()
            self._kept_bytes -= len(line) + _OVERHEAD_BYTES
            if when >= start:
                self._evicted[when[:19]] += 1
        while self._evicted and (second := next(iter(self._evicted))) < start[:19]:
            del self._evicted[second]
