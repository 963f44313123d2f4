"""Turns the kernel's struct owner into the fields of events."""

import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from cmtrace.host import cgroups, processes
from cmtrace.loader.btf import Btf
from cmtrace.loader.maps import Map
from cmtrace.model import containers
from cmtrace.model.memo import Memo
from cmtrace.model.text import decode_name
from cmtrace.session.lineages import Lineages

_REWALK_S = 1


class Owner(NamedTuple):
    pid: int | None = None
    comm: str | None = None
    uid: int | None = None
    cgroup: str | None = None
    container: str | None = None
    pod_uid: str | None = None


class Owners:
    """Each owner is given as the bytes of a struct owner, by which `named` is indexed too."""

    def __init__(
        self, types: Btf, maps: Mapping[str, Map], paths: cgroups.Paths, lineages: Lineages | None
    ) -> None:
        """Only a recording has `lineages`."""
        self._struct, self.flags = types.struct("owner"), types.enum("owner_flag")
        self._maps, self._paths, self._lineages = maps, paths, lineages
        self._cgroups: dict[int, str] = {}
        self._walked = -float("inf")
        self.named = Memo(self._name)

    def fields(self, raw: bytes) -> dict[str, object]:
        owner = self.named[raw]
        if not (self._lineages and owner.pid):
            return owner._asdict()
        return owner._asdict() | self._lineages.fields[self._struct.from_buffer_copy(raw).pid]

    def wanted(self, raw: bytes) -> bool:
        """Whether it passed the kernel's owner filters."""
        return bool(raw[self._struct.flags.offset] & self.flags["WANTED"])

    def pid_of(self, process_id: int) -> int:
        """In a recording, the programs give a pid with its life."""
        return self._lineages.pid_of(process_id) if self._lineages else process_id

    def of_process(self, process: processes.Process) -> Any:
        """The struct owner of a process that is older than the tracer."""
        pid = self._lineages.id_of(process.pid) if self._lineages else process.pid
        owner = self._struct(pid=pid, flags=self.flags["PROCESS"])
        owner.uid = processes.status_number(process.pid, "Uid") or 0
        owner.cgroup = cgroups.id_of(self._paths.of_process(process.pid)) or 0
        owner.comm = type(owner.comm).from_buffer_copy(process.comm.ljust(15, b"\0"))
        return owner

    def _name(self, raw: bytes) -> Owner:
        owner = self._struct.from_buffer_copy(raw)
        comm = decode_name(bytes(owner.comm)) if owner.flags else None
        if not owner.flags & self.flags["PROCESS"]:
            return Owner(comm=comm)
        pid = self.pid_of(owner.pid)
        cgroup = self._cgroup_path(owner.cgroup, pid)
        return Owner(pid or None, comm, owner.uid, cgroup, *containers.identify(cgroup))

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
