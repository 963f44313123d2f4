"""Reads one recording, or saved JSON output, and says what is wrong with it."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from cmtrace.errors import BadValue, CmtraceError
from cmtrace.events import TYPES, AnyEvent, Event, format_time, parse_second
from cmtrace.model.text import plural, printable
from cmtrace.model.values import instant_ns
from cmtrace.recording.header import FORMAT_VERSION, Header
from cmtrace.recording.lines import BLOCK, Broken, TooLong, plain_text, whole_lines

_EVENTS: msgspec.json.Decoder[Event] = msgspec.json.Decoder(AnyEvent)
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_TIME_SHAPE = b"0000-00-00T00:00:00.000000000Z\n"
_TIME_WITH_OFFSET = re.compile(r"[0-9-]{10}[T ][0-9:.]+(Z|[+-][0-9:]+)")
_OUR_STARTS = (b'{"format":"cmtrace"', b'{"event":"')
_NAMED_LINES, _NAMED_KINDS = 10, 5
_DAMAGE = (msgspec.DecodeError, ValueError, OverflowError, RecursionError)


class _Version(msgspec.Struct):
    """All that can be assumed of a header from a later release."""

    format: str
    version: int


class _NewerEvent(msgspec.Struct):
    """All that can be assumed of an event from a later release."""

    event: Annotated[str, msgspec.Meta(pattern=r"^[a-z_]{1,32}\Z")]
    time: str
    proto: str | None
    ok: bool


def _unknown_kind(line: bytes) -> str | None:
    try:
        kind = msgspec.json.decode(line, type=_NewerEvent).event
    except _DAMAGE:
        return None
    return None if kind in TYPES else kind


def _decode(lines: bytes) -> list[Event]:
    events = _EVENTS.decode_lines(lines)
    times = [event.time for event in events]
    if "\n".join([*times, ""]).encode().translate(_DIGITS_TO_ZERO) != _TIME_SHAPE * len(times):
        for event in events:  # another tool has rewritten them
            if not _TIME_WITH_OFFSET.fullmatch(event.time):
                raise ValueError("its time is not RFC 3339, with an offset or Z")
            event.time = format_time(instant_ns(event.time))
        return events
    one_second = times and min(times)[:19] == max(times)[:19]
    for second in {time[:19] for time in (times[:1] if one_second else times)}:
        parse_second(second)
    return events


class Reader:
    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.name = "standard input" if str(path) == "-" else printable(str(path))
        self._path, self._warn = path, warn
        #: The header above the events last given. Saved JSON output has none.
        self.header: Header | None = None
        self.bytes_read = 0
        self._lines = self._events = self._damaged = 0
        self._recognised = self._cut = False
        self._unknown_kinds: Counter[str] = Counter()

    def __iter__(self) -> Iterator[list[Event]]:
        try:
            for lines in whole_lines(plain_text(self._blocks())):
                yield from self._parse(lines)
        except Broken as error:
            self._cut_short(f"{error} after line {self._lines}")
        except TooLong:
            raise CmtraceError(
                f"{self.name}: line {self._lines + 1} is over 1 MiB, which no event is: "
                "give a cmtrace recording, or remove that line"
            ) from None
        if not self._recognised:
            self._cut_short("it is empty")
        self._check_count()
        if self._damaged > _NAMED_LINES:
            self._warn(f"{self.name}: {self._damaged:,} damaged lines were skipped in all")
        if unknown := self._unknown_kinds:
            self._warn(
                f"{self.name}: it has {plural(unknown.total(), 'event')} of a kind that this "
                f"release leaves out ({', '.join(unknown)}): a newer cmtrace shows them"
            )

    def _blocks(self) -> Iterator[bytes]:
        try:
            fd = os.dup(0) if str(self._path) == "-" else os.open(self._path, os.O_RDONLY)
            try:
                while block := os.read(fd, BLOCK):
                    self.bytes_read += len(block)
                    yield block
            finally:
                os.close(fd)
        except OSError as error:
            raise BadValue(
                f"cannot read {str(self._path)!r} ({error.strerror}): "
                "give a recording that you may read, a folder of them, or -",
                "read",
            ) from None

    def _parse(self, lines: bytes) -> Iterator[list[Event]]:
        try:
            events = _decode(lines)
        except _DAMAGE:
            yield from self._parse_each(lines)
            return
        self._lines += len(lines) - len(lines.replace(b"\n", b""))  # far quicker than count()
        if events:
            yield self._counted(events)

    def _parse_each(self, lines: bytes) -> Iterator[list[Event]]:
        events: list[Event] = []
        damage: list[tuple[int, Exception]] = []
        for line in lines.removesuffix(b"\n").split(b"\n"):
            self._lines += 1
            line = line.removeprefix(codecs.BOM_UTF8)
            try:
                events += _decode(line)
            except _DAMAGE as error:
                if kind := _unknown_kind(line):
                    self._note_unknown(kind)
                    continue
                if not (header := self._header_in(line)):
                    damage.append((self._lines, error))
                    continue
                if events:
                    yield self._counted(events)
                self._check_count()
                self.header, self._recognised, self._events, events = header, True, 0, []

        torn = damage and damage[-1][0] == self._lines and not lines.endswith(b"\n")
        ours = any(start.startswith(lines.lstrip()[: len(start)]) for start in _OUR_STARTS)
        if damage and not (self._recognised or events or (torn and ours)):
            raise CmtraceError(
                f"{self.name} is not a cmtrace recording (line {damage[0][0]} is neither a header "
                "nor an event): give the output of `cmtrace record` or `cmtrace --format json`"
            )
        if torn:
            self._cut_short(f"it is cut short in line {damage.pop()[0]}")
        for number, problem in damage:
            self._damaged += 1
            if self._damaged <= _NAMED_LINES:
                reason = printable(str(problem)[:100])
                self._warn(f"{self.name}: line {number} is damaged, and is skipped ({reason})")
        if events:
            yield self._counted(events)

    def _note_unknown(self, kind: str) -> None:
        has_room = kind in self._unknown_kinds or len(self._unknown_kinds) < _NAMED_KINDS
        self._unknown_kinds[kind if has_room else "..."] += 1
        self._recognised = True
        self._events += 1

    def _header_in(self, line: bytes) -> Header | None:
        try:
            found = msgspec.json.decode(line, type=_Version)
            if found.format == "cmtrace" and found.version > FORMAT_VERSION:
                raise CmtraceError(
                    f"{self.name} has format version {found.version}, and this release reads up "
                    f"to {FORMAT_VERSION}: upgrade cmtrace"
                )
            return msgspec.json.decode(line, type=Header)
        except _DAMAGE:
            return None

    def _counted(self, events: list[Event]) -> list[Event]:
        self._recognised = True
        self._events += len(events)
        return events

    def _check_count(self) -> None:
        promised = self.header.events if self.header else msgspec.UNSET
        if promised is None:
            self._cut_short("it was never closed, so its recorder still runs or was killed")
        elif promised is not msgspec.UNSET and self._events + self._damaged < promised:
            self._cut_short(f"it is cut short, as it had {plural(promised, 'event')}")

    def _cut_short(self, how: str) -> None:
        if not self._cut:
            self._cut = True
            self._warn(f"{self.name}: {how}; its whole events are read")
