"""Small pieces of text for people."""

import re
import shutil
import textwrap

from cmtrace.model.memo import Memo

MAX_CELL = 400
_NOT_PLAIN_ASCII = re.compile(r"[^ -~]")
_TENTHS_OF_US: Memo[int, str] = Memo(lambda tenths: f"{tenths / 10:.1f} us")
_HUNDREDTHS_OF_MS: Memo[int, str] = Memo(lambda hundredths: f"{hundredths / 100:.2f} ms")


def printable(text: str) -> str:
    """Spells out what a terminal would obey or hide. Names come from any process on the host."""
    if text.isprintable():
        return text
    return _NOT_PLAIN_ASCII.sub(lambda m: m[0] if m[0].isprintable() else ascii(m[0])[1:-1], text)


def shortened(text: str) -> str:
    """For a cell of a table, where one long value would widen every row."""
    if len(text) <= MAX_CELL:
        return text
    return f"{text[: MAX_CELL // 2]}...{text[3 - MAX_CELL // 2 :]}"


def decode_name(raw: bytes) -> str:
    """A C string from the kernel. Bytes that are not UTF-8 become \\xNN."""
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")


def duration(ns: int) -> str:
    if ns < 100_000:
        return _TENTHS_OF_US[(ns + 50) // 100] if ns >= 0 else f"-{duration(-ns)}"
    if ns < 10_000_000:
        return _HUNDREDTHS_OF_MS[(ns + 5_000) // 10_000]
    if ns < 1_000_000_000:
        return f"{ns / 1e6:.1f} ms"
    if ns < 120_000_000_000:
        return f"{ns / 1e9:.2f} s"
    if ns < 7_200_000_000_000:
        return f"{ns / 60e9:.1f} min"
    return f"{ns / 3600e9:.1f} h"


def amount(size: int) -> str:
    if size < 1000:
        return str(size)
    value = float(size)
    for unit in "KMGTPE":  # noqa: B007
        value /= 1024
        if value < 999.5:
            break
    return f"{value:.1f}{unit}" if value < 9.95 else f"{value:.0f}{unit}"


def plural(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun[:-1]}ies" if noun.endswith("y") else f"{count:,} {noun}s"


def endpoint(address: str | None, port: int | None) -> str:
    if address is None:
        return f"*:{port}" if port else "-"
    if ":" in address:
        address = f"[{address}]"
    return f"{address}:{port}" if port else address


def process(comm: str | None, pid: int | None) -> str:
    if pid is None:
        return comm or "owner unknown"
    return f"{comm}, pid {pid}"


def wrapped(text: str, first: str) -> str:
    """To the terminal's width, after the label `first`, with the later lines aligned under it."""
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 60), 100)
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=" " * len(first))
