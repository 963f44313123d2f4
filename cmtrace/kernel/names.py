"""Turns the kernel's owners, addresses and clock into the fields of events."""

import os
import socket
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from cmtrace import containers
from cmtrace.events import format_time
from cmtrace.kernel import cgroups, processes
from cmtrace.kernel.btf import CType
from cmtrace.kernel.maps import Map
from cmtrace.memo import Memo
from cmtrace.text import decode_name

OWNER_PROCESS, OWNER_KERNEL, OWNER_WANTED = 1, 2, 4
IPV4_MAPPED = bytes(10) + b"\xff\xff"
UNKNOWN_ADDRESS = b"\xff" * 16
_CLOCK_STEP_NS = 1_000_000
_REWALK_S = 1


class Owner(NamedTuple):
    pid: int | None = None
    comm: str | None = None
    uid: int | None = None
    cgroup: str | None = None
    container: str | None = None
    pod_uid: str | None = None


def address_text(raw: bytes) -> str | None:
    if raw.startswith(IPV4_MAPPED):
        return socket.inet_ntop(socket.AF_INET, raw[12:])
    return None if raw == UNKNOWN_ADDRESS else socket.inet_ntop(socket.AF_INET6, raw)


class Clock:
    """The programs read the monotonic clock; events show the wall's."""

    def __init__(self) -> None:
        self.offset_ns = 0
        self.follow_steps()

    def follow_steps(self) -> None:
        before, wall, after = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
        disturbed = after - before > _CLOCK_STEP_NS / 10
        if not self.offset_ns or (
            not disturbed and abs(wall - after - self.offset_ns) > _CLOCK_STEP_NS
        ):
            self.offset_ns = wall - after

    def text(self, monotonic_ns: int) -> str:
        return format_time(monotonic_ns + self.offset_ns)

    def now(self) -> str:
        return self.text(time.monotonic_ns())


class Owners:
    """`named` and `ancestors` are indexed by the bytes of a struct owner."""

    def __init__(self, struct_owner: CType, maps: Mapping[str, Map], paths: cgroups.Paths) -> None:
        self._paths = paths
        self._struct = struct_owner
        self._maps = maps
        self._cgroups: dict[int, str] = {}
        self._walked = -float("inf")
        self.named = Memo(self._name)
        self.ancestors = Memo(self._ancestors)

    def of_process(self, process: processes.Process) -> Any:
        """The struct owner of a process that is older than the tracer."""
        owner = self._struct(pid=process.pid, flags=OWNER_PROCESS)
        owner.uid = processes.status_number(process.pid, "Uid") or 0
        owner.cgroup = cgroups.id_of(self._paths.of_process(process.pid)) or 0
        owner.comm = type(owner.comm).from_buffer_copy(process.comm.ljust(15, b"\0"))
        return owner

    def _name(self, raw: bytes) -> Owner:
        owner = self._struct.from_buffer_copy(raw)
        comm = decode_name(bytes(owner.comm)) if owner.flags else None
        if not owner.flags & OWNER_PROCESS:
            return Owner(comm=comm)
        cgroup = self._cgroup_path(owner.cgroup, owner.pid)
        return Owner(owner.pid or None, comm, owner.uid, cgroup, *containers.identify(cgroup))

    def _ancestors(self, raw: bytes) -> tuple[int, ...]:
        pid = self._struct.from_buffer_copy(raw).pid
        if lineage := self._maps["lineages"].get(pid):
            return tuple(filter(None, lineage.pids))
        return processes.ancestors(pid)

    def _cgroup_path(self, number: int, pid: int) -> str | None:
        if recent := self._maps["cgroup_paths"].get(number):
            return self._paths.from_host(decode_name(bytes(recent)))
        if number and number not in self._cgroups:
            if (path := self._paths.of_process(pid)) and cgroups.id_of(path) == number:
                return decode_name(os.fsencode(path))
            if time.monotonic() - self._walked > _REWALK_S:
                self._cgroups = {n: decode_name(os.fsencode(path)) for n, path in cgroups.walk()}
                self._walked = time.monotonic()
        return self._cgroups.get(number)
