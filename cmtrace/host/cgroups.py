"""The cgroup2 tree. The kernel knows a cgroup by its id, which is its directory's inode."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cmtrace.host import processes

ROOT_ID = 1
ONLY_V1 = "cgroup2 is not mounted, and cgroup v1 is not read"
MOUNT_V2 = "mount cgroup2, or boot with systemd.unified_cgroup_hierarchy=1"
_INITIAL_NAMESPACE = 0xEFFFFFFB


class _Mount(NamedTuple):
    #: The cgroup at its top, as /proc/PID/cgroup would name it.
    top: str
    point: str


@cache
def _mount() -> _Mount | None:
    lines = os.fsdecode(processes.read("self", "mountinfo")).splitlines()
    mounts = [_Mount(*line.split()[3:5]) for line in lines if " - cgroup2 " in line]
    # A later mount at the same place hides an earlier one.
    return next((each for each in reversed(mounts) if each.point == mounts[0].point), None)


def mount_point() -> str | None:
    mount = _mount()
    return mount.point if mount else None


def in_private_namespace() -> bool:
    namespace = Path("/proc/self/ns/cgroup")
    return namespace.exists() and namespace.stat().st_ino != _INITIAL_NAMESPACE


class Paths:
    """Our paths start at the top of the mount, as the user sees it. A tracepoint's start at the
    host's root, and those in /proc at our cgroup namespace's. In a container all three differ."""

    def __init__(self) -> None:
        self._namespace = "/"

    def anchor(self, own_on_host: str) -> None:
        """Finds our namespace's root, from the host's path of the calling thread's cgroup."""
        own = processes.cgroup_path("thread-self") or "/"
        self._namespace = own_on_host.removesuffix(own.rstrip("/")) or "/"

    def to_host(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._top(), path[1:]))

    def from_host(self, path: str) -> str:
        """One outside the mount starts with /.., as in /proc."""
        relative = posixpath.relpath(path, self._top())
        return "/" if relative == "." else f"/{relative}"

    def of_process(self, pid: int) -> str | None:
        path = processes.cgroup_path(pid)
        return path and self.from_host(posixpath.join(self._namespace, path[1:]))

    def _top(self) -> str:
        mount = _mount()
        return posixpath.join(self._namespace, mount.top[1:] if mount else "")


def id_of(path: str | None) -> int | None:
    root = mount_point()
    if not root or not path or ".." in path.split("/"):
        return None
    try:
        return Path(f"{root}{path}/").stat().st_ino
    except (OSError, ValueError):
        return None


def walk(path: str = "/") -> Iterator[tuple[int, str]]:
    """The id and path of a cgroup and of all below it."""
    if (number := id_of(path)) is None:
        return
    yield number, path
    with suppress(OSError), os.scandir(f"{mount_point()}{path}") as entries:
        for entry in entries:
            if entry.is_dir():
                yield from walk(f"{path.rstrip('/')}/{entry.name}")


def members(path: str) -> list[int]:
    try:
        return [int(pid) for pid in Path(f"{mount_point()}{path}/cgroup.procs").read_text().split()]
    except OSError:
        return []
