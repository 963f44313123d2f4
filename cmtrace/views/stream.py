"""`trace`: one line for each event, as text, JSON or CSV."""

import textwrap
from operator import attrgetter
from typing import Any

from cmtrace.events import FIELDS, FILTERS_FIELDS, Event, Lost
from cmtrace.host.output import Output
from cmtrace.model.batch import Batch, View
from cmtrace.model.encoding import csv_lines, event_lines
from cmtrace.model.memo import Memo
from cmtrace.model.text import endpoint, printable, shortened
from cmtrace.views import words
from cmtrace.views.several import Several
from cmtrace.views.terminal import Folding, TerminalStream
from cmtrace.views.times import Times, local_date, today

WIDTH = 120
_TAGGED = attrgetter("proto", *words.PLACE_FIELDS)
_END = len("255.255.255.255:65535")
_CSV_FIELDS = tuple(field for field in FIELDS if field not in FILTERS_FIELDS)


def wrap_note(note: str, indent: str) -> list[str]:
    return textwrap.wrap(printable(note), WIDTH - len(indent), break_on_hyphens=False)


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


class TextStream(Several):
    """Text in the form that suits the output."""

    def __init__(
        self,
        output: Output,
        times: Times,
        phases: bool = False,
        hosts: bool = False,
        folding: Folding = Folding(),  # noqa: B008  # it is immutable
    ) -> None:
        if output.width():
            super().__init__(TerminalStream(output, times, phases, hosts, folding))
        else:
            super().__init__(PipeStream(output, times, phases, hosts))


def _tags(key: tuple[str | None, ...]) -> str:
    """What follows the result, so that no column moves. `key` has `proto` and PLACE_FIELDS."""
    proto, place = key[0], words.place_among(*key[1:])
    tags = [printable(proto)] if proto and proto != "tcp" else []
    tags += [f"in {place}"] if place else []
    return f" [{', '.join(tags)}]" if tags else ""


class PipeStream(View):
    """Every event, in fixed columns, for a file or a pipe.

    It is the hot path: neighbouring events often share their millisecond and their subject.
    """

    def __init__(self, output: Output, times: Times, phases: bool, hosts: bool) -> None:
        self._output, self._times, self._phases, self._hosts = output, times, phases, hosts
        self._date = today()
        self._templates, self._tags = Memo(self._template), Memo(_tags)
        owner = self._owner("HOST", "PID", "COMM", "EVENT")
        heading = f"{'TIME':{times.width}}  {owner} {'LOCAL':{_END}}    {'REMOTE':{_END}} RESULT"
        self._indent = " " * heading.index("EVENT")
        output.print(heading)

    def add(self, batch: Batch) -> None:
        lines: list[str] = []
        templates, successes, phases = self._templates, words.SUCCESSES, self._phases
        same_stamp_from = same_stamp_until = ""
        last_who = last_ports = None
        hosts = self._hosts
        for event in batch.events:
            if not same_stamp_from <= event.time < same_stamp_until:
                stamp = self._stamp(event.time, lines)
                if self._times.style == "clock":
                    same_stamp_from, same_stamp_until = event.time[:23], f"{event.time[:23]}~"
            kind = type(event)
            plain = event.ok and event.count == 1 and not event.cause
            if not (plain and (result := successes[kind](event)).isprintable()):
                result = words.loss(event) if kind is Lost else printable(words.result(event))
            host = event.host if hosts else None
            who = kind, host, event.pid, event.comm, event.role, event.laddr, event.raddr
            lport, rport = ports = event.lport, event.rport
            if ports != last_ports or who != last_who:
                subject = templates[who] % ports if lport and rport else self._subject(event)
                last_who, last_ports = who, ports
            if event.nat_addr or event.snat_addr:
                result = f"{result}, {printable(words.translation(event))}"
            not_tcp = event.proto != "tcp"
            if event.container or event.netns_name or event.pod or event.container_name or not_tcp:
                result += self._tags[_TAGGED(event)]
            lines.append(f"{stamp}  {subject} {result}")
            if event.detail or not_tcp or phases:
                lines += self._notes(event)
        if lines:
            self._output.print("\n".join(lines))

    def _stamp(self, time: str, lines: list[str]) -> str:
        if self._times.style == "clock" and (date := local_date(time)) != self._date:
            self._date = date
            lines.append(f"--- {date}")
        return self._times.text(time)

    def _owner(self, host: str | None, pid: object, comm: str | None, kind: str) -> str:
        where = f"{shortened(printable(host or '-')):12} " if self._hosts else ""
        return f"{where}{pid or '-':<7} {shortened(printable(comm or '-')):10} {kind:7}"

    def _subject(self, event: Event) -> str:
        owner = self._owner(event.host, event.pid, event.comm, event.event)
        if type(event) is Lost:
            return owner
        local, remote = endpoint(event.laddr, event.lport), endpoint(event.raddr, event.rport)
        arrow = "  " if remote == "-" else words.arrow(event.role)
        return printable(f"{owner} {local:{_END}} {arrow} {remote:{_END}}")

    def _template(self, who: tuple[Any, ...]) -> str:
        """A subject with gaps for the two ports."""
        kind, host, pid, comm, role, *addresses = who
        owner = self._owner(host, pid, comm, kind.event).replace("%", "%%")
        local, remote = (
            f"{text.replace('%', '%%')}%-{max(_END - len(text), 1)}d"
            for text in (printable(endpoint(address, 1)[:-1]) for address in addresses)
        )
        return f"{owner} {local} {words.arrow(role)} {remote}"

    def _notes(self, event: Event) -> list[str]:
        notes = words.notes(event, self._phases)
        return [self._indent + line for note in notes for line in wrap_note(note, self._indent)]
