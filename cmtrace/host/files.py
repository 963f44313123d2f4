"""Files that cmtrace makes. It removes one by its identity, as a name can pass to another file."""

import os
from contextlib import suppress
from pathlib import Path


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """A file system reuses an inode's number as soon as its file has gone."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def remove_if_same(path: Path, known: os.stat_result) -> bool:
    """Says whether it was removed. A link is not followed."""
    with suppress(OSError):
        if _identity(path.lstat()) == _identity(known):
            path.unlink()
            return True
    return False


class OwnFile:
    """A file that did not exist until this process opened it."""

    def __init__(self, path: Path, fd: int) -> None:
        self.path, self.fd = path, fd

    @classmethod
    def create(cls, path: Path, mode: int = 0o666) -> OwnFile:
        """Raises FileExistsError if anything has the name, even a link that leads nowhere."""
        return cls(path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))

    def close(self) -> None:
        if self.fd >= 0:
            self._left_as = os.fstat(self.fd)
            fd, self.fd = self.fd, -1
            os.close(fd)

    def remove(self) -> bool:
        """Not if it has been moved or replaced, or changed since it was closed."""
        self.close()
        return remove_if_same(self.path, self._left_as)
