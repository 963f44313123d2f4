"""Events and rows as JSON and CSV. Both stay text in a terminal or a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

import msgspec

from cmtrace.events import PHASE_FIELDS, RDMA_FIELDS, Connect, Event
from cmtrace.model.text import printable

_ENCODER = msgspec.json.Encoder()
_NOT_ASCII = re.compile(r"[^\0-~]+")
_USUAL_NULLS = (
    b',"peer_pid":null,"peer_comm":null,"peer_netns":null,"peer_cause":null'
    b',"drop_reason":null,"drop_netns":null,"drop_hook":null,"drop_device":null,"rule":null',
    b',"nat_addr":null,"nat_port":null,"snat_addr":null,"snat_port":null',
    b',"harmless":null,"container_name":null,"pod":null,"pod_namespace":null',
    b',"unit":null,"netns_name":null',
)


def _escape(match: re.Match[str]) -> str:
    units = match[0].encode("utf-16-be").hex(" ", 2).split()
    return "".join(f"\\u{unit}" for unit in units)


def json_lines(items: Sequence[object]) -> bytes:
    """ASCII only, since JSON lets through control characters that a terminal obeys."""
    data = _ENCODER.encode_lines(items)
    if data.isascii() and b"\x7f" not in data:
        return data
    return _NOT_ASCII.sub(_escape, data.decode()).encode()


def _with_nulls(event: Event, phases: bool) -> object:
    """Fields that apply to this event are present even when their value is unknown."""
    names = RDMA_FIELDS if event.proto == "rdma" else ()
    if phases and type(event) is Connect:
        names += PHASE_FIELDS
    if not names:
        return event
    return msgspec.to_builtins(event) | {name: getattr(event, name) for name in names}


def event_objects(events: Sequence[Event], phases: bool = False) -> list[object]:
    return [e if e.proto == "tcp" and not phases else _with_nulls(e, phases) for e in events]


def event_lines(events: Sequence[Event], phases: bool = False) -> bytes:
    return json_lines(event_objects(events, phases))


def recorded_lines(events: Sequence[Event]) -> bytes:
    """Without the runs of nulls that would make a healthy connection's lines half as long again.
    No string can hold such a run, since its quotes would be escaped."""
    lines = event_lines(events)
    for nulls in _USUAL_NULLS:
        lines = lines.replace(nulls, b"")
    return lines


def _cell(value: object) -> object:
    if isinstance(value, str):
        text = printable(value)
        # A spreadsheet would take these for the start of a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    if isinstance(value, bool | dict | list):
        return json_lines([value]).decode().rstrip()
    return value


def csv_lines(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()
