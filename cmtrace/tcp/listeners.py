"""Who listens where, and who did a moment ago: a copy of the `listeners` map."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from cmtrace.events import NS_PER_S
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
        self._changes: int | None = None
        self._by_port: dict[tuple[int, int], list[Listener]] = {}
        self.open: list[Listener] = []
        self.closed: list[Listener] = []

    def on_port(self, netns: int, port: int) -> Sequence[Listener]:
        return self._by_port.get((netns, port), ())

    def changed(self) -> bool:
        return bool(self._session.maps["listener_changes"].get(0) != self._changes)

    def refresh(self) -> None:
        if not self.changed():
            return
        maps = self._session.maps
        self._changes = maps["listener_changes"].get(0)

        present = [self._describe(*item) for item in maps["listeners"].items()]
        self.open = [listener for listener in present if not listener.closed_ns]
        for listener in present:
            if listener.closed_ns:
                maps["listeners"].delete(listener.inode)
        # One that closed as it opened is a listen that failed.
        self.closed += [each for each in present if each.closed_ns > each.opened_ns]
        oldest = time.monotonic_ns() - REMEMBER_NS
        self.closed = [each for each in self.closed[-REMEMBER_AT_MOST:] if each.closed_ns > oldest]

        self._by_port = defaultdict(list)
        for listener in self.open + self.closed:
            self._by_port[listener.netns, listener.port].append(listener)
        # Of the listeners that share an address and port, the map `listening` names one, which may
        # be the one that has closed.
        for listener in self.open:
            if self._by_port[listener.netns, listener.port][-1].closed_ns:
                maps["listening"].store(listener.entry.endpoint, listener.inode, replace=False)

    def _describe(self, inode: int, entry: Any) -> Listener:
        endpoint = entry.endpoint
        owner = self._session.owners.named[bytes(entry.owner)]
        address = address_text(bytes(endpoint.address)) or ""
        times = (entry.opened_ns, entry.closed_ns)
        return Listener(
            inode, owner, endpoint.netns, address, endpoint.port, entry.v6_only, *times, entry
        )
