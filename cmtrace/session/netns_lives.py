"""Which namespace has each inode number now: the map of bpf/namespaces.h."""

from contextlib import suppress
from pathlib import Path

from cmtrace.host import nsfs
from cmtrace.loader.hooks import Hook
from cmtrace.loader.maps import Map
from cmtrace.loader.probes import Probes

LIST_NETNS = Hook("request", "list_netns")


class NetnsLives:
    def __init__(self, table: Map, probes: Probes) -> None:
        self._table, self._probes = table, probes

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

    def list_by_path(self, filters: int, netns: int, path: Path) -> int | None:
        """Has these filters, a bit for each, cover this namespace and no later one with its number.
        Gives its life, or None if the path does not lead to it."""
        gone_or_closed = suppress(FileNotFoundError, ProcessLookupError, PermissionError)
        with gone_or_closed, nsfs.opened(path, netns) as fd:
            self._probes.request(LIST_NETNS, fd, filters)
            return self.life(netns)
        return None

    def list_by_number(self, filter_number: int, netns: int) -> bool:
        """For one that cannot be opened: the first that is seen with the number. False if the
        map is full."""
        entry = self._table.get(netns) or self._table.value()
        entry.filters |= 1 << filter_number
        return self._table.store(netns, entry)
