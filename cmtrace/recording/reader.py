"""Reads one recording, or saved JSON output. Damage costs only the part that is damaged."""

import codecs
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from cmtrace.errors import CmtraceError
from cmtrace.events import Event
from cmtrace.model.text import printable
from cmtrace.recording import decoding, foreign
from cmtrace.recording.decoding import DAMAGE, HEADER_TRACE, MAX_FIELD, LongField, NewerFormat
from cmtrace.recording.faults import Faults
from cmtrace.recording.header import FORMAT_VERSION, Header
from cmtrace.recording.lines import HOLE, Lines, TooLong
from cmtrace.recording.members import Gap
from cmtrace.recording.skimming import Skimmer
from cmtrace.recording.sources import Gone

#: A file is refused after this many damaged lines in a row, and sooner if it starts with them.
MAX_DAMAGED_IN_ROW, MAX_DAMAGED_AT_START = 100_000, 1_000
_OUR_STARTS = (decoding.HEADER_START, decoding.EVENT_START)
#: Where a line was glued to what is left of another. Within a string, the quotes are escaped.
_BEFORE_OUR_START = re.compile(rb'(?=\{"format": ?"cmtrace"|\{"event": ?")')


class Reader:
    def __init__(
        self, lines: Lines, warn: Callable[[str], None], skimmer: Skimmer | None = None
    ) -> None:
        self._lines, self._source, self._skimmer = lines, lines.source, skimmer
        self._faults = Faults(self._source.name, warn)
        #: The header above the events last given. Saved JSON output has none.
        self.header: Header | None = None
        #: Goes up at each header, and wherever one may have been lost.
        self.part = 0
        self._line_number = self._damaged_in_row = 0
        #: Since the header: its sound lines, and its damaged lines and gaps.
        self._sound = self._unsound_lines = self._gaps = 0
        self._last_time: str | None = None
        self._recognised = False
        self._first_fault = ""

    def __iter__(self) -> Generator[list[Event]]:
        try:
            with closing(self._source):
                for piece in self._lines:
                    self._source.shared.check()
                    if isinstance(piece, Gap):
                        self._skip_gap(piece)
                    else:
                        yield from self._parse(piece)
        except Gone:
            self._faults.ends_early("it was removed or replaced while it was being read")
        except (TooLong, LongField, NewerFormat) as error:
            raise self._refusal(error) from None
        if not (self._recognised or self._faults.gaps):
            if self._first_fault:
                raise self._not_a_recording()
            self._faults.ends_early("it is empty")
        self._check_count()
        self._faults.sum_up()

    def _parse(self, lines: bytes) -> Iterator[list[Event]]:
        if lines.startswith(decoding.HEADER_START) and (end := lines.find(b"\n") + 1):
            yield from self._parse_each(lines[:end])  # so that the rest can go the quick way
            lines = lines[end:]
        line_count = len(lines) - len(lines.replace(b"\n", b""))  # quicker than count()
        # The first events are read whole, to know the file for a recording, and when it starts.
        skimmed = self._skimmer and self._last_time and self._skimmer.skim(lines, line_count)
        try:
            events = skimmed or decoding.events_in(lines)
        except (*DAMAGE, LongField):
            yield from self._parse_each(lines)
            return
        self._line_number += line_count
        if events:
            self._note_sound(line_count if skimmed else len(events))
            self._last_time = events[-1].time
            yield events

    def _parse_each(self, lines: bytes) -> Iterator[list[Event]]:
        events: list[Event] = []
        for item in self._items(lines):
            if isinstance(item, list):
                events += item
                self._note_sound(len(item))
                self._last_time = item[-1].time
                continue
            if events:  # they go out under the header that they had
                yield events
                events = []
            self._start_part(item)
        if events:
            yield events

    def _items(self, lines: bytes) -> Iterator[list[Event] | Header | None]:
        """Events and headers, and None where a header may have been lost."""
        for line in lines.removesuffix(b"\n").split(b"\n"):
            self._line_number += 1
            line = line.removeprefix(codecs.BOM_UTF8)
            parts = [line]
            while parts:
                self._source.shared.check()
                part = parts.pop()
                try:
                    if item := self._decode(part):
                        yield item
                except DAMAGE as error:
                    if part is line and len(glued := _split_glued(line)) > 1:
                        parts = glued[::-1]
                    elif not (parts or lines.endswith(b"\n")) and self._is_torn(part):
                        self._faults.ends_early(f"it is cut short in line {self._line_number}")
                    elif self._skip_damage(part, str(error)):
                        yield None

    def _decode(self, line: bytes) -> list[Event] | Header:
        try:
            return decoding.events_in(line)
        except DAMAGE:
            if b"{" not in line:
                raise
            if header := decoding.header_in(line):
                return header
            if not (kind := decoding.unknown_kind_in(line)):
                raise
        self._faults.unknown_kind(kind)
        self._note_sound(1)
        return []

    def _is_torn(self, last: bytes) -> bool:
        """Whether what the file ends in is the start of a line of a recording."""
        ours = any(start.startswith(last.lstrip()[: len(start)]) for start in _OUR_STARTS)
        return (self._recognised or ours) and decoding.is_unfinished(last.rstrip(b"\0"))

    def _skip_damage(self, line: bytes, reason: str) -> bool:
        """Says whether it may have been, or have covered, a header."""
        if not self._recognised:
            self._first_fault = self._first_fault or f"line {self._line_number}: {reason[:100]}"
            if foreign.advice(self._lines.start) or self._damaged_in_row >= MAX_DAMAGED_AT_START:
                raise self._not_a_recording()
        self._unsound_lines += 1
        self._damaged_in_row += 1
        if self._damaged_in_row > MAX_DAMAGED_IN_ROW:
            raise CmtraceError(
                f"{self._source.name}: over {MAX_DAMAGED_IN_ROW:,} lines in a row are damaged, up "
                f"to line {self._line_number}: remove them, as with `zgrep -a '^{{' FILE`"
            )
        hides_header = HOLE in line or bool(HEADER_TRACE.search(line))
        self._faults.damaged_line(self._line_number, reason, hides_header and bool(self.header))
        return hides_header

    def _skip_gap(self, gap: Gap) -> None:
        self._gaps += 1
        self._faults.gap(gap, self._last_time, bool(self.header) and gap.may_hide_header)
        if gap.may_hide_header:
            self._start_part(None)

    def _start_part(self, header: Header | None) -> None:
        if header:
            self._note_sound(0)
            self._check_count()
        self.header = header
        self.part += 1
        self._sound = self._unsound_lines = self._gaps = 0

    def _note_sound(self, lines: int) -> None:
        self._sound += lines
        self._damaged_in_row = 0
        if not self._recognised:
            self._recognised = True
            self._faults.release()

    def _check_count(self) -> None:
        if not self.header:
            return
        if (promised := self.header.events) is None:
            self._faults.ends_early("it was never closed, so its recorder still runs or was killed")
        elif isinstance(promised, int) and self._sound + self._unsound_lines < promised:
            self._faults.missing(self._sound, promised, bool(self._unsound_lines or self._gaps))

    def _not_a_recording(self) -> CmtraceError:
        name = self._source.name
        if advice := foreign.advice(self._lines.start):
            return CmtraceError(f"{name} is not a cmtrace recording as it stands; {advice}")
        return CmtraceError(
            f"{name} is not a cmtrace recording, as it starts with no header or event "
            f"({printable(self._first_fault)}): give the output of `cmtrace record` or "
            "`cmtrace --format json`"
        )

    def _refusal(self, error: Exception) -> CmtraceError:
        name = self._source.name
        if isinstance(error, NewerFormat):
            return CmtraceError(
                f"{name} has format version {error}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade cmtrace"
            )
        if not self._recognised and foreign.advice(self._lines.start):
            return self._not_a_recording()
        fault = f"line {self._line_number + 1} is over 1 MiB"
        if isinstance(error, LongField):
            fault = f"`{error}` in line {self._line_number} is over {MAX_FIELD:,} characters"
        return CmtraceError(
            f"{name}: {fault}, which cmtrace never writes: "
            "give a cmtrace recording, or remove that line"
        )


def _split_glued(line: bytes) -> list[bytes]:
    return [part for part in _BEFORE_OUR_START.split(line) if part]
