"""From lines to events and headers, each checked so that no view need doubt it."""

import re
from collections.abc import Iterable
from operator import attrgetter
from typing import Annotated

import msgspec

from cmtrace.events import TYPES, AnyEvent, Event, Socket, format_time, parse_second
from cmtrace.model.values import instant_ns
from cmtrace.recording.header import FORMAT_VERSION, Header

MAX_FIELD, MAX_DIGITS = 1 << 15, 100
#: What decoding a damaged line raises.
DAMAGE = (msgspec.DecodeError, ValueError, OverflowError, RecursionError)
HEADER_START, EVENT_START = b'{"format":"cmtrace"', b'{"event":"'
#: The names of a header's fields, which no event has. Some outlast most damage.
HEADER_TRACE = re.compile(rb'"(format|version|kernel|hooks|filters|started|run|events)":')

# Not strict, as other tools write 1 as 1.0 or "1".
_EVENTS: msgspec.json.Decoder[Event] = msgspec.json.Decoder(AnyEvent, strict=False)
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_TIME_SHAPE = b"0000-00-00T00:00:00.000000000Z\n"
_TIME_WITH_OFFSET = re.compile(r"[0-9-]{10}[T ][0-9:.]+(Z|[+-][0-9:]+)")
_COUNT = attrgetter("count")


class LongField(Exception):
    """Its argument is the field's name."""


class NewerFormat(Exception):
    """Its argument is the version."""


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


def events_in(lines: bytes) -> list[Event]:
    """Raises one of DAMAGE, or LongField, unless every line is a sound event."""
    events = _EVENTS.decode_lines(lines)
    if events:
        if _may_have_long_line(lines) or _may_have_long_number(lines):
            for event in events:
                check_sizes(event, event.__struct_fields__)
        if min(map(_COUNT, events)) < 1:
            raise ValueError("its count is below 1")
        _check_times(events)
    return events


def header_in(line: bytes) -> Header | None:
    try:
        found = msgspec.json.decode(line, type=_Version, strict=False)
        check_sizes(found, ["version"])
        if found.format == "cmtrace" and found.version > FORMAT_VERSION:
            raise NewerFormat(found.version)
        header = msgspec.json.decode(line, type=Header, strict=False)
        check_sizes(header, ["host", "run", "events"])  # the others are never shown
    except DAMAGE:
        return None
    return header


def unknown_kind_in(line: bytes) -> str | None:
    try:
        kind = msgspec.json.decode(line, type=_NewerEvent, strict=False).event
    except DAMAGE:
        return None
    return None if kind in (*TYPES, Socket.event) else kind


def is_unfinished(line: bytes) -> bool:
    """Whether it is sound JSON as far as it goes."""
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except DAMAGE as error:
        return "truncated" in str(error)
    return False


def _may_have_long_line(lines: bytes) -> bool:
    """A line as long as the limit covers one of these spans whole."""
    span = MAX_FIELD // 2
    return any(lines.find(b"\n", at - span, at) < 0 for at in range(span, len(lines) + 1, span))


def _may_have_long_number(lines: bytes) -> bool:
    """Every tenth byte nearly always settles it, where every byte slows reading by a tenth."""
    return all(
        b"0" * (MAX_DIGITS // step) in lines[::step].translate(_DIGITS_TO_ZERO) for step in (10, 1)
    )


def check_sizes(record: msgspec.Struct, names: Iterable[str]) -> None:
    for name in names:
        value = getattr(record, name)
        text, numbers = value, [value]
        if isinstance(value, tuple | dict):
            text = msgspec.json.encode(value).decode()
            numbers = [*(value.values() if isinstance(value, dict) else value)]
        if isinstance(text, str) and len(text) > MAX_FIELD:
            raise LongField(name)
        if any(isinstance(number, int) and abs(number) >= 10**MAX_DIGITS for number in numbers):
            raise ValueError(f"`{name}` has a number of over {MAX_DIGITS} digits")


def _check_times(events: list[Event]) -> None:
    times = [event.time for event in events]
    if "\n".join([*times, ""]).encode().translate(_DIGITS_TO_ZERO) != _TIME_SHAPE * len(times):
        for event in events:  # another tool has rewritten them
            if not _TIME_WITH_OFFSET.fullmatch(event.time):
                raise ValueError("its time is not RFC 3339, with an offset or Z")
            event.time = format_time(instant_ns(event.time))
        return
    one_second = min(times)[:19] == max(times)[:19]
    for second in {time[:19] for time in (times[:1] if one_second else times)}:
        parse_second(second)
