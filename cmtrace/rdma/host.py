"""Names what hook records only point to: owners, kernel modules, interfaces and GIDs."""

import socket
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol

from cmtrace.host import processes, rdma_ids, rdma_ports, routes, sock_diag
from cmtrace.host.namespaces import Namespaces
from cmtrace.host.rdma_ports import Gid
from cmtrace.host.recent import Recent
from cmtrace.model.memo import Memo
from cmtrace.model.text import decode_name
from cmtrace.rdma.end import End
from cmtrace.session.owners import Owner, Owners, described

_SYMBOLS = Path("/proc/kallsyms")


class Host(Protocol):
    """What a follower asks about the host that it traces."""

    def identify(self, owner: bytes) -> tuple[int | None, str | None]: ...
    def name_owner(self, end: End) -> str: ...
    def module_at(self, address: int) -> str | None: ...
    def netdev_of(self, device: str, port_number: int) -> str | None: ...
    def gids(self, device: str | None, port_number: int) -> list[Gid]: ...
    def interface(self, end: End, ifindex: int) -> str | None: ...
    def way_to(self, end: End) -> str | None: ...
    def tcp_listener(self, port: int) -> str | None: ...
    def cannot_send(self, end: End) -> bool: ...


def _module_at(address: int) -> str | None:
    """None for a function that is built in, and where the kernel hides its addresses."""
    wanted = b"%016x " % address
    with suppress(OSError), _SYMBOLS.open("rb") as symbols:
        for line in symbols:
            if line.startswith(wanted):
                return line.partition(b"\t[")[2].rstrip(b"]\n").decode() or None
    return None


class LiveHost:
    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._modules = Memo(_module_at)
        self._netdevs: Memo[tuple[str, int], str | None]
        self._netdevs = Memo(lambda port: rdma_ports.netdev_of(*port))
        self._recent = Recent()

    @cached_property
    def _namespaces(self) -> Namespaces:
        return Namespaces()

    def refresh(self) -> None:
        self._netdevs.clear()
        self._recent = Recent()

    def identify(self, owner: bytes) -> tuple[int | None, str | None]:
        """Its pid, and its module if it is the kernel's."""
        named = self._owners.named[owner]
        return named.pid, named.comm if named.uid is None else None

    def name_owner(self, end: End) -> str:
        return described(self._owners.named[end.owner] if end.owner else Owner(comm=end.module))

    def holder(self, pid: int | None) -> tuple[bytes | None, int | None]:
        """The struct owner of a process, and its namespace, which stands for that of its ids."""
        if pid and (process := processes.describe(pid)):
            return bytes(self._owners.of_process(process)), processes.netns(pid)
        return None, None

    def module_at(self, address: int) -> str | None:
        return self._modules[address]

    def netdev_of(self, device: str, port_number: int) -> str | None:
        return self._netdevs[device, port_number]

    def gids(self, device: str | None, port_number: int) -> list[Gid]:
        port = device or "", port_number
        return self._recent.get(port, lambda: rdma_ports.gids(*port))

    def interface(self, end: End, ifindex: int) -> str | None:
        def ask() -> str | None:
            return self._namespaces.inside(end.netns or 0, lambda: socket.if_indextoname(ifindex))

        return self._recent.get((end.netns, ifindex), ask)

    def way_to(self, end: End) -> str | None:
        """The interface by which the peer is reached when no source address is chosen."""

        def route() -> int | None:
            found = routes.get(end.raddr or "")
            return found.ifindex if found.type == "unicast" else None

        def ask() -> str | None:
            ifindex = self._namespaces.inside(end.netns or 0, route)
            return self.interface(end, ifindex) if ifindex else None

        return self._recent.get(("route", end.netns, end.raddr), ask) if end.raddr else None

    def tcp_listener(self, port: int) -> str | None:
        """Its owner, or "" if that is not found. None if the tracer's namespace has none."""

        def ask() -> str | None:
            with suppress(OSError):
                if inodes := [each.inode for each in sock_diag.listening([port])]:
                    found = processes.owners_of(inodes, processes.netns("thread-self") or 0)
                    owners = (
                        self._owners.of_pid(p.pid, decode_name(p.comm)) for p in found.values()
                    )
                    return next(map(described, owners), "")
            return None

        return self._recent.get(("tcp", port), ask)

    def cannot_send(self, end: End) -> bool:
        """Whether its port's queue pair for CM messages is in the error state."""
        port = end.device or "", end.device_port or 1

        def ask() -> bool:
            with suppress(OSError):
                return rdma_ids.management_state(*port) == "ERR"
            return False

        return self._recent.get(("QP 1", port), ask)
