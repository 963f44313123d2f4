"""The cgroup2 tree. The kernel knows a cgroup by its id, which is its directory's inode."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def mount_point() -> str | None:
    mounts = [
        line.split() for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines()
    ]
    return next((fields[1] for fields in mounts if fields[2] == "cgroup2"), None)


def id_of(path: str | None) -> int | None:
    root = mount_point()
    try:
        return Path(f"{root}{path}/").stat().st_ino if root and path else None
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
