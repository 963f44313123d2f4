"""`trace --fields`: only the chosen columns of each event, as text, JSON or CSV."""

from collections.abc import Sequence

from cmtrace.events import Event, Lost
from cmtrace.host.output import Output, say
from cmtrace.host.widths import padded, width_of
from cmtrace.model.batch import Batch, View
from cmtrace.model.encoding import csv_lines, json_lines
from cmtrace.model.text import plural
from cmtrace.views import words
from cmtrace.views.columns import Column, plan
from cmtrace.views.tables import cell
from cmtrace.views.times import Times

#: Room for the usual values, in a pipe, where the heading comes before any of them.
_WIDTHS = {"pid": 7, "event": 7, "netns": 10, "errno": 13, "cause": 19, "container": 12}
_WIDTHS |= dict.fromkeys(("comm", "peer_comm", "laddr", "raddr", "nat_addr", "snat_addr"), 15)
_WIDTHS |= dict.fromkeys(("container_name", "pod", "unit", "netns_name"), 20)
_WIDTHS |= {"host": 12, "port": 5, "role": 6, "ok": 3, "uid": 5, "flow": 16, "harmless": 16}


class FieldStream(View):
    def __init__(self, output: Output, fields: Sequence[str], format: str, times: Times) -> None:
        self._output, self._fields, self._format, self._times = output, fields, format, times
        #: The events that rows stood for beyond their first, where no `count` shows it.
        self._uncounted = 0
        self._widest = [0] * len(fields)
        self._heading: list[str] = []
        usual = _WIDTHS | {"time": times.width}
        self._fixed = [max(usual.get(field, 0), len(field)) for field in fields]
        if format == "csv":
            output.write(csv_lines([fields]))
        elif format == "text" and not output.width():
            output.print(self._in_fixed_columns([field.upper() for field in fields]))

    def add(self, batch: Batch) -> None:
        events, fields = batch.events, self._fields
        if "event" not in fields:  # a loss would pass for an event of unknown values
            events = [event for event in events if type(event) is not Lost]
        if not events:
            return
        if "count" not in fields:
            self._uncounted += sum(e.count - 1 for e in events if type(e) is not Lost)
        rows = [{field: getattr(event, field, None) for field in fields} for event in events]
        if self._format == "json":
            self._output.write(json_lines(rows))
        elif self._format == "csv":
            self._output.write(csv_lines(row.values() for row in rows))
        else:
            texts = [
                [self._times.text(event.time) if f == "time" else cell(row, f) for f in fields]
                for event, row in zip(events, rows, strict=True)
            ]
            room = self._output.width()
            lines = (
                self._fitted(events, texts, room) if room else map(self._in_fixed_columns, texts)
            )
            self._output.print("\n".join(lines))

    def finish(self) -> None:
        if self._uncounted:
            say(
                f"some rows stand for several events, {plural(self._uncounted, 'event')} more in "
                "all: add count to --fields"
            )

    def _in_fixed_columns(self, cells: Sequence[str]) -> str:
        return "  ".join(map(padded, cells, self._fixed, strict=False)).rstrip()

    def _fitted(self, events: list[Event], rows: list[list[str]], room: int) -> list[str]:
        widths = (max(map(width_of, column)) for column in zip(*rows, strict=True))
        self._widest = [*map(max, self._widest, widths, strict=False)]
        grid = plan([Column(field, loose=True) for field in self._fields], self._widest, room)
        paint, lines = self._output.paint, []
        if grid.heading() != self._heading:
            self._heading = grid.heading()
            lines += [paint(line, "bold") for line in self._heading]
        for event, cells in zip(events, rows, strict=True):
            lines += [paint(line.text, words.colour(event)) for line in grid.row(cells)]
        return lines
