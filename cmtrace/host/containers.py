"""Which containers run on this host, and in which network namespaces."""

from collections import defaultdict
from collections.abc import Iterable

from cmtrace.host import cgroups, processes
from cmtrace.model.containers import container_ids


def members_by_netns(paths: Iterable[str]) -> dict[int, list[tuple[str, int]]]:
    """Each of these cgroups with a process of its own. The host's namespace is no container's."""
    found = defaultdict(list)
    hosts = {None, processes.netns(1), processes.netns("self")}
    for path in paths:
        for pid in cgroups.members(path)[:1]:
            if (netns := processes.netns(pid)) not in hosts:
                found[netns or 0].append((path, pid))
    return found


def by_netns() -> dict[int, tuple[str, ...]]:
    """The ids of the containers in each namespace."""
    members = members_by_netns(path for _, path in cgroups.walk() if container_ids(path))
    return {
        netns: tuple(sorted({name for path, _ in found for name in container_ids(path)}))
        for netns, found in members.items()
    }
