"""Reaching into network namespaces without holding one, which would keep it alive."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Hashable
from pathlib import Path

from cmtrace.host import nsfs, processes
from cmtrace.host.recent import Recent
from cmtrace.model.memo import Memo

#: How soon a search that failed may be repeated.
_RETRY_S = 0.5
#: A search takes longer on a larger host. Searches may use this share of the time, and may be
#: ahead of that by this much.
_SEARCHING_SHARE, _AHEAD_S = 0.01, 0.3


def on_own_thread[T](function: Callable[[], T]) -> T:
    """For a function that enters namespaces, so that the caller never leaves its own."""
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(function())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]
    return results[0]


def _enter(path: Path, netns: int) -> None:
    with nsfs.opened(path, netns) as fd:
        os.setns(fd, os.CLONE_NEWNET)


def run_inside[T](path: Path, function: Callable[[], T]) -> T:
    netns = path.stat().st_ino
    if netns == processes.netns("thread-self"):
        return function()

    def enter_and_run() -> T:
        _enter(path, netns)
        return function()

    return on_own_thread(enter_and_run)


class Namespaces:
    """A path to each namespace that has a process or a mount, and to others as they are sought.

    With `only`, it knows no namespace but those, and so enters no other.
    """

    def __init__(self, only: Container[int] | None = None) -> None:
        self.paths: dict[int, Path] = {}
        #: What has been learnt about them lately.
        self.recent = Recent()
        #: The inode that each namespace last meant by each of its ids for others.
        self.ids: Memo[int, dict[int, int]] = Memo(lambda _: {})
        #: Those that were last found at the other end of a link.
        self.peers: deque[int] = deque(maxlen=8)
        self._only = only
        self._held_open: dict[int, Path] = {}
        self._failed_at: Memo[Hashable, float] = Memo(lambda _: 0)
        self._paid_off_at = 0.0
        self._scan()

    def find(self, inode: int, pid: int = 0) -> Path | None:
        """`pid` is a process that is likely to be in it."""
        if self._only is not None and inode not in self._only:
            return None

        def known() -> Path | None:
            path = self.paths.get(inode)
            return path if path and nsfs.inode(path) == inode else None

        if path := known():
            return path
        if pid and processes.netns(pid) == inode:
            self.paths[inode] = Path(f"/proc/{pid}/ns/net")
            return self.paths[inode]
        return self.search(inode, known)

    def search[T](self, what: Hashable, among_known: Callable[[], T | None]) -> T | None:
        """Learns of more namespaces until `among_known` has an answer, as far as time allows."""
        now, working = time.monotonic(), time.thread_time()
        ahead_s = (self._paid_off_at - now) * _SEARCHING_SHARE
        failed_at = self._failed_at.get(what)
        # What keeps failing leaves half of the allowance to what is new.
        if failed_at and (now < failed_at + _RETRY_S or ahead_s > _AHEAD_S / 2):
            return None
        found = among_known()
        for widen in (self._scan, self._scan_descriptors):
            if found is None and ahead_s < _AHEAD_S:
                widen()
                found = among_known()
        cost = time.thread_time() - working
        self._paid_off_at = max(self._paid_off_at, now) + cost / _SEARCHING_SHARE
        self._failed_at[what] = now if found is None else 0
        return found

    def all(self) -> list[int]:
        """After a new search of every kind."""
        self._scan()
        self._scan_descriptors()
        return list(self.paths)

    def enter(self, inode: int) -> None:
        """Moves the calling thread, so it is only for use within `on_own_thread()`."""
        if inode != processes.netns("thread-self"):
            if not (path := self.find(inode)):
                raise FileNotFoundError(f"no path leads to netns {inode}")
            _enter(path, inode)

    def inside[T](self, inode: int, function: Callable[[], T]) -> T | None:
        """None if the namespace is gone or closed to us, or the function meets an OSError."""
        try:
            return run_inside(path, function) if (path := self.find(inode)) else None
        except OSError:
            return None

    def describe(self, inode: int) -> str:
        """For a sentence."""
        path = self.recent.get("names", nsfs.named).get(inode)
        if path and nsfs.inode(path) == inode:
            return f"netns {os.fsencode(path.name).decode(errors='backslashreplace')}"
        return "the host's netns" if inode == processes.netns(1) else f"netns {inode}"

    def _add(self, paths: dict[int, Path]) -> None:
        for inode, path in paths.items():
            if self._only is None or inode in self._only:
                self.paths.setdefault(inode, path)

    def _scan(self) -> None:
        self.paths = {}
        self._add(nsfs.of_processes())
        self._add(nsfs.named())
        mounted = (path for inode, path in nsfs.mounted().items() if inode not in self.paths)
        others = (*self._held_open.values(), *mounted)
        self._add({inode: path for path in others if (inode := nsfs.inode(path))})

    def _scan_descriptors(self) -> None:
        still = {inode: path for inode, path in self._held_open.items() if inode in self.paths}
        found = nsfs.held_open()
        self._held_open = still | found
        self._add(found)
