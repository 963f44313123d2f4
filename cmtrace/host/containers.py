"""Which network namespace is a container's own."""

from cmtrace.host import processes
from cmtrace.host.cgroups import Tree


def hosts_namespaces() -> set[int | None]:
    return {processes.netns(1), processes.netns("self")}


def netns_of(tree: Tree, path: str) -> tuple[int, int] | None:
    """The namespace of a container's cgroup, and a process in it. None if it has no process, or
    shares the namespace of the host or of its runtime, as every container does at first."""
    for pid in tree.members(path)[:1]:
        netns, process = processes.netns(pid), processes.describe(pid)
        if not (netns and process) or netns in hosts_namespaces():
            return None
        parent = process.parent
        if netns != processes.netns(parent) or tree.of_process(parent) == path:
            return netns, pid
    return None
