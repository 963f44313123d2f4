"""The files of one recording: private, never in place of another, and rotated by size."""

import gzip
import itertools
import os
import re
import stat
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import msgspec

from cmtrace.errors import BadValue, CmtraceError
from cmtrace.host import sudo
from cmtrace.host.output import STDOUT, unwritable, write_all
from cmtrace.model.encoding import json_lines
from cmtrace.recording.header import Header

_COUNT_WIDTH = 16
_PIECE = 1 << 20


def expand(pattern: str) -> Path:
    fields = {"%h": os.uname().nodename, "%t": time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())}
    return Path(re.sub("%[ht%]", lambda match: fields.get(match[0], "%"), pattern))


def _numbered(path: Path, number: int) -> Path:
    """The number goes before the suffixes, so that other tools still know the file's type."""
    return path.with_name(re.sub(r"((\.\w*json\w*)?(\.gz)?)$", rf".{number}\1", path.name, count=1))


class File:
    """In gzip, each write is a member of its own: the file is whole whenever the writer dies."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path, self._header = path, header
        self._gzip = path.suffix == ".gz"
        self.size = self.events = 0
        self._own = str(path) != "-" and not (path.is_fifo() or path.is_char_device())
        if self._own:
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            sudo.hand_over(self._fd, path.parent)
        else:
            self._fd = os.dup(STDOUT) if str(path) == "-" else os.open(path, os.O_WRONLY)
        self._whole = True
        self._append(self._first_line(None))

    def write(self, lines: bytes) -> None:
        self._append(gzip.compress(lines, 3, mtime=0) if self._gzip else lines)
        self.events += lines.count(b"\n")

    def close(self) -> None:
        if self._fd < 0:
            return
        if self._own and self._whole:
            with suppress(OSError):
                os.pwrite(self._fd, self._first_line(self.events), 0)
        os.close(self._fd)
        self._fd = -1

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
            self._keep_whole_lines(data)
            self.close()
            raise CmtraceError(
                f"cannot write to {self.path} ({error.strerror}); what it holds is readable: "
                "make room, or bound it with --max-size and --max-files"
            ) from None
        self.size += len(data)

    def _keep_whole_lines(self, data: bytes) -> None:
        with suppress(OSError):
            status = os.fstat(self._fd)
            if self._own and stat.S_ISREG(status.st_mode) and not self._gzip:
                written = data[: status.st_size - self.size]
                os.ftruncate(self._fd, self.size + written.rfind(b"\n") + 1)


class Files:
    def __init__(
        self, path: Path, header: Header, max_size: int | None, max_files: int | None
    ) -> None:
        self._first, self._header = path, header
        self._max_size, self._max_files = max_size, max_files
        self._numbers = itertools.count(1)
        try:
            self._file = File(path, header)
        except FileExistsError:
            raise BadValue(
                f"{str(path)!r} exists: move it, or put %t in the name for the start time", "output"
            ) from None
        except OSError as error:
            raise unwritable(path, error) from None
        self.paths = deque([path])

    def write(self, lines: bytes) -> None:
        while lines:
            room = self._max_size - self._file.size if self._max_size else _PIECE
            end = lines.rfind(b"\n", 0, max(min(room, _PIECE), 0)) + 1
            if not end and self._file.events and room < _PIECE:
                self._rotate()
                continue
            end = end or lines.index(b"\n") + 1
            self._file.write(lines[:end])
            lines = lines[end:]

    def close(self) -> None:
        self._file.close()

    def _rotate(self) -> None:
        self._file.close()
        while self._max_files and len(self.paths) >= self._max_files:
            self.paths.popleft().unlink(missing_ok=True)
        for number in self._numbers:
            path = _numbered(self._first, number)
            try:
                self._file = File(path, self._header)
            except FileExistsError:
                continue
            except OSError as error:
                raise CmtraceError(str(unwritable(path, error))) from None
            self.paths.append(path)
            return
