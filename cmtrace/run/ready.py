"""`--ready-file`: an empty file that appears once no event can be missed."""

import os
import stat
from pathlib import Path

from cmtrace.errors import BadValue
from cmtrace.host import start
from cmtrace.host.files import OwnFile
from cmtrace.host.output import unwritable


def _exists(path: Path) -> bool:
    """Refuses anything that is not an earlier run's ready file, such as a link or a device."""
    if not os.path.lexists(path):
        return False
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_size:
        raise BadValue(
            f"{str(path)!r} exists and is not an empty file: give another path", "ready_file"
        )
    return True


def clear(path: Path) -> None:
    """One that an earlier run has left would say that this one is ready."""
    try:
        if _exists(path):
            path.unlink()
    except OSError as error:
        raise unwritable(path, error, "ready_file") from None


def announce(path: Path) -> None:
    try:
        if not _exists(path):
            made = OwnFile.create(path)
            made.close()
            start.if_start_fails(made.remove)
    except OSError as error:
        raise unwritable(path, error, "ready_file") from None
