"""Reads a BPF ring in batches, with no callback or system call for each record."""

import mmap
import threading
from collections import deque
from itertools import pairwise

from cmtrace.loader.maps import Map

HEADER_BYTES = 8
#: The events of a batch are gone through several times, so they should fit the CPU's cache.
BATCH_RECORDS = 256
#: A header is the record's bare length once that is complete. Until then it has this bit.
_BUSY = 1 << 31

_lock = threading.Lock()


def _fence() -> None:
    """Python has no memory barrier, but a release and then an acquire make one, on arm64 too."""
    with _lock:
        pass
    with _lock:
        pass


class Ring:
    """Its records may differ in length, up to a page, and each is a multiple of 8 bytes."""

    def __init__(self, ring: Map) -> None:
        self.fd = ring.fd
        self._size = ring.capacity
        page = mmap.PAGESIZE
        self._consumer = mmap.mmap(ring.fd, page)
        # The kernel repeats the data after its end. One page of that covers a record that wraps.
        self._producer = mmap.mmap(ring.fd, self._size + 2 * page, prot=mmap.PROT_READ, offset=page)
        self._consumed = memoryview(self._consumer).cast("Q")
        self._produced = memoryview(self._producer).cast("Q")
        self._words = memoryview(self._producer).cast("I")
        self._read_to: int = self._consumed[0]
        #: Batches that are out of the ring and not yet read, each with the position after it.
        self._backlog: deque[tuple[list[bytes], int]] = deque()

    def produced(self) -> int:
        return self._produced[0]

    def consumed(self) -> int:
        """The position up to which read() has given the records."""
        return self._read_to

    def crowded(self) -> bool:
        """Whether it is past the mark at which wake_flag() in bpf/session.h wakes the reader."""
        return self.produced() - self.consumed() >= self._size // 8

    def read(self) -> list[bytes]:
        """The next records, as far as they are complete.

        Copying is far quicker than decoding, so up to another ring's worth of a burst waits here.
        """
        while not self._backlog or self._needs_emptying():
            if not (records := self._take()):
                break
            self._backlog.append((records, self._consumed[0]))
        if not self._backlog:
            return []
        records, self._read_to = self._backlog.popleft()
        return records

    def close(self) -> None:
        for view in (self._consumed, self._produced, self._words):
            view.release()
        self._consumer.close()
        self._producer.close()

    def _needs_emptying(self) -> bool:
        taken_to = self._consumed[0]
        has_room = taken_to - self._read_to < self._size
        return has_room and self.produced() - taken_to >= self._size // 8

    def _take(self) -> list[bytes]:
        position, words, data = self._consumed[0], self._words, self._producer
        at = first = mmap.PAGESIZE + position % self._size
        end = min(first + self.produced() - position, mmap.PAGESIZE + self._size)
        _fence()

        ends = [at]
        for _ in range(BATCH_RECORDS):
            if at >= end or (length := words[at >> 2]) >= _BUSY:
                break
            ends.append(at := at + HEADER_BYTES + length)
        _fence()

        records = [data[start + HEADER_BYTES : stop] for start, stop in pairwise(ends)]
        _fence()
        self._consumed[0] = position + at - first
        return records
