"""The bytes of the files and pipes that are read, with few descriptors and little memory."""

import os
import select
import stat
import threading
from io import FileIO
from pathlib import Path
from tempfile import SpooledTemporaryFile

from cmtrace.errors import BadValue
from cmtrace.model.text import printable

BLOCK = 1 << 17
#: The files that are being read share this many bytes for their blocks, down to the smallest.
_BUDGET, _SMALLEST_BLOCK = 16 * BLOCK, 1 << 12
#: Beyond this many, a file is opened anew for each block.
_HELD_FILES = 16
_POLL_MS = 100
_SPOOL_IN_MEMORY = 1 << 22
_MARK = 64


class Stopped(Exception):
    """The reading was stopped or closed."""


class Gone(Exception):
    """The file's name no longer leads to the file that was being read."""


class Sources:
    """What the sources of one replay share."""

    def __init__(self) -> None:
        self.stopping = False
        self._all: list[Source] = []
        self.active: set[Source] = set()
        #: Held while a descriptor is in use, so that no other thread closes it.
        self.lock = threading.RLock()

    @property
    def block_size(self) -> int:
        return max(min(_BUDGET // max(len(self.active), 1), BLOCK), _SMALLEST_BLOCK)

    def check(self) -> None:
        if self.stopping:
            raise Stopped

    def source(self, path: Path) -> Source:
        try:
            is_file = str(path) != "-" and stat.S_ISREG(path.stat().st_mode)
        except OSError as error:
            raise _unreadable(path, error) from None
        self._all.append((File if is_file else Pipe)(path, self))
        return self._all[-1]

    def close(self) -> None:
        self.stopping = True
        with self.lock:
            for source in self._all:
                source.close()


def _unreadable(path: Path, error: OSError) -> BadValue:
    return BadValue(
        f"cannot read {str(path)!r} ({error.strerror}): "
        "give a recording that you may read, a folder of them, or -",
        "read",
    )


def _open(path: Path) -> FileIO:
    """Without O_NONBLOCK, a FIFO would wait for its writer, and for no signal."""
    fd = os.dup(0) if str(path) == "-" else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    return FileIO(fd)


class Source:
    """Can go back, as gzip data is read once to check it and again after damage."""

    def __init__(self, path: Path, shared: Sources) -> None:
        self.path, self.shared = path, shared
        self.name = "standard input" if str(path) == "-" else printable(str(path))
        #: How far it has been read.
        self.reached = 0
        self._file: FileIO | None = None
        self._start, self._block = 0, b""

    def read(self, at: int, most: int = BLOCK) -> bytes:
        """Some bytes from this offset, or none at the end."""
        self.shared.check()
        block, skip = self._block, at - self._start
        if not 0 <= skip < len(block):
            with self.shared.lock:
                self.shared.check()
                self.shared.active.add(self)
                try:
                    block, skip = self._load(at, self.shared.block_size), 0
                except OSError as error:
                    raise _unreadable(self.path, error) from None
            self._start, self._block = at, block
            self.reached = max(self.reached, at + len(block))
        return block[skip : skip + most]

    def exactly(self, at: int, size: int) -> bytes:
        """Fewer bytes only at the end."""
        data = b""
        while len(data) < size and (more := self.read(at + len(data), size - len(data))):
            data += more
        return data

    def forget(self, before: int) -> None:
        """Says that nothing before this offset will be asked for again."""

    def close(self) -> None:
        with self.shared.lock:
            self.shared.active.discard(self)
            if self._file:
                self._file.close()
            self._file, self._block = None, b""

    def _load(self, at: int, size: int) -> bytes:
        raise NotImplementedError


class File(Source):
    """A regular file. It can be read again after close()."""

    _identity: tuple[int, int] | None = None
    #: The last bytes that were read, and their offset. A new file often gets a removed one's inode.
    _mark = (b"", 0)

    def _load(self, at: int, size: int) -> bytes:
        file = self._file or self._reopen()
        self._file = file
        block = os.pread(file.fileno(), size, at)
        if len(self.shared.active) > _HELD_FILES:
            self._file = None
            file.close()
        # The end of a file may be its header, in which a recorder fills in the count as it ends.
        if block and b'"events":' not in (mark := block[-_MARK:]):
            self._mark = mark, at + len(block) - len(mark)
        return block

    def _reopen(self) -> FileIO:
        try:
            file = _open(self.path)
        except FileNotFoundError:
            raise Gone from None
        status, (mark, at) = os.fstat(file.fileno()), self._mark
        identity = status.st_dev, status.st_ino
        self._identity = self._identity or identity
        if identity != self._identity or os.pread(file.fileno(), len(mark), at) != mark:
            file.close()
            raise Gone
        return file


class Pipe(Source):
    """Anything that gives its bytes only once. What may be asked for again is kept in a spool."""

    def __init__(self, path: Path, shared: Sources) -> None:
        super().__init__(path, shared)
        self._spool = SpooledTemporaryFile(_SPOOL_IN_MEMORY)  # noqa: SIM115
        self._spooled_from = 0
        self._ended = False

    def forget(self, before: int) -> None:
        # Moving the rest pays only once it is the smaller part.
        if self.reached - before <= min(before - self._spooled_from, _SPOOL_IN_MEMORY):
            with self.shared.lock:
                self.shared.check()
                rest = self._from_spool(before, self.reached - before)
                self._spool.seek(0)
                self._spool.truncate(self._spool.write(rest))
                self._spooled_from = before

    def close(self) -> None:
        with self.shared.lock:
            super().close()
            self._spool.close()

    def _from_spool(self, at: int, size: int) -> bytes:
        self._spool.seek(at - self._spooled_from)
        return self._spool.read(size)

    def _load(self, at: int, size: int) -> bytes:
        if at < self.reached:
            return self._from_spool(at, size)
        block = b"" if self._ended else self._await(size)
        self._ended = not block
        self._spool.seek(0, os.SEEK_END)
        self._spool.write(block)
        return block

    def _await(self, size: int) -> bytes:
        file = self._file = self._file or _open(self.path)
        poller = select.poll()
        poller.register(file, select.POLLIN)
        while True:
            ready = poller.poll(_POLL_MS)
            self.shared.check()
            if ready and (block := file.read(size)) is not None:
                return block
