"""What `summary` and `latency` share: grouping by fields, intervals, and rows in each format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

lazy from tabulate import tabulate  # importing it takes longer than loading the probes

from cmtrace.events import FIELDS, FILTERS_FIELDS, Event, Reject
from cmtrace.host.output import Output
from cmtrace.model.batch import Batch, View
from cmtrace.model.encoding import csv_lines, json_lines
from cmtrace.model.text import printable, shortened
from cmtrace.views import words
from cmtrace.views.columns import Column, grid_for
from cmtrace.views.times import local_clock, local_date

#: The values of the --by fields. None stands for the "other" row.
Key = tuple[Any, ...] | None
Row = dict[str, Any]
MAX_ROWS = 100_000
OTHER = "(other)"
#: Not a field of events, but it groups like one: the name that words.place() gives.
WHERE = "where"
#: tabulate takes about a second for 40,000 rows.
_MANY_ROWS = 2000


def groupable(fields: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in fields if name not in ("count", "phases_ns", *FILTERS_FIELDS))


GROUPABLE = groupable(FIELDS)
#: The amounts, times and counts.
SUMMABLE = tuple(name for name in FIELDS if "bytes" in name or name.startswith("retr"))
SUMMABLE += tuple(name for name in GROUPABLE if name.endswith("_ns"))


class Layout(NamedTuple):
    by: tuple[str, ...]
    format: str = "text"
    sort: str | None = None
    limit: int | None = None
    max_rows: int = MAX_ROWS
    #: The fields that are added up, each in a column after `count`.
    sums: tuple[str, ...] = ()
    #: Whether closes are among the events. They have the totals of their stalls again.
    has_closes: bool = False
    #: Gives the width of the terminal, if the table goes to one.
    room: Callable[[], int | None] = lambda: None


def key_getter(fields: Sequence[str]) -> Callable[[Event], tuple[Any, ...]]:
    if len(fields) > 1 and all(hasattr(Reject, field) for field in fields):
        return attrgetter(*fields)
    if WHERE in fields:
        return lambda event: tuple(
            [words.place(event) if f == WHERE else getattr(event, f, None) for f in fields]
        )
    return lambda event: tuple([getattr(event, field, None) for field in fields])


def in_order(values: Iterable[object]) -> list[tuple[bool, Any]]:
    """A sort key that puts unknown values last."""
    return [(value is None, 0 if value is None else value) for value in values]


def named(by: Sequence[str], key: Key) -> Row:
    return dict.fromkeys(by) | {"other": True} if key is None else dict(zip(by, key, strict=True))


def cell(row: Mapping[str, Any], field: str) -> str:
    value = row[field]
    if value is None:
        return OTHER if row.get("other") else "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return shortened(printable(str(value)[:12] if field == "container" else str(value)))


def draw(
    headings: Sequence[str], rows: Sequence[Sequence[str]], numbers: int, room: int | None = None
) -> str:
    """The last `numbers` columns are set to the right. `room` is a terminal's width."""
    if room:
        table = draw(headings, rows, numbers)
        # tabulate takes every character for one cell.
        fits = table.isascii() and max(map(len, table.split("\n"))) <= room
        return table if fits else _draw_within(headings, rows, numbers, room)
    if len(rows) > _MANY_ROWS:
        return _draw_many(headings, rows, numbers)
    aligned = ["left"] * (len(headings) - numbers) + ["right"] * numbers
    upper = [heading.upper() for heading in headings]
    return tabulate(rows, upper, disable_numparse=bool(rows), colalign=aligned if rows else None)


def _draw_within(
    headings: Sequence[str], rows: Sequence[Sequence[str]], numbers: int, room: int
) -> str:
    """With shorter headings, and without columns of zeros if need be. No value is cut, as two
    rows might then look the same."""
    keys = len(headings) - numbers
    columns = [Column(heading, loose=True) for heading in headings[:keys]]
    for index, heading in enumerate(headings[keys:], keys):
        short = heading.removeprefix("bytes_").removesuffix("_bytes")
        columns.append(Column(short, right=True, spare=all(row[index] == "0" for row in rows)))
    grid = grid_for(columns, rows, room)
    lines = grid.heading()
    lines.append("-" * max(map(len, lines)))
    return "\n".join([*lines, *(line.text for row in rows for line in grid.row(row))])


def _draw_many(headings: Sequence[str], rows: Sequence[Sequence[str]], numbers: int) -> str:
    """Has tabulate lay out the widest cells, and sets the rows to match."""
    widest = ["x" * max(map(len, column)) for column in zip(*rows, strict=True)]
    top, rule, _ = draw(headings, [widest], numbers).splitlines()
    sides = "<" * (len(headings) - numbers) + ">" * numbers
    columns = zip(sides, rule.split(), strict=True)
    line = "  ".join(f"{{:{side}{len(dashes)}}}" for side, dashes in columns)
    return "\n".join([top, rule, *(line.format(*row).rstrip() for row in rows)])


class Aggregate(Protocol):
    def add(self, batch: Batch) -> None: ...
    def rows(self) -> list[Row]: ...
    def columns(self) -> Sequence[str]: ...
    def text(self, rows: list[Row]) -> str: ...


class Tables(View):
    """Prints an aggregate at the end, or a fresh one for each interval."""

    def __init__(
        self,
        output: Output,
        layout: Layout,
        aggregate: Callable[[Layout], Aggregate],
        intervals: bool = False,
        preface: str = "",
    ) -> None:
        """`preface` goes before a table of text that has no time as its title."""
        layout = layout._replace(room=output.width)
        self._output, self._layout, self._new = output, layout, aggregate
        self._intervals, self._preface = intervals, preface
        self._aggregate = aggregate(layout)
        self._csv_columns = ["time"] * intervals + [*self._aggregate.columns()]
        if layout.format == "csv":
            output.write(csv_lines([self._csv_columns]))

    def add(self, batch: Batch) -> None:
        self._aggregate.add(batch)
        if batch.interval_end:
            self._print(batch.interval_end)
            self._aggregate = self._new(self._layout)

    def dump(self) -> None:
        if not self._intervals:
            self._print(None)

    finish = dump

    def _print(self, when: str | None) -> None:
        rows = self._aggregate.rows()
        if self._layout.format == "text":
            title = f"{local_date(when)} {local_clock(when)}\n" if when else self._preface
            self._output.print(title + self._aggregate.text(rows) + "\n" * self._intervals)
            return
        rows = [{"time": when} | row for row in rows] if when else rows
        if self._layout.format == "json":
            self._output.write(json_lines(rows))
            return
        marked = dict.fromkeys(self._layout.by, OTHER)
        rows = [row | marked if row.get("other") else row for row in rows]
        self._output.write(csv_lines([row[name] for name in self._csv_columns] for row in rows))
