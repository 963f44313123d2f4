"""Where a view's bytes go: standard output, or a file."""

import errno
import os
import select
import stat
import sys
from pathlib import Path

from cmtrace.errors import BadValue, CmtraceError
from cmtrace.host import stalls, start
from cmtrace.host.files import OwnFile

STDOUT = 1
_COLOURS = {"bold": 1, "dim": 2, "red": 31, "yellow": 33}


def say(message: str) -> None:
    """The banner, warnings and totals. A closed standard error does not end the run."""
    try:
        with stalls.watched:
            print(f"cmtrace: {message}", file=sys.stderr, flush=True)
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
        self.coloured = (
            os.isatty(self.fd) and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb"
        )

    def write(self, data: bytes) -> None:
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
        return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if self.coloured else text

    def close(self) -> None:
        if self.fd != STDOUT:
            os.close(self.fd)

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
