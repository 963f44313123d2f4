"""Which of the filters' values name nothing on this host now."""

from collections.abc import Iterator
from pathlib import Path

from cmtrace.events import Event, make
from cmtrace.host import processes
from cmtrace.model.filters import Filters
from cmtrace.model.text import decode_name
from cmtrace.model.unmatched import Unmatched
from cmtrace.session.cgroup_names import CgroupNames


def _processes() -> Iterator[Event]:
    for pid in processes.pids():
        comm = decode_name(processes.read(pid, "comm").removesuffix(b"\n")[:15])
        yield make(Event, comm=comm)


def _modules(names: tuple[bytes, ...]) -> Iterator[Event]:
    """--comm names the kernel's own sockets by their module."""
    modules = {"kernel", *(each.name[:15] for each in Path("/sys/module").glob("*"))}
    return (make(Event, comm=name) for name in map(decode_name, names) if name in modules)


def find(filters: Filters, cgroups: CgroupNames) -> list[str]:
    """A sentence for each."""
    if filters.pid and filters.events:  # what a traced command will run has yet to start
        return []
    unmatched = Unmatched(filters)
    if filters.comm:
        unmatched.see([*_processes(), *_modules(filters.comm)])
    if filters.uid:
        uids = {processes.status_number(pid, "Uid") for pid in processes.pids()}
        unmatched.see([make(Event, uid=uid) for uid in uids])
    if unmatched.awaits("cgroup", "container", "pod", "unit"):
        paths = {path for tree, _, path in cgroups.walk() if tree.members(path)}
        unmatched.see([make(Event, **cgroups.at(path)._asdict()) for path in paths])
    return list(unmatched.sentences(recorded=False))
