"""Shares one screen among the tables of `top`."""

from collections.abc import Sequence
from typing import NamedTuple

from cmtrace.host.widths import padded, width_of
from cmtrace.views.columns import Column, Line, grid_for


class Section(NamedTuple):
    columns: Sequence[Column]
    #: The first rows: there is no need for more than can come on the screen.
    rows: Sequence[Sequence[str]]
    #: How many rows there are in all.
    length: int
    #: The row that is highlighted, and that is kept on the screen.
    selected: int | None = None


def share_lines(wanted: Sequence[int], lines: int) -> list[int]:
    """Deals rows out in turn, two at a time to the first section. A heading takes a line too."""
    given = [0] * len(wanted)
    for _ in range(max(wanted, default=0)):
        for index in (0, *range(len(wanted))):
            cost = 1 if given[index] else 2 + bool(index)
            if given[index] < wanted[index] and cost <= lines:
                given[index] += 1
                lines -= cost
    return given


class _Table:
    def __init__(self, section: Section, width: int, height: int) -> None:
        self._length, self._width = section.length, width
        first = max((section.selected or 0) - height, 0)
        rows = section.rows[first:]
        self._selected = None if section.selected is None else section.selected - first
        grid = grid_for(section.columns, rows, width)
        self._heading = grid.heading()
        self._rows = [[line.text for line in grid.row(row)] for row in rows]
        #: Its lines, without the heading's first.
        self.wanted = sum(map(len, self._rows)) + len(self._heading) - 1 if rows else 0

    def lines(self, allowed: int) -> list[Line]:
        """A row is shown whole or not at all."""
        shown = self._window(allowed - len(self._heading) + 1)
        if not shown:
            return []
        *heading, last = self._heading
        if hidden := self._length - len(shown):
            more = (f"{last}  ({hidden:,} more)", f"{last} +{hidden}", last)
            last = next((text for text in more if width_of(text) <= self._width), last)
        lines = [Line("", text, "bold") for text in (*heading, last)]
        for index in shown:
            if index == self._selected:
                lines += [Line("", padded(t, self._width), "reverse") for t in self._rows[index]]
            else:
                lines += map(Line, self._rows[index])
        return lines

    def _window(self, allowed: int) -> range:
        first = end = 0
        heights = [*map(len, self._rows)]
        while first < (self._selected or 0) and (
            sum(heights[first : (self._selected or 0) + 1]) > allowed
        ):
            first = end = first + 1
        while end < len(heights) and sum(heights[first : end + 1]) <= allowed:
            end += 1
        return range(first, end)


def set_sections(sections: Sequence[Section], width: int, height: int) -> list[Line]:
    tables = [_Table(section, width, height) for section in sections]
    lines: list[Line] = []
    for table, share in zip(tables, share_lines([t.wanted for t in tables], height), strict=True):
        if share and (shown := table.lines(share)):
            lines += [Line("")] * bool(lines) + shown
    return lines
