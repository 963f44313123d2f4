"""Reads a BPF ring of equal records in batches, with no callback or system call per record."""

import mmap
import threading

from cmtrace.kernel.maps import Map

HEADER_BYTES = 8
#: Bounds the memory that one batch of events takes.
BATCH_RECORDS = 1024

_lock = threading.Lock()


def _fence() -> None:
    """Python has no memory barrier, but a release and then an acquire make one, on arm64 too."""
    with _lock:
        pass
    with _lock:
        pass


class Ring:
    def __init__(self, ring: Map, record_bytes: int) -> None:
        self.fd = ring.fd
        #: From one record to the next, in what read() gives.
        self.stride = HEADER_BYTES + -(-record_bytes // 8) * 8
        self._record_bytes = record_bytes
        self._size = ring.capacity
        page = mmap.PAGESIZE
        self._consumer = mmap.mmap(ring.fd, page)
        # The kernel repeats the data after its end. One page of that covers a record that wraps.
        self._producer = mmap.mmap(ring.fd, self._size + 2 * page, prot=mmap.PROT_READ, offset=page)
        self._consumed = memoryview(self._consumer).cast("Q")
        self._produced = memoryview(self._producer).cast("Q")
        self._words = memoryview(self._producer).cast("I")

    def produced(self) -> int:
        return self._produced[0]

    def consumed(self) -> int:
        return self._consumed[0]

    def crowded(self) -> bool:
        """Whether it is past the mark at which submit() in bpf/session.h wakes the reader."""
        return self.produced() - self.consumed() >= self._size // 8

    def read(self) -> bytes:
        """The next records, end to end, each followed by padding up to the stride."""
        position = self._consumed[0]
        offset = position % self._size
        before_wrap = -(-(self._size - offset) // self.stride)
        count = min((self.produced() - position) // self.stride, before_wrap, BATCH_RECORDS)
        start = mmap.PAGESIZE + offset
        _fence()

        # A header is the bare length once its record is complete; until then it has a busy bit.
        headers = self._words[start // 4 : (start + count * self.stride) // 4 : self.stride // 4]
        lengths = headers.tolist()
        if lengths.count(self._record_bytes) != count:
            count = next(n for n, length in enumerate(lengths) if length != self._record_bytes)
        _fence()

        start += HEADER_BYTES
        records = self._producer[start : start + count * self.stride]
        _fence()
        self._consumed[0] = position + count * self.stride
        return records

    def close(self) -> None:
        for view in (self._consumed, self._produced, self._words):
            view.release()
        self._consumer.close()
        self._producer.close()
