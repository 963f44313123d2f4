"""Where a view's bytes go: standard output, or a file."""

import errno
import os
import select
import stat
import sys
from contextlib import suppress
from pathlib import Path

from cmtrace.errors import BadValue, CmtraceError
from cmtrace.host import stalls, start
from cmtrace.host.files import OwnFile
from cmtrace.host.widths import cut, wrap

STDOUT = 1
_COLOURS = {"bold": 1, "dim": 2, "red": 31, "yellow": 33}
_ERASE_LINE = b"\r\x1b[K"
#: The outputs whose last line is a footer, which anything else that is printed must erase first.
_with_footer: set[Output] = set()


def terminal_width(fd: int) -> int | None:
    """None unless it is a terminal. COLUMNS would outlive a resize, so it is only a fallback."""
    try:
        columns = os.get_terminal_size(fd).columns
    except OSError:
        return None
    given = os.getenv("COLUMNS", "")
    return columns or (given.isdecimal() and len(given) < 5 and int(given)) or 80


def _fitted(message: str) -> str:
    """A long word stays whole, as it may be a path that the user will copy."""
    with suppress(OSError, ValueError):  # standard error may have no descriptor
        if width := terminal_width(sys.stderr.fileno()):
            parts = (wrap(line, width, "  ", split_words=False) for line in message.split("\n"))
            return "\n".join(line for part in parts for line in part)
    return message


def say(message: str) -> None:
    """The banner, warnings and totals. A closed standard error does not end the run."""
    for output in [*_with_footer]:
        with suppress(OSError, CmtraceError):
            output.footer("")
    try:
        with stalls.watched:
            print(_fitted(f"cmtrace: {message}"), file=sys.stderr, flush=True)
    except OSError:
        silence(sys.stderr.fileno())


def silence(fd: int) -> None:
    """Leads it to /dev/null, so that Python does not fail on it again as it exits."""
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), fd)


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        with stalls.watched:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:
                select.select([], [fd], [])


def _open(path: Path) -> tuple[int, bool]:
    """Empties nothing. Gives the descriptor, and whether the file is new."""
    try:
        made = OwnFile.create(path)
    except FileExistsError:
        leads_nowhere = not path.exists()
        fd = start.open_when_read(path, os.O_CREAT)
        if not leads_nowhere:
            return fd, False
        made = OwnFile(path.resolve(), fd)
    start.if_start_fails(made.remove)
    fd = os.dup(made.fd)  # a view may still write as it is abandoned, after the removal
    start.once_begun(made.close)
    return fd, True


class Output:
    """Unbuffered: a view writes a batch at a time."""

    def __init__(self, path: Path | None = None) -> None:
        self._name, self.fd = "standard output", STDOUT
        #: What is written while the file still has its old contents, until the run has begun.
        self._held: bytearray | None = None
        if path and str(path) != "-":
            self._name = str(path)
            try:
                self.fd, new = _open(path)
            except OSError as error:
                raise unwritable(path, error) from None
            if not new and stat.S_ISREG(os.fstat(self.fd).st_mode):
                self._held = bytearray()
                start.once_begun(self._replace_contents)
        self._takes_escapes = os.isatty(self.fd) and os.getenv("TERM") != "dumb"
        self.coloured = self._takes_escapes and not os.getenv("NO_COLOR")
        self._footer = ""

    def width(self) -> int | None:
        """The terminal's width as it is now, or None for a file or a pipe."""
        return terminal_width(self.fd)

    def footer(self, text: str) -> None:
        """Shows a line until the next thing is printed, on a terminal that we have to ourselves."""
        if text == self._footer:
            return
        if not (text and self._takes_escapes and self._in_foreground()):
            self.write(b"")
            return
        # The margin is for the ^C that the terminal echoes.
        self.write(self.paint(cut(text, (self.width() or 80) - 3), "dim").encode())
        self._footer = text
        _with_footer.add(self)

    def write(self, data: bytes) -> None:
        if self._footer:
            self._footer, data = "", _ERASE_LINE + data
            _with_footer.discard(self)
        if self._held is not None:
            self._held += data
            return
        try:
            write_all(self.fd, data)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise write_failure(self._name, error) from None

    def print(self, text: str = "") -> None:
        self.write(f"{text}\n".encode())

    def paint(self, text: str, colour: str) -> str:
        """An empty `colour` leaves the text as it is."""
        return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if self.coloured and colour else text

    def close(self) -> None:
        if self.fd != STDOUT:
            os.close(self.fd)

    def _in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self.fd) == os.getpgrp()
        except OSError:
            return False

    def _replace_contents(self) -> None:
        held, self._held = self._held, None
        try:
            os.ftruncate(self.fd, 0)
        except OSError as error:
            raise write_failure(self._name, error) from None
        self.write(bytes(held or b""))


def write_failure(name: str, error: OSError) -> CmtraceError:
    remedy = "make room, or write elsewhere"
    if isinstance(error, stalls.Stalled):
        remedy = "the rest is lost, so check that reader, or write to a file"
    elif error.errno == errno.EBADF:
        remedy = "leave it open for writing, or give -o a file"
    return CmtraceError(f"cannot write to {name} ({error.strerror}): {remedy}")


def unwritable(path: Path, error: OSError, option: str = "output") -> BadValue:
    return BadValue(
        f"cannot create {str(path)!r} ({error.strerror}): "
        "give a file in a folder that exists and that you may write to",
        option,
    )
