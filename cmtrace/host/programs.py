"""The host's programs that cmtrace runs for its own ends, with all its privileges."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path


def _only_we_can_change(path: Path) -> bool:
    """Nor swap it, through a folder above. In a sticky one, only an entry's owner can."""
    for each in (path, *path.parents):
        status = each.stat()
        sticky = each != path and status.st_mode & stat.S_ISVTX
        shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not sticky
        if shared or status.st_uid not in (0, os.geteuid()):
            return False
    return True


def installed(name: str) -> Iterator[Path]:
    """Only the folder is resolved, as iptables goes by the name that it is run as."""
    for folder in (*filter(os.path.isabs, os.get_exec_path()), "/usr/sbin", "/sbin"):
        program = Path(os.path.realpath(folder), name)
        if os.access(program, os.X_OK) and program.is_file():
            yield program


def find(name: str) -> str | None:
    """In PATH, which sudo may have passed on, but never where another user could have put it."""
    for program in installed(name):
        if _only_we_can_change(program.parent) and _only_we_can_change(program.resolve()):
            return str(program)
    return None


def why_not_found(name: str) -> str:
    unsafe = next(installed(name), None)
    return f"another user can change {unsafe}" if unsafe else f"{name} is not installed"
