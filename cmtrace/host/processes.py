"""What /proc says of processes. Any of them may exit, or be closed to us, at any moment."""

import os
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

_PF_KTHREAD = 0x200000


class Process(NamedTuple):
    pid: int
    parent: int
    comm: bytes
    started: int
    is_kernel_thread: bool


def pids() -> list[int]:
    return [int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit()]


def read(pid: int | str, name: str) -> bytes:
    """Empty where the file cannot be read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (thrice as fast)
            return file.readall()
    except OSError:
        return b""


def describe(pid: int) -> Process | None:
    head, _, tail = read(pid, "stat").rpartition(b") ")
    if not head:
        return None
    fields, comm = tail.split(), head.partition(b"(")[2][:15]
    return Process(pid, int(fields[1]), comm, int(fields[19]), bool(int(fields[6]) & _PF_KTHREAD))


def oldest_first(skip: Container[int] = ()) -> list[Process]:
    return _by_age(pid for pid in pids() if pid not in skip)


def _by_age(group: Iterable[int]) -> list[Process]:
    return sorted(filter(None, map(describe, group)), key=lambda p: (p.started, p.pid))


def status_number(pid: int, field: str) -> int | None:
    """The first number of a field in /proc/PID/status, such as Tgid or Uid."""
    words = read(pid, "status").partition(b"\n%b:" % field.encode())[2].split(maxsplit=1)
    return int(words[0]) if words else None


def cgroup_path(pid: int | str, hierarchy: int = 0) -> str | None:
    """Hierarchy 0 is cgroup2."""
    lines = os.fsdecode(read(pid, "cgroup")).split("\n")
    return next((line.split(":", 2)[2] for line in lines if line.startswith(f"{hierarchy}:")), None)


def netns(pid: int | str) -> int | None:
    try:
        return os.stat(f"/proc/{pid}/ns/net").st_ino  # noqa: PTH116 - a Path for each is slow
    except OSError:
        return None


def descriptors(pid: int) -> Iterator[tuple[str, str]]:
    """The path of each in /proc, and what it links to."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                yield entry.path, os.readlink(entry.path)  # noqa: PTH115 - as above


def sockets(pid: int) -> Iterator[tuple[int, str]]:
    """The inode and the protocol's name, such as TCPv6, of each socket that the process holds."""
    for path, target in descriptors(pid):
        if target.startswith("socket:["):
            with suppress(OSError):
                name = os.getxattr(path, "system.sockprotoname")
                yield int(target[8:-1]), name.rstrip(b"\0").decode()


def owners_of(inodes: Iterable[int], netns: int, limit_s: float = 0.05) -> dict[int, Process]:
    """The oldest process that has each socket open, of those in the namespace if any there has.

    A socket that is not found within `limit_s` of work, once the processes are listed, is left out.
    """
    wanted = {f"socket:[{inode}]": inode for inode in inodes if inode}
    owners: dict[int, Process] = {}
    deadline = None
    for process in _insiders_first(netns) if wanted else ():
        deadline = deadline or time.thread_time() + limit_s
        for count, (_, target) in enumerate(descriptors(process.pid)):
            if target in wanted:
                owners[wanted.pop(target)] = process
            if not wanted or (count % 256 == 0 and time.thread_time() > deadline):
                return owners
    return owners


def _insiders_first(namespace: int) -> Iterator[Process]:
    everyone = set(pids())
    inside = {pid for pid in everyone if netns(pid) == namespace}
    for group in (inside, everyone - inside):
        # Kernel threads hold no descriptor, and are many and old enough to use up the time.
        yield from (process for process in _by_age(group) if not process.is_kernel_thread)
