"""The monotonic clock as the kernel's programs read it, whatever our time namespace."""

import time
from functools import cache

from cmtrace.events import NS_PER_S
from cmtrace.host import processes


@cache
def _namespace_offset_ns() -> int:
    for line in processes.read("self", "timens_offsets").splitlines():
        clock, seconds, nanoseconds = line.split()
        if clock == b"monotonic":
            return int(seconds) * NS_PER_S + int(nanoseconds)
    return 0


def kernel_ns() -> int:
    return time.monotonic_ns() - _namespace_offset_ns()
