"""How much of each of the kernel's limits is used. A figure that cannot be read is 0."""

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cmtrace.host import processes, procnet
from cmtrace.model.addresses import is_loopback

PAGE_BYTES = mmap.PAGESIZE
_ALWAYS, _ON_LOOPBACK = 1, 2


class Ports(NamedTuple):
    #: net.ipv4.ip_local_port_range and tcp_tw_reuse.
    span: range
    tw_reuse: int | None

    def reuses_time_wait(self, address: str) -> bool:
        return self.tw_reuse == _ALWAYS or (self.tw_reuse == _ON_LOOPBACK and is_loopback(address))


def _numbers(setting: str) -> list[int]:
    return [int(word) for word in Path("/proc/sys/net", setting).read_text().split()]


def ports() -> Ports:
    """Of the calling thread's namespace."""
    lowest, highest = _numbers("ipv4/ip_local_port_range")
    return Ports(range(lowest, highest + 1), procnet.setting("ipv4/tcp_tw_reuse"))


def conntrack() -> tuple[int, int]:
    """The entries of the calling thread's namespace, and the most that it may have."""
    used, limit = (procnet.setting(f"netfilter/nf_conntrack_{name}") for name in ("count", "max"))
    return used or 0, limit or 0


def descriptors(pid: int) -> tuple[int, int]:
    """How many the process has open, and its soft limit."""
    if limit := re.search(rb"Max open files +(\d+)", processes.read(pid, "limits")):
        with suppress(OSError):
            return len(os.listdir(f"/proc/{pid}/fd")), int(limit[1])  # noqa: PTH208 - far faster
    return 0, 0


def tcp_memory() -> tuple[int, int]:
    """The pages in use, and those at which pressure begins. Only the host's namespace has that."""
    if used := re.search(rb"TCP:.* mem (\d+)", processes.read("self", "net/sockstat")):
        with suppress(OSError):
            return int(used[1]), _numbers("ipv4/tcp_mem")[1]
    return 0, 0
