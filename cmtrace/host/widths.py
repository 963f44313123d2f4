"""Text measured in a terminal's cells, of which a Chinese character takes two."""

import re

lazy from rich.cells import cell_len  # most runs never need it

#: Stands for the middle of a shortened name. An ellipsis would take two cells on some terminals.
CUT_MARK = "~"
#: The spaces between words, except that between a number and its unit.
_BREAKS = re.compile(r"(?<=\S)(?!(?<=\d) (?:us|ms|s|min|h)\b) +")


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    return cell_len(text)


def padded(text: str, width: int, right: bool = False) -> str:
    spaces = " " * (width - width_of(text))
    return spaces + text if right else text + spaces


def _start_of(text: str, width: int) -> str:
    start = text[: max(width, 0)]
    while start and width_of(start) > width:
        start = start[:-1]
    return start


def cut(name: str, width: int) -> str:
    """Keeps both ends, as the pods of one deployment differ only in their last letters."""
    if width_of(name) <= width:
        return name
    end = _start_of(name[::-1], (width - 1) // 2)[::-1]
    return _start_of(name, max(width - 1 - width_of(end), 0)) + CUT_MARK + end


def wrap(text: str, width: int, indent: str = "", split_words: bool = True) -> list[str]:
    """Breaks at spaces, so an address stays whole. `indent` starts each line but the first.

    textwrap would do, but it counts characters and not cells.
    """
    if width_of(text) <= width:
        return [text]
    width = max(width, len(indent) + 2)
    lines: list[str] = []
    line = ""
    for word in _BREAKS.split(text.rstrip()):
        if line and width_of(line) + 1 + width_of(word) <= width:
            line = f"{line} {word}"
            continue
        if line:
            lines.append(line)
        line = indent + word if lines else word
        while split_words and width_of(line) > width:
            lines.append(_start_of(line, width))
            line = indent + line[len(lines[-1]) :]
    return [*lines, line]
