"""Reads files that another user may have made, in order to hang, swamp or mislead root."""

import os
import stat
from contextlib import suppress
from itertools import islice

import msgspec

MAX_BYTES = 8 << 20
#: Its parser is a hundred times as slow as JSON's.
_MAX_TOML_BYTES = 64 << 10
_MAX_ENTRIES = 1 << 14


def read(path: str, owner: int | None = None, most: int = MAX_BYTES) -> bytes:
    """Empty unless it is a regular file of a sane size, and that user's if `owner` is given. So no
    link in a user's folders leads root to a file that is not theirs."""
    # O_PATH opens no device and waits for no FIFO; O_NONBLOCK waits for no lease.
    with suppress(OSError, ValueError):
        handle = os.open(path, os.O_PATH)
        try:
            status = os.fstat(handle)
            sane = stat.S_ISREG(status.st_mode) and 0 < status.st_size <= most
            if sane and owner in (None, status.st_uid):
                fd = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
                try:
                    return os.read(fd, status.st_size)
                finally:
                    os.close(fd)
        finally:
            os.close(handle)
    return b""


def read_json[T](path: str, shape: type[T], owner: int | None = None) -> T | None:
    try:
        return msgspec.json.decode(read(path, owner), type=shape)
    except msgspec.DecodeError, ValueError, RecursionError:
        return None


def read_toml[T](path: str, shape: type[T], owner: int | None = None) -> T | None:
    try:
        return (
            msgspec.toml.decode(raw, type=shape)
            if (raw := read(path, owner, _MAX_TOML_BYTES))
            else None
        )
    except msgspec.DecodeError, ValueError, RecursionError:
        return None


def version(path: str) -> tuple[int, ...] | None:
    """It differs once the file has been written or replaced. None if there is no such file."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each is slow
    except OSError, ValueError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def entries(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as found:
            return [entry.name for entry in islice(found, _MAX_ENTRIES)]
    except OSError, ValueError:
        return []
