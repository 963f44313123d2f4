"""The settings and tables in /proc of the calling thread's network namespace."""

import os
import time
from collections.abc import Iterator

_TABLE_S = 0.05


def setting(name: str) -> int | None:
    """Such as "ipv4/ip_forward". None if this kernel lacks it, or its module is not loaded."""
    try:
        fd = os.open(f"/proc/sys/net/{name}", os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        return int(os.read(fd, 32))
    finally:
        os.close(fd)


def table(name: str) -> Iterator[str]:
    """Its lines. One that is too long to read ends in a TimeoutError."""
    deadline = time.thread_time() + _TABLE_S
    with open(f"/proc/thread-self/net/{name}", encoding="latin-1") as file:  # noqa: PTH123
        while lines := file.readlines(1 << 14):
            yield from lines
            if time.thread_time() > deadline:
                raise TimeoutError(f"{name} is too long")
