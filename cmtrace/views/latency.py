"""`latency`: percentiles and a histogram of each phase of set-up."""

from collections import defaultdict
from collections.abc import Sequence

from cmtrace.model.batch import Batch
from cmtrace.model.text import duration
from cmtrace.views.histogram import Histogram, bars
from cmtrace.views.tables import Key, Layout, Row, cell, draw, in_order, key_getter, named
from cmtrace.views.words import phase_rank

SORTS = ("count", "p50", "p90", "p99", "max")
_FIGURES = ("p50_ns", "p90_ns", "p99_ns", "max_ns")
#: A group has a histogram for each phase, and so takes the room of many rows.
_ROWS_IN_GROUP = 20
#: One group's histograms, by protocol and phase.
Phases = defaultdict[tuple[str | None, str], Histogram]


def _figures(histogram: Histogram) -> Row:
    return {
        "count": histogram.samples.total(),
        **{f"p{percent}_ns": histogram.percentile(percent) for percent in (50, 90, 99)},
        "max_ns": histogram.max_ns,
        "buckets": histogram.buckets(),
    }


class Latency:
    def __init__(self, layout: Layout, failures: bool = False) -> None:
        """Without `failures`, only successes count: a time-out is not a handshake's time."""
        self._layout, self._failures = layout, failures
        self._key = key_getter(layout.by)
        self.groups: defaultdict[Key, Phases] = defaultdict(lambda: defaultdict(Histogram))

    def add(self, batch: Batch) -> None:
        room = max(self._layout.max_rows // _ROWS_IN_GROUP, 1)
        for timing in batch.timings():
            if timing.event.ok or self._failures:
                key = self._key(timing.event)
                fits = not timing.other and (key in self.groups or len(self.groups) < room)
                group = self.groups[key if fits or not key else None]
                group[timing.event.proto, timing.phase].add(timing)

    def rows(self) -> list[Row]:
        keys = sorted((key for key in self.groups if key is not None), key=in_order)
        keys.sort(key=self._rank)
        shown: dict[Key, Phases] = {key: self.groups[key] for key in keys[: self._layout.limit]}
        rest: Phases = defaultdict(Histogram)
        for key in self.groups.keys() - shown.keys():
            for name, histogram in self.groups[key].items():
                rest[name].merge(histogram)
        return [
            named(self._layout.by, key)
            | {"proto": proto, "phase": phase, **_figures(phases[proto, phase])}
            for key, phases in (shown | {None: rest}).items()
            for proto, phase in sorted(phases, key=lambda n: (n[0] != "tcp", phase_rank(n[1])))
        ]

    def columns(self) -> Sequence[str]:
        return (*self._labels(), "count", *_FIGURES, "buckets")

    def text(self, rows: list[Row]) -> str:
        labels = self._labels()
        cells = [
            [cell(row, field) for field in labels]
            + [f"{row['count']:,}", *(duration(row[name]) for name in _FIGURES)]
            for row in rows
        ]
        lines = [draw((*labels, *SORTS), cells, len(SORTS), self._layout.room())]
        for row, texts in zip(rows, cells, strict=True):
            lines += ["", " ".join(texts[: len(labels)]), *bars(row["buckets"])]
        return "\n".join(lines)

    def _labels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self._layout.by, "proto", "phase")))

    def _rank(self, key: tuple[object, ...]) -> list[tuple[bool, object]]:
        """A group is ranked by its worst phase."""
        by, sort = self._layout.by, self._layout.sort or "count"
        if sort in by:
            return in_order([key[by.index(sort)]])
        column = sort if sort == "count" else f"{sort}_ns"
        return in_order([-max(_figures(each)[column] for each in self.groups[key].values())])
