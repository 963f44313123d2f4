"""The files that stand for network namespaces: a process's, a bind mount, or a descriptor."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path

from cmtrace.host import processes
from cmtrace.model.values import NAMED_NAMESPACES

_MOUNT = re.compile(rb" net:\[(\d+)\] (\S+) ")
_ESCAPE = re.compile(rb"\\([0-7]{3})")
_DESCRIPTORS_S, _DESCRIPTORS_EACH = 0.02, 2048


@cache
def _device() -> int:
    return Path("/proc/self/ns/net").stat().st_dev


def inode(file: Path | int) -> int | None:
    """None unless it is a namespace."""
    try:
        status = os.stat(file)  # noqa: PTH116 - it may be a descriptor
        return status.st_ino if status.st_dev == _device() else None
    except OSError:
        return None


@contextmanager
def opened(path: Path, netns: int) -> Iterator[int]:
    """By now the path may lead elsewhere, even to a FIFO, so it is checked before it is opened."""
    handle = os.open(path, os.O_PATH)
    try:
        if inode(handle) != netns:
            raise FileNotFoundError(f"{path} is no longer netns {netns}")
        fd = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY)
    finally:
        os.close(handle)
    try:
        yield fd
    finally:
        os.close(fd)


def of_processes() -> dict[int, Path]:
    """Our own comes first."""
    first: dict[int | None, int] = {}
    for pid in (os.getpid(), *processes.pids()):
        first.setdefault(processes.netns(pid), pid)
    return {netns: Path(f"/proc/{pid}/ns/net") for netns, pid in first.items() if netns}


def named() -> dict[int, Path]:
    try:
        paths = sorted(NAMED_NAMESPACES.iterdir(), reverse=True)
    except OSError:
        return {}
    return {netns: path for path in paths if (netns := inode(path))}


def mounted() -> dict[int, Path]:
    """Here or, as we may be in a container, where pid 1 is."""
    found = {}
    for pid, root in ((1, b"/proc/1/root"), ("self", b"")):
        for netns, escaped in _MOUNT.findall(processes.read(pid, "mountinfo")):
            place = _ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), escaped)
            found[int(netns)] = root + place
    return {netns: Path(os.fsdecode(place)) for netns, place in found.items()}


def held_open() -> dict[int, Path]:
    """As many as a short search finds: in us and our parent, and then from the newest process."""
    found: dict[int, Path] = {}
    deadline = time.thread_time() + _DESCRIPTORS_S
    for pid in dict.fromkeys((os.getpid(), os.getppid(), *reversed(processes.pids()))):
        for path, target in islice(processes.descriptors(pid), _DESCRIPTORS_EACH):
            if target.startswith("net:["):
                found.setdefault(int(target[5:-1]), Path(path))
        if time.thread_time() > deadline:
            break
    return found
