"""The trees of cgroups. The kernel knows a cgroup by its id, which is its directory's inode."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cmtrace.host import processes

ROOT_ID = 1
NONE_MOUNTED = "neither cgroup2 nor cgroup v1's pids controller is mounted"
MOUNT_ONE = "mount cgroup2, or in a container the host's /sys/fs/cgroup"
#: Of cgroup v1's many trees, the one that is read. Runtimes and systemd all use it.
_V1_CONTROLLER = "pids"
_INITIAL_NAMESPACE = 0xEFFFFFFB
_HALF_BITS = 32
_LOW_HALF = (1 << _HALF_BITS) - 1


class _Mount(NamedTuple):
    #: The cgroup at its top, as /proc/PID/cgroup would name it.
    top: str
    point: str


@cache
def _mounts() -> dict[str, _Mount]:
    """By "cgroup2", and by each controller of cgroup v1."""
    found: dict[str, _Mount] = {}
    for line in os.fsdecode(processes.read("self", "mountinfo")).split("\n"):
        place, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2]
        for name in {"cgroup2": [kind], "cgroup": options.split(",")}.get(kind, ()):
            mount = _Mount(*place.split(" ")[3:5])
            # A later mount at the same place hides an earlier one.
            if found.get(name, mount).point == mount.point:
                found[name] = mount
    return found


@cache
def v1_hierarchy() -> int:
    """The number of the tree of cgroup v1 that is read, or 0 if it is not mounted."""
    for line in os.fsdecode(processes.read("self", "cgroup")).split("\n"):
        number, _, rest = line.partition(":")
        if _V1_CONTROLLER in rest.partition(":")[0].split(",") and _V1_CONTROLLER in _mounts():
            return int(number)
    return 0


def in_private_namespace() -> bool:
    namespace = Path("/proc/self/ns/cgroup")
    return namespace.exists() and namespace.stat().st_ino != _INITIAL_NAMESPACE


class Tree:
    """Our paths start at the top of the mount, as the user sees it. A tracepoint's start at the
    host's root, and those in /proc at our cgroup namespace's. In a container all three differ."""

    def __init__(self, hierarchy: int = 0) -> None:
        """Hierarchy 0 is cgroup2."""
        self.hierarchy = hierarchy
        self._mount = _mounts().get(_V1_CONTROLLER if hierarchy else "cgroup2")
        self.point = self._mount.point if self._mount else None
        self._namespace = "/"

    def __str__(self) -> str:
        return f"{'cgroup v1' if self.hierarchy else 'cgroup2'} at {self.point}"

    def anchor(self, own_on_host: str) -> None:
        """Finds our namespace's root, from the host's path of the calling thread's cgroup."""
        own = processes.cgroup_path("thread-self", self.hierarchy) or "/"
        self._namespace = own_on_host.removesuffix(own.rstrip("/")) or "/"

    def to_host(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._top(), path[1:]))

    def from_host(self, path: str) -> str:
        """One outside the mount starts with /.., as in /proc."""
        relative = posixpath.relpath(path, self._top())
        return "/" if relative == "." else f"/{relative}"

    def of_process(self, pid: int) -> str | None:
        path = processes.cgroup_path(pid, self.hierarchy)
        return path and self.from_host(posixpath.join(self._namespace, path[1:]))

    def is_whole(self) -> bool:
        return self._id_of("/") == ROOT_ID

    def key_of(self, path: str | None) -> int:
        """What the programs know it by, as cgroup_key() in bpf/owners.h gives; 0 if it is gone."""
        number = self._id_of(path)
        return self.key_in(number << _HALF_BITS if self.hierarchy else number)

    def key_in(self, keys: int) -> int:
        """This tree's part of an owner's `cgroup`."""
        if self.hierarchy:
            return keys & _LOW_HALF << _HALF_BITS
        return keys & _LOW_HALF if v1_hierarchy() else keys

    def walk(self, path: str = "/") -> Iterator[tuple[int, str]]:
        """The key and path of a cgroup and of all below it."""
        due = [path]
        while due:
            if key := self.key_of(path := due.pop()):
                yield key, path
                with suppress(OSError), os.scandir(f"{self.point}{path}") as entries:
                    due += [f"{path.rstrip('/')}/{each.name}" for each in entries if each.is_dir()]

    def members(self, path: str) -> list[int]:
        try:
            return [
                int(pid) for pid in Path(f"{self.point}{path}/cgroup.procs").read_text().split()
            ]
        except OSError:
            return []

    def _id_of(self, path: str | None) -> int:
        if not self.point or not path or ".." in path.split("/"):
            return 0
        try:
            return os.stat(f"{self.point}{path}/").st_ino  # noqa: PTH116 - a Path for each is slow
        except OSError, ValueError:
            return 0

    def _top(self) -> str:
        return posixpath.join(self._namespace, self._mount.top[1:] if self._mount else "")


def trees() -> list[Tree]:
    """That of cgroup2 comes first, even if it is not mounted, as tracepoints give its new paths."""
    return [Tree(), Tree(v1_hierarchy())] if v1_hierarchy() else [Tree()]


def mounted() -> list[Tree]:
    return [tree for tree in trees() if tree.point]
