"""The terminal that `top` draws on: single keys, and tables cut to fit."""

import os
import sys
import termios
import tty
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.live import Live
from rich.segment import Segment, Segments
from rich.style import Style

KEYBOARD = 0
_WIDEST_CELL = 48


class Section(NamedTuple):
    headings: Sequence[str]
    #: The first rows: there is no need for more than the screen has lines.
    rows: Sequence[Sequence[str]]
    #: The columns that are set to the right.
    numbers: range
    #: How many rows there are in all.
    length: int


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


def _table(section: Section, count: int) -> list[str]:
    rows = [[heading.upper() for heading in section.headings], *section.rows[:count]]
    widths = [min(max(map(cell_len, column)), _WIDEST_CELL) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            text.rjust(width) if index in section.numbers else set_cell_size(text, width)
            for index, (text, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]


def _terminal_size() -> tuple[int, int]:
    """From the terminal itself: COLUMNS and LINES in the environment would outlive a resize."""
    with suppress(OSError):
        if all(size := os.get_terminal_size()):
            return size.columns, size.lines
    return 80, 24


class Screen:
    def __init__(self) -> None:
        self._console = Console(file=sys.stdout, highlight=False)
        self._size = _terminal_size()
        self._modes = termios.tcgetattr(KEYBOARD)
        tty.setcbreak(KEYBOARD)
        self._live = Live(console=self._console, screen=True, auto_refresh=False)
        self._live.start()

    def keys(self) -> str:
        with suppress(OSError):
            if typed := os.read(KEYBOARD, 64):
                return "" if typed.startswith(b"\x1b") else typed.decode(errors="ignore").lower()
        return "q"  # the terminal has gone

    def resized(self) -> bool:
        return self._size != _terminal_size()

    def height(self) -> int:
        return _terminal_size()[1]

    def draw(self, title: Sequence[str], sections: Sequence[Section], keys: str) -> None:
        self._size = self._console.size = _terminal_size()
        lines = [(text, "") for text in title]
        room = self._size[1] - len(title) - 1
        shares = share_lines([len(section.rows) for section in sections], room)
        for index, (section, count) in enumerate(zip(sections, shares, strict=True)):
            if count:
                heading, *rows = _table(section, count)
                if hidden := section.length - count:
                    heading += f"  ({hidden:,} more)"
                lines += [("", "")] * bool(index) + [(heading, "reverse")]
                lines += [(row, "") for row in rows]
        lines += [("", "")] * (self._size[1] - len(lines) - 1) + [(keys, "dim")]
        # Live crops them to the screen. rich's Text would too, at several times the cost.
        segments = [Segment(text, Style.parse(style)) for text, style in lines]
        self._live.update(Segments(segments, new_lines=True), refresh=True)

    def close(self) -> None:
        with suppress(OSError, termios.error):
            self._live.stop()
            termios.tcsetattr(KEYBOARD, termios.TCSAFLUSH, self._modes)
