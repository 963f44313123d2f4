"""Merges streams of events by time."""

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter

from cmtrace.events import Event

Stream = Iterator[list[Event]]
_TIME = attrgetter("time")
#: The pool is sorted once one part in this many is new, so sorting costs each event a few turns.
_NEW_PART = 4


def merged(streams: Sequence[Stream], starts: Sequence[str]) -> Stream:
    """A stream is first read when its start comes, so a long series has few open at once."""
    if len(streams) == 1:
        yield from streams[0]
        return
    # Each stream's latest time so far. The events up to the earliest of these are all in the pool.
    order = sorted(range(len(streams)), key=starts.__getitem__)
    heap = [(starts[index], rank, streams[index]) for rank, index in enumerate(order)]
    pool: list[Event] = []
    new = 0
    while heap:
        horizon, rank, stream = heap[0]
        if new * _NEW_PART >= len(pool):
            pool.sort(key=_TIME)
            new = 0
            if end := bisect_right(pool, horizon, key=_TIME):
                due, pool = pool[:end], pool[end:]
                yield due
        if events := next(stream, None):
            pool += events
            new += len(events)
            heapq.heapreplace(heap, (max(map(_TIME, events)), rank, stream))
        else:
            heapq.heappop(heap)
    if pool:
        yield sorted(pool, key=_TIME)
