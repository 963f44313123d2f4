"""`trace`: one line for each event, as text, JSON or CSV."""

import textwrap
from operator import attrgetter
from typing import Any

from cmtrace.batch import Batch, View
from cmtrace.encoding import csv_lines, event_lines
from cmtrace.events import FIELDS, Event, Lost
from cmtrace.memo import Memo
from cmtrace.output import Output
from cmtrace.text import endpoint, plural, printable
from cmtrace.views import words
from cmtrace.views.times import Times, local_date, today

WIDTH = 120
_ARROWS = {"client": "->", "server": "<-"}
_SUBJECT = attrgetter("host", "pid", "comm", "event", "role", "laddr", "lport", "raddr", "rport")
_CSV_FIELDS = tuple(field for field in FIELDS if field != "ancestors")


class JsonStream(View):
    def __init__(self, output: Output, phases: bool) -> None:
        self._output, self._phases = output, phases

    def add(self, batch: Batch) -> None:
        self._output.write(event_lines(batch.events, self._phases))


class CsvStream(View):
    def __init__(self, output: Output) -> None:
        self._output = output
        output.write(csv_lines([_CSV_FIELDS]))

    def add(self, batch: Batch) -> None:
        rows = ([getattr(event, field, None) for field in _CSV_FIELDS] for event in batch.events)
        self._output.write(csv_lines(rows))


class TextStream(View):
    """The hot path: neighbouring events often share their millisecond and their connection."""

    def __init__(
        self, output: Output, times: Times, phases: bool = False, hosts: bool = False
    ) -> None:
        self._output, self._times, self._phases, self._hosts = output, times, phases, hosts
        self._date = today()
        self._subjects = Memo(self._subject, limit=1024)
        self._owners = Memo(self._owner)
        owner = self._owner(("HOST", "PID", "COMM", "EVENT"))
        heading = f"{'TIME':{times.width}}  {owner} {'LOCAL':21}    {'REMOTE':21} RESULT"
        self._indent = " " * heading.index("EVENT")
        output.print(output.paint(heading, "bold"))

    def add(self, batch: Batch) -> None:
        lines: list[str] = []
        subjects, successes, phases = self._subjects, words.SUCCESSES, self._phases
        same_stamp_from = same_stamp_until = ""
        for event, subject in zip(batch.events, map(_SUBJECT, batch.events), strict=True):
            if not same_stamp_from <= event.time < same_stamp_until:
                stamp = self._stamp(event.time, lines)
                if self._times.style == "clock":
                    same_stamp_from, same_stamp_until = event.time[:23], f"{event.time[:23]}~"
            plain = event.ok and event.count == 1 and not event.cause
            result = successes[type(event)](event) if plain else ""
            if not (result and result.isprintable()):
                result = self._marked_result(event)
            lines.append(f"{stamp}  {subjects[subject]} {result}")
            if event.detail or event.proto != "tcp" or phases:
                lines += self._notes(event)
        if lines:
            self._output.print("\n".join(lines))

    def _stamp(self, time: str, lines: list[str]) -> str:
        if self._times.style == "clock" and (date := local_date(time)) != self._date:
            self._date = date
            lines.append(self._output.paint(f"--- {date}", "dim"))
        return self._times.text(time)

    def _owner(self, fields: tuple[Any, ...]) -> str:
        host, pid, comm, kind = fields
        where = f"{printable(host or '-'):12} " if self._hosts else ""
        return f"{where}{pid or '-':<7} {printable(comm or '-'):10} {kind:7}"

    def _subject(self, fields: tuple[Any, ...]) -> str:
        owner = self._owners[fields[:4]]
        kind, role, laddr, lport, raddr, rport = fields[3:]
        if kind == "lost":
            return owner
        local, remote = endpoint(laddr, lport), endpoint(raddr, rport)
        arrow = "  " if remote == "-" else _ARROWS.get(role, "--")
        return printable(f"{owner} {local.ljust(21)} {arrow} {remote.ljust(21)}")

    def _marked_result(self, event: Event) -> str:
        result = printable(words.result(event))
        if type(event) is Lost:
            remedy = "" if event.detail else ": raise --buffer-size, or filter more"
            result = f"{plural(event.count, 'event')} lost{remedy}"
        if event.cause or not event.ok:
            return self._output.paint(result, "yellow" if event.ok else "red")
        return result

    def _notes(self, event: Event) -> list[str]:
        notes = [event.detail, words.phases(event) if self._phases else None]
        if event.event in ("message", "call") or event.private_data:
            notes.append(words.rdma_facts(event))
        return [
            self._indent + line
            for note in filter(None, notes)
            for line in textwrap.wrap(printable(note), WIDTH - len(self._indent))
        ]
