"""Sets a table's rows within a terminal's width.

Where room is short, names are shortened, and then the columns that can be spared are left out.
Nothing else is ever cut: what still does not fit goes on to another line.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cmtrace.host.widths import cut, padded, width_of, wrap

IPV4_ENDPOINT = len("255.255.255.255:65535")
#: The room that a row's last cell asks for. It holds "ECONNREFUSED no_listener".
RESULT_WIDTH = 24
#: A column of addresses is set for this share of its rows. The others push their neighbours on.
_MOST_ROWS = 0.8
_NARROWEST_ADDRESSES = IPV4_ENDPOINT
#: How far a wide cell may push the next out of its column.
_FURTHEST_PUSH = 2
_SHORTEST_NAME = 9
_CLAUSE_ENDS = re.compile(r"(?<=,) | (?=\()")


class Column(NamedTuple):
    heading: str
    #: A name is shortened to this width before any column is left out. With 0, it stays whole.
    cut_to: int = 0
    #: The columns with the highest number are left out first. With 0, it never is.
    spare: int = 0
    right: bool = False
    #: Whether a cell may be wider than the column, as an IPv6 address among IPv4 ones is.
    loose: bool = False

    def set(self, text: str, width: int) -> str:
        if self.right:
            return padded(text, width, right=True)
        return cut(text, width) if self.cut_to else text


class Line(NamedTuple):
    start: str
    #: The part that `style` is for: in a row, its last cell.
    end: str = ""
    style: str = ""

    @property
    def text(self) -> str:
        return (self.start + self.end).rstrip()


class Grid(NamedTuple):
    columns: Sequence[Column]
    #: 0 for a column that is left out.
    widths: Sequence[int]
    gap: int
    room: int
    #: Where a row's later lines start.
    indent: int
    #: Whether there was room for every column, with its names shortened at most.
    fits: bool

    def heading(self) -> list[str]:
        return [line.text for line in self.row([each.heading.upper() for each in self.columns])]

    def row(self, cells: Sequence[str], style: str = "") -> list[Line]:
        if usual := self._usual_row(cells, style):
            return [usual]
        *first, (_, _, last) = (
            (column, width, column.set(text, width))
            for column, width, text in zip(self.columns, self.widths, cells, strict=True)
            if width
        )
        lines, position = [""], 0
        for column, width, text in first:
            pushed = width_of(lines[-1]) - position > _FURTHEST_PUSH
            if pushed and text.strip() and not column.loose and position + width <= self.room:
                lines.append("")  # as in `df`, so that the figures stay under their headings
            if (joined := self._joined(lines[-1], position, text)) is not None:
                lines[-1] = joined + text
            else:
                lines = [*filter(None, lines), *self.below(text.strip())]
                position = position if column.loose else width_of(lines[-1]) - width
            position += width + self.gap
        *above, line = lines
        return [*map(Line, above), *self._ending(line, position, last, style)]

    def below(self, text: str) -> list[str]:
        """Lines of their own, for what belongs to the row above."""
        # An address is not broken for the sake of the indent.
        longest = max(map(width_of, text.split()), default=0)
        indent = self.indent if longest > self.room else min(self.indent, self.room - longest)
        return [" " * indent + line for line in wrap(text, self.room - indent)]

    def _usual_row(self, cells: Sequence[str], style: str) -> Line | None:
        """A quick way for ASCII cells that all fit their columns."""
        parts = []
        for column, width, text in zip(self.columns[:-1], self.widths, cells, strict=False):
            if width:
                if len(text) > width:
                    return None
                parts.append(text.rjust(width) if column.right else text.ljust(width))
        start, width = (" " * self.gap).join([*parts, ""]), self.widths[-1]
        end = cells[-1].rjust(width) if self.columns[-1].right else cells[-1]
        fits = width and (start + end).isascii() and len(start) + len(end) <= self.room
        return Line(start, end, style) if fits else None

    def _joined(self, line: str, position: int, text: str) -> str | None:
        """The line, filled up to where the text starts. None if the text has no room on it."""
        earliest, latest = width_of(line) + bool(line), self.room - width_of(text)
        if not text or earliest > latest:
            return None if text else line
        return padded(line, max(earliest, min(position, latest)))

    def _ending(self, line: str, position: int, text: str, style: str) -> list[Line]:
        """The line gets as many of the text's clauses as fit, and the rest goes under them."""
        clauses = _CLAUSE_ENDS.split(text)
        for count in range(len(clauses), 0, -1):
            said = " ".join(clauses[:count])
            start = self._joined(line, position, said)
            # It leaves its column only to save a line, or to keep its first clause on this one.
            if start is not None and (count in (1, len(clauses)) or width_of(start) >= position):
                lines, rest = [Line(start, said, style)], " ".join(clauses[count:])
                break
        else:
            lines, rest = [Line(line)] * bool(line), text.strip()
        if rest and width_of(rest) <= self.room - self.indent:
            start = " " * max(min(position, self.room - width_of(rest)), self.indent)
            return [*lines, Line(start, rest, style)]
        return lines + [Line("", each, style) for each in (self.below(rest) if rest else ())]


def plan(
    columns: Sequence[Column],
    widest: Sequence[int],
    room: int,
    usual: Sequence[int] | None = None,
    indent: int = 4,
) -> Grid:
    """`widest` has the width of each column's widest cell, and `usual` what a loose one needs."""
    widest = [max(width, width_of(c.heading)) for c, width in zip(columns, widest, strict=True)]
    widths = [
        max(min(most, column.cut_to or (some if column.loose else most)), width_of(column.heading))
        for column, most, some in zip(columns, widest, usual or widest, strict=True)
    ]

    def free(gap: int = 1) -> int:
        return room + gap - sum(width + gap for width in widths if width)

    fits = free() >= 0
    for spare in sorted({column.spare for column in columns} - {0}, reverse=True):
        if free() < 0:
            widths = [w * (c.spare != spare) for c, w in zip(columns, widths, strict=True)]
    loose = [index for index, column in enumerate(columns[:-1]) if column.loose]
    while free() < 0 and any(widths[index] > _NARROWEST_ADDRESSES for index in loose):
        widths[max(loose, key=widths.__getitem__)] -= 1
    names = [index for index, column in enumerate(columns) if column.cut_to]
    while free() < 0 and any(widths[index] > _SHORTEST_NAME for index in names):
        widths[max(names, key=widths.__getitem__)] -= 1

    # What is left goes to the names, then to wider gaps, and then to the loose columns.
    def widen(indexes: Sequence[int], gap: int) -> None:
        while free(gap) > 0 and (short := [i for i in indexes if 0 < widths[i] < widest[i]]):
            widths[min(short, key=widths.__getitem__)] += 1

    widen(names, 1)
    gap = 2 if free(2) >= 0 else 1
    widen(loose, gap)
    return Grid(columns, widths, gap, room, min(indent, room // 4), fits)


def grid_for(columns: Sequence[Column], rows: Sequence[Sequence[str]], room: int) -> Grid:
    """For a table whose rows are all known."""
    widest, usual = [0] * len(columns), [0] * len(columns)
    for index, cells in enumerate(zip(*rows, strict=True)):
        widths = sorted(map(width_of, cells))
        widest[index] = widths[-1]
        short = max((width for width in widths if width <= IPV4_ENDPOINT), default=0)
        usual[index] = max(widths[int(len(widths) * _MOST_ROWS)], short)
    usual[-1] = min(widest[-1], RESULT_WIDTH)
    return plan(columns, widest, room, usual)
