"""Listeners' queues, by polling. Without a function hook, no probe sees a full accept queue."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from cmtrace.events import Event, Reject, make
from cmtrace.host import sock_diag
from cmtrace.host.namespaces import Namespaces, run_inside
from cmtrace.model import matching
from cmtrace.model.batch import Backlog, Batch
from cmtrace.session.session import Session
from cmtrace.session.tracer import Tracer
from cmtrace.tcp.causes import full_accept_queue
from cmtrace.tcp.listeners import Listener, Listeners

T = TypeVar("T")


class Queue(NamedTuple):
    listener: Listener
    depth: int
    limit: int
    drops: int


class QueuePoller(Tracer):
    def __init__(
        self,
        session: Session,
        listeners: Listeners,
        namespaces: Namespaces,
        drops: dict[int, int],
        hooks_see_queues: bool,
    ) -> None:
        """`drops` has the drop counter of each preexisting listener, by inode."""
        self._session, self._listeners, self._namespaces = session, listeners, namespaces
        self._drops = drops
        filters = session.filters
        self._by_owner = bool(filters.tests("owner"))
        self._address_tests = filters.tests("address")
        self._counters: dict[int, tuple[int, int]] = {}
        #: Overflows that the namespace has counted, and that no listener has been charged with.
        self._unclaimed: dict[int, int] = defaultdict(int)
        self._settled: set[int] = set()
        self._reports = not hooks_see_queues and "reject" in filters.events and not filters.slow_ns
        if self._reports:
            listeners.refresh()
            for netns, group in self._watched(listeners.open).items():
                self._counters[netns] = self._inside(group[0], sock_diag.listen_counters) or (0, 0)

    def sweep(self, batch: Batch, enabled: bool) -> None:
        if self._reports:
            self._listeners.refresh()
            overflows = list(self._overflows())
            batch.events += overflows if enabled else []

    def backlogs(self) -> list[Backlog]:
        """The queue of each open listener that the filters let through."""
        self._listeners.refresh()
        return [
            Backlog(at.address, at.port, at.owner.comm, at.owner.pid, depth, limit, drops)
            for group in self._watched(self._listeners.open).values()
            for at, depth, limit, drops in self._read(group)
        ]

    def _overflows(self) -> Iterator[Event]:
        """One reject for each listener that has turned requests away since the last call."""
        closed = [each for each in self._listeners.closed if each.inode not in self._settled]
        groups = self._watched(self._listeners.open + closed)
        for netns, group in groups.items():
            counters = self._inside(group[0], sock_diag.listen_counters)
            unchanged = counters == self._counters.get(netns, (0, 0))
            if not unchanged or self._unclaimed[netns]:
                yield from self._charge(netns, group)

        self._settled = {listener.inode for listener in self._listeners.closed}
        known = {listener.inode for listener in self._listeners.open}
        self._drops = {inode: n for inode, n in self._drops.items() if inode in known}
        self._counters = {netns: n for netns, n in self._counters.items() if netns in groups}
        self._unclaimed = defaultdict(
            int, {n: c for n, c in self._unclaimed.items() if n in groups}
        )

    def _charge(self, netns: int, group: list[Listener]) -> Iterator[Event]:
        # A listener's counter has other drops in it too, so the namespace's overflows cap it. They
        # are read last, so that they cover every drop that was seen.
        queues = sorted(self._read(group), key=lambda queue: queue.depth <= queue.limit)
        counters = self._inside(group[0], sock_diag.listen_counters)
        somaxconn = self._inside(group[0], sock_diag.somaxconn)
        fresh = counters[0] - self._counters.get(netns, (0, 0))[0] if counters else 0
        allowed = fresh + self._unclaimed[netns]
        for listener, depth, limit, drops in queues:
            count = drops - self._drops.get(listener.inode, 0)
            self._drops[listener.inode] = drops
            if counters:
                count = min(count, allowed)
                allowed -= count
            elif depth <= limit:
                count = 0  # the namespace is gone, and only a queue still full shows why
            if count > 0:
                event = self._reject(listener)
                event.count, event.detail = (
                    count,
                    full_accept_queue(max(depth, limit + 1), limit, somaxconn),
                )
                yield event
        self._unclaimed[netns] = min(allowed, fresh)
        if counters:
            self._counters[netns] = counters

    def _read(self, group: list[Listener]) -> Iterator[Queue]:
        present = {each.inode: each for each in self._inside(group[0], sock_diag.listening) or ()}
        for listener in group:
            if figures := listener.entry if listener.closed_ns else present.get(listener.inode):
                yield Queue(listener, figures.queue_depth, figures.queue_limit, figures.drops)

    def _inside(self, listener: Listener, function: Callable[[], T]) -> T | None:
        if path := self._namespaces.find(listener.netns, listener.owner.pid or 0):
            with suppress(OSError):
                return run_inside(path, function)
        return None

    def _watched(self, listeners: list[Listener]) -> dict[int, list[Listener]]:
        groups = defaultdict(list)
        for listener in listeners:
            wanted = not self._by_owner or self._session.owners.wanted(bytes(listener.entry.owner))
            if wanted and (
                not self._address_tests
                or matching.select([self._reject(listener)], self._address_tests)
            ):
                groups[listener.netns].append(listener)
        return groups

    def _reject(self, listener: Listener) -> Event:
        session = self._session
        return make(
            Reject,
            time=session.clock.now(),
            proto="tcp",
            **session.owners.fields(bytes(listener.entry.owner)),
            netns=listener.netns,
            laddr=listener.address,
            lport=listener.port,
            role="server",
            port=listener.port,
            ok=False,
            cause="accept_queue_full",
        )
