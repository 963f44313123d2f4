"""Who listens where, and who did a moment ago: a copy of the `listeners` map."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from cmtrace.events import NS_PER_S
from cmtrace.host.clock import kernel_ns
from cmtrace.model.addresses import address_text
from cmtrace.session.owners import Owner
from cmtrace.session.session import Session

#: A closed listener explains the refusals that follow it, as during a restart.
REMEMBER_NS = 60 * NS_PER_S
REMEMBER_AT_MOST = 1024


class Listener(NamedTuple):
    inode: int
    owner: Owner
    netns: int
    address: str
    port: int
    v6_only: bool
    opened_ns: int
    closed_ns: int
    #: The struct listener.
    entry: Any = None

    @property
    def scope(self) -> str:
        return {"0.0.0.0": "0.0.0.0 (IPv4)", "::": ":: (IPv6)"}.get(self.address, self.address)

    def open_at(self, time_ns: int) -> bool:
        return self.opened_ns <= time_ns and not 0 < self.closed_ns <= time_ns

    def takes(self, address: str | None) -> bool:
        if address is None or ":" in address:
            return self.address in (address, "::")
        return self.address in (address, "0.0.0.0") or (self.address == "::" and not self.v6_only)

    def overlaps(self, address: str | None) -> bool:
        wildcard = address == "::" or (address == "0.0.0.0" and ":" not in self.address)
        return wildcard or self.takes(address)


class Listeners:
    def __init__(self, session: Session) -> None:
        self._session = session
        # Unknown at first, so that all are read, with those that are older than the tracer.
        self._changes: int | None = None
        self._unlisted: int | None = None
        self._open: dict[int, Listener] = {}
        self._closed: deque[Listener] = deque()
        #: By port, and then by namespace.
        self._by_port: dict[int, dict[int, list[Listener]]] = {}
        self._subscribers: list[Callable[[Listener], None]] = []
        session.owners.on_rename(self._rename)

    def on_port(self, netns: int, port: int) -> Sequence[Listener]:
        found = self._on_port(netns, port)
        if not any(each.closed_ns for each in found):
            return found
        # One that closed before its namespace began was in another that had the same number.
        oldest = max(self._session.netns_lives.began_ns(netns), kernel_ns() - REMEMBER_NS)
        return [each for each in found if not 0 < each.closed_ns < oldest]

    def namespaces_with(self, port: int) -> Collection[int]:
        """Those that have a listener on the port, or lately had."""
        return self._by_port.get(port, {}).keys()

    def subscribe(self, on_change: Callable[[Listener], None]) -> None:
        """It is told of each listener that is open, and then of each that opens or closes."""
        self.refresh()
        self._subscribers.append(on_change)
        for listener in self._open.values():
            on_change(listener)

    def changed(self) -> bool:
        return bool(self._session.maps["listener_changes"].get(0).all != self._changes)

    def refresh(self) -> None:
        maps = self._session.maps
        counts = maps["listener_changes"].get(0)
        if counts.all == self._changes:
            return
        inodes = maps["changed_listeners"].take_keys()
        if counts.unlisted == self._unlisted:
            entries = [(inode, maps["listeners"].get(inode)) for inode in inodes]
        else:
            entries = list(maps["listeners"].items())
        self._changes, self._unlisted = counts.all, counts.unlisted
        for inode, entry in entries:
            known = self._open.get(inode)
            if entry and not (known and bytes(known.entry) == bytes(entry)):
                self._take_in(inode, entry)

    def _rename(self) -> None:
        for inode, listener in list(self._open.items()):
            if listener.owner != self._session.owners.named[bytes(listener.entry.owner)]:
                self._take_in(inode, listener.entry)

    def _on_port(self, netns: int, port: int) -> Sequence[Listener]:
        return self._by_port.get(port, {}).get(netns, ())

    def _take_in(self, inode: int, entry: Any) -> None:
        """`entry` is the struct listener that the map has now."""
        listener = self._describe(inode, entry)
        if earlier := self._open.pop(inode, None):
            self._unlist(earlier)
            if earlier.opened_ns != listener.opened_ns:  # it was shut down, and listens again
                self._tell(earlier._replace(closed_ns=listener.opened_ns))
        if listener.closed_ns:
            self._retire(listener)
        else:
            self._open[inode] = listener
        # One that closed as it opened is a listen that failed.
        if listener.closed_ns != listener.opened_ns or not listener.closed_ns:
            on_port = self._by_port.setdefault(listener.port, {})
            on_port.setdefault(listener.netns, []).append(listener)
            self._tell(listener)

    def _tell(self, listener: Listener) -> None:
        for on_change in self._subscribers:
            on_change(listener)

    def _retire(self, listener: Listener) -> None:
        maps = self._session.maps
        maps["listeners"].delete(listener.inode)
        # Of the listeners that share an address and port, the map `listening` names one, which may
        # be the one that has closed.
        for other in self._on_port(listener.netns, listener.port):
            if not other.closed_ns and other.address == listener.address:
                if not (entry := maps["listeners"].get(other.inode)) or entry.closed_ns:
                    continue
                maps["listening"].store(entry.endpoint, other.inode, replace=False)
                break
        if listener.closed_ns > listener.opened_ns:
            self._closed.append(listener)
        if len(self._closed) > REMEMBER_AT_MOST:
            self._unlist(self._closed.popleft())

    def _unlist(self, listener: Listener) -> None:
        on_port = self._by_port[listener.port]
        on_port[listener.netns].remove(listener)
        if not on_port[listener.netns]:
            del on_port[listener.netns]
        if not on_port:
            del self._by_port[listener.port]

    def _describe(self, inode: int, entry: Any) -> Listener:
        endpoint = entry.endpoint
        owner = self._session.owners.named[bytes(entry.owner)]
        address = address_text(bytes(endpoint.address)) or ""
        times = (entry.opened_ns, entry.closed_ns)
        return Listener(
            inode, owner, endpoint.netns, address, endpoint.port, entry.v6_only, *times, entry
        )
