"""Reads tracefs without leaving a mount, even where the host has none."""

import os
from pathlib import Path

from cmtrace.errors import Unavailable
from cmtrace.host.syscalls import syscall

_USUAL_PLACES = (Path("/sys/kernel/tracing"), Path("/sys/kernel/debug/tracing"))
_CLOEXEC, _CREATE = 1, 6


def _open_root() -> int:
    for place in _USUAL_PLACES:
        if os.access(place / "events", os.X_OK, effective_ids=True):
            return os.open(place, os.O_PATH)
    # A mount that is attached nowhere ends with its descriptor.
    try:
        context = syscall("fsopen", b"tracefs", _CLOEXEC)
        try:
            syscall("fsconfig", context, _CREATE, 0, 0, 0)
            return syscall("fsmount", context, _CLOEXEC, 0)
        finally:
            os.close(context)
    except OSError as error:
        raise Unavailable(
            f"cannot reach tracefs ({error.strerror})",
            "mount it at /sys/kernel/tracing, or run with CAP_SYS_ADMIN",
        ) from None


def read(path: str) -> str:
    root = _open_root()
    try:
        return Path(f"/proc/self/fd/{root}", path).read_text()
    except PermissionError:
        raise Unavailable(
            "cannot read tracefs", "grant CAP_DAC_READ_SEARCH, or run as root"
        ) from None
    finally:
        os.close(root)
