"""Frees the room of clients that have gone, in the maps of those that metrics count by address."""

import sys

from cmtrace.events import NS_PER_S
from cmtrace.host.clock import kernel_ns
from cmtrace.session.session import Session

MAPS = ("named_clients", "named_failing_clients")
_LOOK_EVERY_NS = 10 * NS_PER_S


class NamedClients:
    def __init__(self, session: Session, expire_ns: int) -> None:
        self._maps, self._expire_ns = [session.maps[name] for name in MAPS], expire_ns
        self._look_at = 0

    def forget_idle(self) -> None:
        if (now := kernel_ns()) < self._look_at:
            return
        self._look_at = now + min(self._expire_ns, _LOOK_EVERY_NS)
        for table in self._maps:
            seen = {key: int.from_bytes(ns, sys.byteorder) for key, ns in table.raw_items()}
            table.delete_all([key for key, ns in seen.items() if ns < now - self._expire_ns])
