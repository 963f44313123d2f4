"""Drives the programs' walk through the kernel's tables of TCP connections: bpf/tcp/walk.h."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from cmtrace.host import nsfs, procnet
from cmtrace.host.namespaces import Namespaces
from cmtrace.loader.hooks import Hook
from cmtrace.loader.probes import Probes
from cmtrace.session.session import Session
from cmtrace.tcp.hooks import WALK

#: How often to look for new namespaces, where they get tables of their own.
_TABLES_KEPT_S = 10
_PAST_ALL_BUCKETS = 0xFFFFFFFF
#: The most work at a stretch, for a pass that is spread over time.
_SLICE_S = 0.01


class Walk:
    def __init__(self, session: Session, probes: Probes, namespaces: Namespaces) -> None:
        self._probes, self._namespaces = probes, namespaces
        #: The struct walk.
        self.state, self._memory = session.maps["walk_state"].shared_value()
        self._tables = self._find_tables()
        self._found_at = time.monotonic()

    def tables(self) -> list[tuple[int, Path]]:
        """For each table, a namespace that has it, and the path to that."""
        if time.monotonic() > self._found_at + _TABLES_KEPT_S:
            if len(self._tables) > 1 or procnet.setting("ipv4/tcp_child_ehash_entries"):
                self._namespaces.all()
                self._tables = self._find_tables()
            self._found_at = time.monotonic()
        return list(self._tables)

    def go(
        self, netns_fd: int, bucket: int, every: bool, take: Callable[[], None], until_s: float
    ) -> int | None:
        """Walks until this time of the thread's, and gives the next bucket, or None at the end."""
        state = self.state
        state.bucket, state.all, state.chains, state.found = bucket, every, 0, 0
        while True:
            self._probes.request(WALK, netns_fd)
            while state.found:
                take()
            if not state.chains and state.bucket >= state.buckets:
                return None
            if not state.chains and time.thread_time() >= until_s:
                return int(state.bucket)

    def request(self, hook: Hook, *arguments: int) -> None:
        self._probes.request(hook, *arguments)

    def close(self) -> None:
        self.state = type(self.state).from_buffer_copy(self.state)
        self._memory.close()

    def _find_tables(self) -> list[tuple[int, Path]]:
        """Our own namespace comes first, so the host's table is reached by a path that lasts."""
        tables: dict[int, tuple[int, Path]] = {}
        for netns, path in self._namespaces.paths.items():
            with suppress(FileNotFoundError, PermissionError), nsfs.opened(path, netns) as fd:
                self.state.bucket, self.state.chains = _PAST_ALL_BUCKETS, 0
                self._probes.request(WALK, fd)
                tables.setdefault(self.state.table, (netns, path))
        return list(tables.values())


class Work(Protocol):
    def advance(self, for_s: float = ...) -> bool:
        """Goes on for about so much of the thread's time. Gives whether it has finished."""


class Pass:
    """Once through all tables, for `every` socket or for those that may be held up. `take` makes
    the request that takes the sockets that were found."""

    def __init__(self, walk: Walk, every: bool, take: Callable[[], None]) -> None:
        self._walk, self._every, self._take = walk, every, take
        self._tables, self._bucket = walk.tables(), 0

    def advance(self, for_s: float = float("inf")) -> bool:
        until_s = time.thread_time() + for_s
        while self._tables:
            (netns, path), bucket = self._tables[-1], None
            with suppress(FileNotFoundError, PermissionError), nsfs.opened(path, netns) as fd:
                bucket = self._walk.go(fd, self._bucket, self._every, self._take, until_s)
            self._bucket = bucket or 0
            if bucket:
                return False
            self._tables.pop()
        return True


class Rounds:
    """One pass in each period, or fewer where that would take more than `share` of a CPU."""

    def __init__(self, begin: Callable[[], Work], period_s: float, share: float) -> None:
        self._begin, self._period_s, self._share = begin, period_s, share
        self._pass: Work | None = None
        self._next_pass_at = self._rested_at = 0.0

    def advance(self) -> bool:
        """Does what is due. Gives whether a pass has just finished."""
        now = time.monotonic()
        if now < self._rested_at or (not self._pass and now < self._next_pass_at):
            return False
        working = time.thread_time()
        if not self._pass:
            self._pass, self._next_pass_at = self._begin(), now + self._period_s
        if finished := self._pass.advance(_SLICE_S):
            self._pass = None
        self._rested_at = now + (time.thread_time() - working) / self._share
        return finished

    def hurry(self) -> None:
        """Makes a whole new pass now."""
        self._begin().advance()
        self._pass = None
