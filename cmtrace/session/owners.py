"""Turns the kernel's struct owner into the fields of events."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cmtrace.host import processes
from cmtrace.loader.btf import Btf
from cmtrace.model.memo import Memo
from cmtrace.model.text import decode_name, process
from cmtrace.session.cgroup_names import Cgroup, CgroupNames
from cmtrace.session.lineages import Lineages

_MOST_REMEMBERED = 4096


class Owner(NamedTuple):
    pid: int | None = None
    comm: str | None = None
    uid: int | None = None
    cgroup: str | None = None
    container: str | None = None
    pod_uid: str | None = None
    container_name: str | None = None
    pod: str | None = None
    pod_namespace: str | None = None
    unit: str | None = None


def pod_or_container(named: Owner | Cgroup) -> str | None:
    """For a sentence."""
    if named.pod:
        return (
            f"pod {named.pod_namespace}/{named.pod}" if named.pod_namespace else f"pod {named.pod}"
        )
    return named.container_name and f"container {named.container_name}"


def described(owner: Owner) -> str:
    """Such as "nginx, pid 812, in container web"."""
    place = pod_or_container(owner)
    return process(owner.comm, owner.pid) + (f", in {place}" if place else "")


class Owners:
    """Each owner is given as the bytes of a struct owner, by which `named` is indexed too."""

    def __init__(self, types: Btf, cgroups: CgroupNames, lineages: Lineages | None) -> None:
        """Only a recording has `lineages`."""
        self._struct, self.flags = types.struct("owner"), types.enum("owner_flag")
        self._cgroups, self._lineages = cgroups, lineages
        self.named = Memo(self._name)
        #: What the filters make of an owner that the programs wanted, or that is not known.
        self.confirm: Callable[[Owner], bool] = lambda owner: True
        #: The keys of the cgroups in which each pid and name was last seen.
        self._last_seen: dict[tuple[int, str | None], int] = {}
        self.on_rename(self.named.clear)

    def on_rename(self, forget: Callable[[], None]) -> None:
        """For whoever keeps names: it is called when a container has been renamed."""
        self._cgroups.on_rename.append(lambda path: forget())

    def fields(self, raw: bytes) -> dict[str, object]:
        owner = self.named[raw]
        if not (self._lineages and owner.pid):
            return owner._asdict()
        return owner._asdict() | self._lineages.fields[self._struct.from_buffer_copy(raw).pid]

    def wanted(self, raw: bytes) -> bool:
        """Whether it passes the filters on owners."""
        flags = raw[self._struct.flags.offset]
        return bool(flags & self.flags["WANTED"] or not flags) and self.confirm(self.named[raw])

    def pid_of(self, process_id: int) -> int:
        """In a recording, the programs give a pid with its life."""
        return self._lineages.pid_of(process_id) if self._lineages else process_id

    def of_process(self, process: processes.Process) -> Any:
        """The struct owner of a process that is older than the tracer."""
        pid = self._lineages.id_of(process.pid) if self._lineages else process.pid
        owner = self._struct(pid=pid, flags=self.flags["PROCESS"])
        owner.uid = processes.status_number(process.pid, "Uid") or 0
        owner.cgroup = self._cgroups.keys_of(process.pid)
        owner.comm = type(owner.comm).from_buffer_copy(process.comm.ljust(15, b"\0"))
        return owner

    def of_pid(self, pid: int, comm: str | None) -> Owner:
        """For a sentence: a process with its container's names, also if it has just gone."""
        found = processes.describe(pid)
        # One that is exiting has no namespace, and has left its cgroups.
        if found and decode_name(found.comm) == comm and processes.netns(pid):
            keys = self._cgroups.keys_of(pid)
        else:
            keys = self._last_seen.get((pid, comm), 0)
        return Owner(pid, comm, None, *self._cgroups.of_keys(keys, pid))

    def _name(self, raw: bytes) -> Owner:
        owner = self._struct.from_buffer_copy(raw)
        comm = decode_name(bytes(owner.comm)) if owner.flags else None
        if not owner.flags & self.flags["PROCESS"]:
            return Owner(comm=comm)
        pid = self.pid_of(owner.pid)
        cgroup = self._cgroups.of_keys(owner.cgroup, pid)
        if cgroup.container:
            if len(self._last_seen) >= _MOST_REMEMBERED:
                self._last_seen.clear()
            self._last_seen[pid, comm] = owner.cgroup
        return Owner(pid or None, comm, owner.uid, *cgroup)
