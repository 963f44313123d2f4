"""The terminal that `top` draws on, and reads single keys from."""

import os
import sys
import termios
import tty
from collections.abc import Sequence
from contextlib import suppress

from rich.console import Console
from rich.live import Live
from rich.segment import Segment, Segments
from rich.style import Style

from cmtrace.views.columns import Line
from cmtrace.views.keys import parse_keys

KEYBOARD = 0


class Screen:
    def __init__(self) -> None:
        self._console = Console(file=sys.stdout, highlight=False)
        self._drawn_for = self.size()
        self._modes = termios.tcgetattr(KEYBOARD)
        tty.setcbreak(KEYBOARD)
        self._live = Live(console=self._console, screen=True, auto_refresh=False)
        self._live.start()

    def keys(self) -> list[str]:
        with suppress(OSError):
            if typed := os.read(KEYBOARD, 4096):
                return parse_keys(typed)
        return ["hangup"]

    def size(self) -> os.terminal_size:
        """From the terminal itself: COLUMNS and LINES would outlive a resize."""
        with suppress(OSError):
            if all(size := os.get_terminal_size()):
                return size
        return os.terminal_size((80, 24))

    def resized(self) -> bool:
        return self._drawn_for != self.size()

    def draw(self, lines: Sequence[Line]) -> None:
        """The last line goes to the bottom."""
        size = self._drawn_for = self.size()
        self._console.size = size.columns, size.lines
        *above, last = lines
        above = [*above, *[Line("")] * size.lines][: size.lines - 1]
        # Live crops them to the screen. rich's Text would too, at several times the cost.
        segments = [
            segment
            for start, end, style in (*above, last)
            for segment in (Segment(start), Segment(end, Style.parse(style)), Segment.line())
        ]
        self._live.update(Segments(segments), refresh=True)

    def close(self) -> None:
        with suppress(OSError, termios.error):
            self._live.stop()
            termios.tcsetattr(KEYBOARD, termios.TCSAFLUSH, self._modes)
