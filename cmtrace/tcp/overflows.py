"""Tells a listener's overflows from its other drops, for the table of queues.

A listener's counter also has the stray packets that it discards, such as a health check's reset.
Its namespace counts overflows alone, but not by listener. So that count caps the listeners'.
"""

from collections.abc import Sequence
from typing import Any

from cmtrace.tcp.listeners import Listener
from cmtrace.tcp.watched import Watched


def _is_full(figures: Any) -> bool:
    return bool(figures.queue_depth > figures.queue_limit)


class Overflows:
    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        #: Each listener's counter as last read, by inode.
        self._drops: dict[int, int] = {}
        #: The listeners that have not been read since they were found.
        self._unread: set[int] = set()
        #: By namespace: its count as last read, and how much of that no listener had yet shown.
        self._counts: dict[int, tuple[int, int]] = {}

    def follow(self, listener: Listener) -> None:
        """Call it for each listener that is open, opens or closes."""
        inode, netns = listener.inode, listener.netns
        if listener.closed_ns:
            self._drops.pop(inode, None)
            self._unread.discard(inode)
            if netns not in self._watched.by_netns:
                self._counts.pop(netns, None)
        elif inode not in self._drops:
            self._drops[inode] = listener.entry.drops
            self._unread.add(inode)
            if netns not in self._counts and (counters := self._watched.counters(netns)):
                self._counts[netns] = counters[0], 0

    def among(self, netns: int, queues: Sequence[tuple[Listener, Any]]) -> dict[int, int]:
        """The new overflows by inode, from listeners' figures that have just been read."""
        dropping = []
        for listener, figures in queues:
            if (drops := figures.drops - self._drops[listener.inode]) > 0:
                dropping.append((_is_full(figures), drops, listener.inode))
            self._drops[listener.inode] = figures.drops
        found = self._share(netns, dropping) if dropping else {}
        self._unread.difference_update(listener.inode for listener, _ in queues)
        return found

    def _share(self, netns: int, dropping: list[tuple[bool, int, int]]) -> dict[int, int]:
        counters = self._watched.counters(netns)
        if not counters:  # only a queue that is still full shows why
            return {inode: drops for full, drops, inode in dropping if full}
        before, unclaimed = self._counts.get(netns, (counters[0], 0))
        fresh = max(counters[0] - before, 0)
        allowed, found = fresh + unclaimed, {}
        for full, drops, inode in sorted(dropping, reverse=True):
            # It may have overflowed before the namespace's count was first read.
            limit = counters[0] if full and inode in self._unread else allowed
            found[inode] = min(drops, limit)
            allowed = max(allowed - found[inode], 0)
        # Only a full queue can have overflowed between the two readings.
        still_full = any(full for full, _, _ in dropping)
        self._counts[netns] = counters[0], min(allowed, fresh) if still_full else 0
        return found
