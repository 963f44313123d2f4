"""`summary`: counts and sums by fields. The totals are exact however many rows there are."""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from cmtrace.events import Close, Event, Lost, Stall
from cmtrace.model.batch import Batch
from cmtrace.model.text import amount, duration
from cmtrace.views.tables import Key, Layout, Row, cell, draw, key_getter, named

DEFAULT_BY = ("comm", "event", "port", "ok", "cause")


def _sorted_by(column: int, lines: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Unknown values go last."""
    known = sorted((line for line in lines if line[column] is not None), key=itemgetter(column))
    return known + [line for line in lines if line[column] is None]


def _cells(rows: list[Row], field: str) -> list[str]:
    texts = {value: cell({field: value}, field) for value in {row[field] for row in rows}}
    return [cell(row, field) if "other" in row else texts[row[field]] for row in rows]


def _total(field: str, value: int) -> str:
    if field.endswith("_ns"):
        return duration(value) if value else "0"
    return amount(value) if "bytes" in field else f"{value:,}"


class Summary:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._key, self._key_and_count = key_getter(layout.by), key_getter((*layout.by, "count"))
        self.counts: Counter[Key] = Counter()
        self._sums: dict[str, Counter[Key]] = {field: Counter() for field in layout.sums}

    def add(self, batch: Batch) -> None:
        events = batch.events
        if "event" not in self._layout.by:  # a loss would pass for a row of unknown values
            events = [event for event in events if type(event) is not Lost]
        for (*values, count), times in Counter(map(self._key_and_count, events)).items():
            key = tuple(values)
            has_room = key in self.counts or len(self.counts) < self._layout.max_rows
            self.counts[key if has_room else None] += count * times
        for event in batch.other:
            self.counts[None] += event.count
        if self._sums:
            self._add_up(events)

    def rows(self) -> list[Row]:
        by, sort, limit = self._layout.by, self._layout.sort, self._layout.limit
        totals = {"count": self.counts} | self._sums
        lines = [(*key, *[each[key] for each in totals.values()]) for key in self.counts if key]
        # One pass for each column, the least weighty first, is far quicker than comparing rows.
        for column in reversed(range(len(by))):
            lines = _sorted_by(column, lines)
        lines.sort(key=itemgetter(len(by)), reverse=True)
        columns = self.columns()
        if sort in by:
            lines = _sorted_by(by.index(sort), lines)
        elif sort in self._sums:
            lines.sort(key=itemgetter(columns.index(sort)), reverse=True)
        rows = [dict(zip(columns, line, strict=True)) for line in lines[:limit]]
        rest = {
            name: each.total() - sum(row[name] for row in rows) for name, each in totals.items()
        }
        if rest["count"]:
            rows.append(named(by, None) | rest)
        return rows

    def columns(self) -> Sequence[str]:
        return (*self._layout.by, "count", *self._sums)

    def text(self, rows: list[Row]) -> str:
        columns = [_cells(rows, field) for field in self._layout.by]
        columns += [[_total(name, row[name]) for row in rows] for name in ("count", *self._sums)]
        cells = list(zip(*columns, strict=True))
        return draw(self.columns(), cells, 1 + len(self._sums), self._layout.room())

    def _add_up(self, events: list[Event]) -> None:
        keys = [key if key in self.counts else None for key in map(self._key, events)]
        mixed = self._layout.has_closes and "event" not in self._layout.by
        for field, sums in self._sums.items():
            repeats = Stall if mixed and field in Close.__struct_fields__ else None
            for key, event in zip(keys, events, strict=True):
                if (value := getattr(event, field, None)) and type(event) is not repeats:
                    sums[key] += value * event.count
