"""The listeners that the filters let through, and the way to their queues."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cmtrace.events import Event, Reject, make
from cmtrace.host import sock_diag
from cmtrace.host.namespaces import Namespaces, run_inside
from cmtrace.session.session import Session
from cmtrace.tcp.listeners import Listener, Listeners

#: For more ports than this, it is quicker to ask for all of a namespace's listeners.
_FEW_PORTS = 32


class Rota:
    """Goes round a collection that may change, a few at a time."""

    def __init__(self, members: Collection[int]) -> None:
        self._members = members
        self._waiting: list[int] = []

    def take(self, count: int) -> list[int]:
        if len(self._members) <= count:
            return list(self._members)
        self._waiting = self._waiting or list(self._members)
        taken = self._waiting[-count:]
        del self._waiting[-count:]
        return [each for each in taken if each in self._members]


class Watched:
    def __init__(self, session: Session, listeners: Listeners, namespaces: Namespaces) -> None:
        self._session, self._listeners, self._namespaces = session, listeners, namespaces
        self._by_owner = bool(session.filters.tests("owner"))
        self._subscribers: list[Callable[[Listener], None]] = []
        #: The open ones, by inode. It is kept only once something has subscribed.
        self.by_netns: dict[int, dict[int, Listener]] = {}
        self.refresh = listeners.refresh

    def subscribe(self, on_change: Callable[[Listener], None]) -> None:
        """It is told of each that is open, and then of each that opens or closes."""
        if not self._subscribers:
            self._listeners.subscribe(self._follow)
        self._subscribers.append(on_change)
        for group in self.by_netns.values():
            for listener in group.values():
                on_change(listener)

    def read(self, netns: int, listeners: Collection[Listener]) -> list[tuple[Listener, Any]]:
        """Each that is still open, with the figures of its queue."""
        ports = {listener.port for listener in listeners}
        ask = partial(sock_diag.listening, ports if len(ports) <= _FEW_PORTS else (0,))
        present = {each.inode: each for each in self.inside(netns, ask) or ()}
        return [(each, present[each.inode]) for each in listeners if each.inode in present]

    def inside[T](self, netns: int, function: Callable[[], T]) -> T | None:
        with suppress(OSError):
            if path := self._path(netns):
                return run_inside(path, function)
        return None

    def counters(self, netns: int) -> tuple[int, int] | None:
        """Through a process where there is one, as entering a namespace takes a thread."""
        path = self._path(netns)
        if path and path.match("/proc/*/ns/net"):
            with suppress(OSError):
                return sock_diag.listen_counters(path.parents[1])
        return self.inside(netns, sock_diag.listen_counters)

    def event(self, kind: type[Event], listener: Listener, **more: object) -> Event:
        session = self._session
        return make(
            kind,
            time=session.clock.now(),
            proto="tcp",
            **session.owners.fields(bytes(listener.entry.owner)),
            **session.netns_fields(listener.netns),
            laddr=listener.address,
            lport=listener.port,
            role="server",
            port=listener.port,
            **more,
        )

    def _path(self, netns: int) -> Path | None:
        # A namespace that has the number of one that was watched is another's business.
        if not self._session.selection.wants_netns(netns):
            return None
        pid = next((each.owner.pid for each in self.by_netns.get(netns, {}).values()), None)
        return self._namespaces.find(netns, pid or 0)

    def _follow(self, listener: Listener) -> None:
        group = self.by_netns.get(listener.netns, {})
        if listener.inode not in group and not self._wanted(listener):
            return
        if listener.closed_ns:
            group.pop(listener.inode, None)
        else:
            group[listener.inode] = listener
        if group:
            self.by_netns[listener.netns] = group
        else:
            self.by_netns.pop(listener.netns, None)
        for on_change in self._subscribers:
            on_change(listener)

    def _wanted(self, listener: Listener) -> bool:
        session = self._session
        if self._by_owner and not session.owners.wanted(bytes(listener.entry.owner)):
            return False
        if not session.selection.wants_netns(listener.netns):
            return False
        where = make(Reject, proto="tcp", laddr=listener.address, lport=listener.port)
        return all(test(where) for test in session.selection.address_tests)
