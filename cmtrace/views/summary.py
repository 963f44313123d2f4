"""`summary`: counts by fields. The total is exact however many rows there are."""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from cmtrace.events import Lost
from cmtrace.model.batch import Batch
from cmtrace.views.tables import Key, Layout, Row, cell, draw, key_getter, named

DEFAULT_BY = ("comm", "event", "port", "ok", "cause")


def _sorted_by(column: int, lines: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Unknown values go last."""
    known = sorted((line for line in lines if line[column] is not None), key=itemgetter(column))
    return known + [line for line in lines if line[column] is None]


def _cells(rows: list[Row], field: str) -> list[str]:
    texts = {value: cell({field: value}, field) for value in {row[field] for row in rows}}
    return [cell(row, field) if "other" in row else texts[row[field]] for row in rows]


class Summary:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._key_and_count = key_getter((*layout.by, "count"))
        self.counts: Counter[Key] = Counter()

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

    def rows(self) -> list[Row]:
        by, sort, limit = self._layout.by, self._layout.sort, self._layout.limit
        lines = [(*key, count) for key, count in self.counts.items() if key]
        # One pass for each column, the least weighty first, is far quicker than comparing rows.
        for column in reversed(range(len(by))):
            lines = _sorted_by(column, lines)
        lines.sort(key=itemgetter(-1), reverse=True)
        if sort in by:
            lines = _sorted_by(by.index(sort), lines)
        columns = self.columns()
        rows = [dict(zip(columns, line, strict=True)) for line in lines[:limit]]
        if rest := self.counts.total() - sum(row["count"] for row in rows):
            rows.append(named(by, None) | {"count": rest})
        return rows

    def columns(self) -> Sequence[str]:
        return (*self._layout.by, "count")

    def text(self, rows: list[Row]) -> str:
        columns = [_cells(rows, field) for field in self._layout.by]
        counts = [f"{row['count']:,}" for row in rows]
        return draw(self.columns(), list(zip(*columns, counts, strict=True)), numbers=1)
