"""`summary`: counts by fields. The total is exact however many rows there are."""

from collections import Counter
from collections.abc import Sequence

from cmtrace.events import Lost
from cmtrace.model.batch import Batch
from cmtrace.views.tables import Key, Layout, Row, cell, draw, in_order, key_getter, named

DEFAULT_BY = ("comm", "event", "port", "ok", "cause")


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
        keys = sorted(filter(None, self.counts), key=lambda k: (-self.counts[k], in_order(k)))
        if sort in by:
            keys.sort(key=lambda key: in_order([key[by.index(sort)]]))
        rows = [named(by, key) | {"count": self.counts[key]} for key in keys[:limit]]
        if rest := self.counts.total() - sum(row["count"] for row in rows):
            rows.append(named(by, None) | {"count": rest})
        return rows

    def columns(self) -> Sequence[str]:
        return (*self._layout.by, "count")

    def text(self, rows: list[Row]) -> str:
        cells = [[*(cell(row, f) for f in self._layout.by), f"{row['count']:,}"] for row in rows]
        return draw(self.columns(), cells, numbers=1)
