"""The files of one recording: private, never in place of another, and rotated by size."""

import gzip
import itertools
import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from cmtrace.errors import BadValue, CmtraceError
from cmtrace.host import start, sudo
from cmtrace.host.files import OwnFile
from cmtrace.host.output import STDOUT, unwritable, write_all, write_failure
from cmtrace.model.encoding import json_lines
from cmtrace.model.text import plural
from cmtrace.recording.header import Header

_COUNT_WIDTH = 16
#: The most text in one write, and so in one gzip member, which is what damage to it costs.
_PIECE = 64 << 10
#: A string cannot hold this, as its quotes would be escaped.
_COUNT = re.compile(rb'"count":([0-9]+)')


def expand(pattern: str) -> Path:
    fields = {"%h": os.uname().nodename, "%t": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())}
    return Path(re.sub("%[ht%]", lambda match: fields.get(match[0], "%"), pattern))


def _numbered(path: Path, number: int) -> Path:
    """The number goes before the suffixes, so that other tools still know the file's type."""
    return path.with_name(re.sub(r"((\.\w*json\w*)?(\.gz)?)$", rf".{number}\1", path.name, count=1))


def is_stream(path: Path) -> bool:
    """Whether it is standard output, a FIFO or a device: written to, but never made or removed."""
    return str(path) == "-" or path.is_fifo() or path.is_char_device()


def _open_stream(path: Path) -> int:
    if str(path) == "-":
        return os.dup(STDOUT)
    fd = start.open_when_read(path)
    if stat.S_ISREG(os.fstat(fd).st_mode):  # it has just taken the stream's name
        os.close(fd)
        raise FileExistsError
    return fd


def _events_in(lines: bytes) -> int:
    """How many these stand for: a folded or `lost` event stands for its `count`."""
    return lines.count(b"\n") + sum(int(count) - 1 for count in _COUNT.findall(lines))


class File:
    """In gzip, each write is a member of its own: the file is whole whenever the writer dies."""

    def __init__(self, path: Path, header: Header, stream: bool = False) -> None:
        self.path, self._header = path, header
        self._gzip = path.suffix == ".gz"
        self.size = self.lines = 0
        #: How many events the lines stand for. Files counts them, if it may remove the file.
        self.events = 0
        self._own = None if stream else OwnFile.create(path, 0o600)
        self._fd = self._own.fd if self._own else _open_stream(path)
        self._whole = True
        if self._own:
            sudo.hand_over(self._fd, path.parent)
        try:
            self._append(self._first_line(None))
        except CmtraceError:
            self.remove()
            raise

    def write(self, lines: bytes) -> None:
        self._append(gzip.compress(lines, 3, mtime=0) if self._gzip else lines)
        self.lines += lines.count(b"\n")

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd < 0:
            return
        if not self._own:
            os.close(fd)
            return
        if self._whole:
            with suppress(OSError):
                os.pwrite(fd, self._first_line(self.lines), 0)
        self._own.close()

    def remove(self) -> bool:
        self.close()
        return self._own is not None and self._own.remove()

    def _first_line(self, events: int | None) -> bytes:
        """Always of one length, so that the count can be filled in."""
        header = msgspec.structs.replace(self._header, events=events)
        line = json_lines([header if self._own else self._header])
        if self._own:
            line = line[:-2] + b" " * (_COUNT_WIDTH - len(str(events))) + b"}\n"
        return gzip.compress(line, 0, mtime=0) if self._gzip else line

    def _append(self, data: bytes) -> None:
        try:
            write_all(self._fd, data)
        except BrokenPipeError:
            raise
        except OSError as error:
            self._whole = False
            if self._own:
                self._keep_what_is_whole(data)
            self.close()
            if not (self._own and self.size):
                name = "standard output" if str(self.path) == "-" else str(self.path)
                raise write_failure(name, error) from None
            raise CmtraceError(
                f"cannot write to {self.path} ({error.strerror}); what it holds is readable: "
                "make room, or bound it with --max-size and --max-files"
            ) from None
        self.size += len(data)

    def _keep_what_is_whole(self, data: bytes) -> None:
        """Cuts off the part of a line, or of a gzip member, that a failed write has left."""
        with suppress(OSError):
            written = b"" if self._gzip else data[: os.fstat(self._fd).st_size - self.size]
            os.ftruncate(self._fd, self.size + written.rfind(b"\n") + 1)


class Files:
    def __init__(
        self,
        path: Path,
        header: Header,
        max_size: int | None,
        max_files: int | None,
        tell: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._first, self._header, self._tell = path, header, tell
        self.max_size, self._max_files = max_size, max_files
        self._numbers = itertools.count(1)
        try:
            self._file = File(path, header, stream=not max_size and is_stream(path))
        except FileExistsError:
            raise BadValue(
                f"{str(path)!r} exists: move it, or put %t in the name for the start time", "output"
            ) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise unwritable(path, error) from None
        start.if_start_fails(self._file.remove)
        #: Under --max-files, the closed files that are still kept, oldest first.
        self._earlier: deque[File] = deque()
        self._removed_files = self._removed_events = 0

    @property
    def path(self) -> Path:
        """Of the one that is being written."""
        return self._file.path

    def write(self, lines: bytes) -> None:
        at = 0
        while at < len(lines):
            room = self.max_size - self._file.size if self.max_size else _PIECE
            end = lines.rfind(b"\n", at, at + max(min(room, _PIECE), 0)) + 1
            if not end and self._file.lines and room < _PIECE:
                self._rotate()
                continue
            end = end or lines.index(b"\n", at) + 1
            piece, at = lines[at:end], end
            self._file.write(piece)
            if self._max_files:
                self._file.events += _events_in(piece)

    def close(self) -> None:
        self._file.close()
        if files := self._removed_files:
            self._removed_files = 0
            events = plural(self._removed_events, "event")
            self._tell(f"--max-files removed {plural(files, 'file')}, with {events}")

    def _rotate(self) -> None:
        self._file.close()
        if self._max_files:
            self._earlier.append(self._file)
            if len(self._earlier) >= self._max_files:
                self._remove(self._earlier.popleft())
        for number in self._numbers:
            path = _numbered(self._first, number)
            try:
                self._file = File(path, self._header)
            except FileExistsError:
                continue
            except OSError as error:
                raise CmtraceError(str(unwritable(path, error))) from None
            return

    def _remove(self, file: File) -> None:
        if file.remove():
            self._removed_files += 1
            self._removed_events += file.events
        elif os.path.lexists(file.path):
            self._tell(f"{file.path} is kept, as it has been changed or cannot be removed")
