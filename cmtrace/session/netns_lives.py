"""Which namespace has each inode number now: the map of bpf/namespaces.h."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cmtrace.events import Event
from cmtrace.host import containers
from cmtrace.loader.hooks import Hook
from cmtrace.loader.maps import Map
from cmtrace.loader.probes import Probes

LIST_NETNS = Hook("request", "list_netns")
#: How old the list of containers may be, for a namespace that it has and for one that it lacks.
_KNOWN_FOR_S, _UNKNOWN_FOR_S = 10, 1


class NetnsLives:
    def __init__(self, table: Map, probes: Probes) -> None:
        self._table, self._probes = table, probes
        self._containers: dict[tuple[int, int], tuple[str, ...]] = {}
        self._last_found = self._containers
        self._listed_at = -float("inf")

    def life(self, netns: int) -> int:
        """How many namespaces were seen with this number before the present one."""
        entry = self._table.get(netns)
        return entry.number if entry else 0

    def began_ns(self, netns: int) -> int:
        entry = self._table.get(netns)
        return entry.began_ns if entry else 0

    def listed(self, filter_number: int, netns: int) -> bool:
        entry = self._table.get(netns)
        return bool(entry and entry.filters >> filter_number & 1)

    def list_by_path(self, filter_number: int, netns: int, path: Path) -> None:
        """Has a filter cover this namespace, and no later one with its number."""
        with suppress(FileNotFoundError, PermissionError), path.open("rb") as namespace:
            if os.fstat(namespace.fileno()).st_ino == netns:
                self._probes.request(LIST_NETNS, namespace.fileno(), filter_number)

    def list_by_number(self, filter_number: int, netns: int) -> bool:
        """For one that cannot be opened: the first that is seen with the number. False if the
        map is full."""
        entry = self._table.get(netns) or self._table.value()
        entry.filters |= 1 << filter_number
        return self._table.store(netns, entry)

    def name_containers(self, events: Iterable[Event]) -> None:
        """Gives each event that has no owner the containers that --container would show it for."""
        lives: dict[int, int] = {}
        for event in events:
            if event.comm is None and (netns := event.netns):
                if netns not in lives:
                    lives[netns] = self.life(netns)
                event.netns_containers = self._containers_in((netns, lives[netns]))

    def _containers_in(self, namespace: tuple[int, int]) -> tuple[str, ...]:
        age_s = time.monotonic() - self._listed_at
        if age_s > (_KNOWN_FOR_S if namespace in self._containers else _UNKNOWN_FOR_S):
            found = {(netns, self.life(netns)): ids for netns, ids in containers.by_netns().items()}
            # The last list is kept too, as a container's last events come after it has gone.
            self._containers = {namespace: ()} | self._last_found | found
            self._last_found = found
            self._listed_at = time.monotonic()
        return self._containers.get(namespace, ())
