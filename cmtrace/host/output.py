"""Where a view's bytes go: standard output, or a file."""

import os
import select
import sys
from pathlib import Path

from cmtrace.errors import BadValue, CmtraceError

STDOUT = 1
_COLOURS = {"bold": 1, "dim": 2, "red": 31, "yellow": 33}


def say(message: str) -> None:
    """The banner, warnings and totals. A closed standard error does not end the run."""
    try:
        print(f"cmtrace: {message}", file=sys.stderr, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


class Output:
    """Unbuffered: a view writes a batch at a time."""

    def __init__(self, path: Path | None = None) -> None:
        self._name, self.fd = "standard output", STDOUT
        if path and str(path) != "-":
            self._name = str(path)
            try:
                self.fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            except OSError as error:
                raise unwritable(path, error) from None
        self.coloured = (
            os.isatty(self.fd) and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb"
        )

    def write(self, data: bytes) -> None:
        try:
            write_all(self.fd, data)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CmtraceError(
                f"cannot write to {self._name} ({error.strerror}): make room, or write elsewhere"
            ) from None

    def print(self, text: str = "") -> None:
        self.write(f"{text}\n".encode())

    def paint(self, text: str, colour: str) -> str:
        return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if self.coloured else text

    def close(self) -> None:
        if self.fd != STDOUT:
            os.close(self.fd)


def unwritable(path: Path, error: OSError, option: str = "output") -> BadValue:
    return BadValue(
        f"cannot create {str(path)!r} ({error.strerror}): "
        "give a file in a folder that exists and that you may write to",
        option,
    )
