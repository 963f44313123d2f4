"""What /proc says of processes. Any of them may exit, or be closed to us, at any moment."""

import os
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    comm: bytes
    started: int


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
    fields = tail.split()
    return Process(pid, int(fields[1]), head.partition(b"(")[2][:15], int(fields[19]))


def oldest_first(skip: Container[int] = ()) -> list[Process]:
    found = (describe(pid) for pid in pids() if pid not in skip)
    return sorted(filter(None, found), key=lambda p: (p.started, p.pid))


def status_number(pid: int, field: str) -> int | None:
    """The first number of a field in /proc/PID/status, such as Tgid or Uid."""
    words = read(pid, "status").partition(b"\n%b:" % field.encode())[2].split(maxsplit=1)
    return int(words[0]) if words else None


def cgroup_path(pid: int | str) -> str | None:
    lines = os.fsdecode(read(pid, "cgroup")).splitlines()
    return next((line[3:] for line in lines if line.startswith("0::")), None)


def netns(pid: int | str) -> int | None:
    try:
        return Path(f"/proc/{pid}/ns/net").stat().st_ino
    except OSError:
        return None


def sockets(pid: int) -> Iterator[tuple[int, str]]:
    """The inode and the protocol's name, such as TCPv6, of each socket that the process holds."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                target = os.readlink(entry.path)  # noqa: PTH115 - a Path for each is slow
                if target.startswith("socket:["):
                    name = os.getxattr(entry.path, "system.sockprotoname")
                    yield int(target[8:-1]), name.rstrip(b"\0").decode()
