"""`trace`: one line for each event, as text, JSON or CSV."""

import textwrap
from functools import lru_cache

from cmtrace.batch import Batch, View
from cmtrace.encoding import csv_lines, event_lines
from cmtrace.events import FIELDS, Event, Lost
from cmtrace.output import Output
from cmtrace.text import endpoint, plural, printable
from cmtrace.views import words
from cmtrace.views.times import Times, local_date, today

WIDTH = 120
_ARROWS = {"client": "->", "server": "<-"}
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


@lru_cache(maxsize=4096)
def _who(host: str | None, pid: int | None, comm: str | None, kind: str) -> str:
    where = "" if host is None else f"{printable(host):12} "
    return f"{where}{pid or '-':<7} {printable(comm or '-'):10} {kind:7}"


class TextStream(View):
    def __init__(
        self, output: Output, times: Times, phases: bool = False, hosts: bool = False
    ) -> None:
        self._output, self._times, self._phases, self._hosts = output, times, phases, hosts
        self._date = today()
        who = _who("HOST" if hosts else None, None, "COMM", "EVENT").replace("-  ", "PID", 1)
        heading = f"{'TIME':{times.width}}  {who} {'LOCAL':21}    {'REMOTE':21} RESULT"
        self._indent = " " * heading.index("EVENT")
        output.print(output.paint(heading, "bold"))

    def add(self, batch: Batch) -> None:
        lines: list[str] = []
        for event in batch.events:
            if self._times.style == "clock" and (date := local_date(event.time)) != self._date:
                self._date = date
                lines.append(self._output.paint(f"--- {date}", "dim"))
            host = (event.host or "-") if self._hosts else None
            who = _who(host, event.pid, event.comm, event.event)
            lines.append(f"{self._times.text(event.time)}  {who} {self._what(event)}")
            if event.detail or event.proto == "rdma" or self._phases:
                lines += self._notes(event)
        if lines:
            self._output.print("\n".join(lines))

    def _what(self, event: Event) -> str:
        if type(event) is Lost:
            remedy = "" if event.detail else ": raise --buffer-size, or filter more"
            return self._output.paint(f"{plural(event.count, 'event')} lost{remedy}", "red")
        local, remote = endpoint(event.laddr, event.lport), endpoint(event.raddr, event.rport)
        arrow = "  " if remote == "-" else _ARROWS.get(event.role or "", "--")
        ends, result = printable(f"{local:21} {arrow} {remote:21}"), printable(words.result(event))
        if event.cause or not event.ok:
            result = self._output.paint(result, "yellow" if event.ok else "red")
        return f"{ends} {result}"

    def _notes(self, event: Event) -> list[str]:
        notes = [event.detail, words.phases(event) if self._phases else None]
        if event.event in ("message", "call") or event.private_data:
            notes.append(words.rdma_facts(event))
        return [
            self._indent + line
            for note in filter(None, notes)
            for line in textwrap.wrap(printable(note), WIDTH - len(self._indent))
        ]
