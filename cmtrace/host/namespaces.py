"""Reaching into network namespaces without holding one, which would keep it alive."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from cmtrace.host import processes
from cmtrace.host.syscalls import syscall
from cmtrace.model.values import NAMED_NAMESPACES

T = TypeVar("T")
CLONE_NEWNET = 0x40000000
_RESCAN_S = 0.5
#: A scan takes longer on a larger host, and may use this share of the time.
_SCANNING_SHARE = 0.01


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def run_inside(path: Path, function: Callable[[], T]) -> T:
    """Only a thread of its own enters the namespace, so the caller never leaves its own."""
    if _inode(path) == processes.netns("thread-self"):
        return function()
    results: list[T] = []
    errors: list[OSError] = []

    def enter_and_run() -> None:
        try:
            with path.open("rb") as namespace:
                syscall("setns", namespace.fileno(), CLONE_NEWNET)
            results.append(function())
        except OSError as error:
            errors.append(error)

    thread = threading.Thread(target=enter_and_run)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]
    return results[0]


class Namespaces:
    """A path to each namespace that has a name or a process."""

    def __init__(self) -> None:
        self.paths: dict[int, Path] = {}
        self._scan()

    def find(self, inode: int, pid: int = 0) -> Path | None:
        """`pid` is a process that is likely to be in it."""
        for path in (self.paths.get(inode), Path(f"/proc/{pid}/ns/net")):
            if path and _inode(path) == inode:
                self.paths[inode] = path
                return path
        if time.monotonic() < self._rescan_at:
            return None
        self._scan()
        return self.paths.get(inode)

    def _scan(self) -> None:
        began = time.monotonic()
        paths = [Path(f"/proc/{pid}/ns/net") for pid in (os.getpid(), *processes.pids())]
        with suppress(OSError):
            paths += NAMED_NAMESPACES.iterdir()
        self.paths = {inode: path for path in reversed(paths) if (inode := _inode(path))}
        self._rescan_at = began + max(_RESCAN_S, (time.monotonic() - began) / _SCANNING_SHARE)
