"""The user who ran sudo, for whom cmtrace runs commands and makes private files."""

import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path


def caller() -> tuple[int, int] | None:
    uid, gid = os.getenv("SUDO_UID", ""), os.getenv("SUDO_GID", "")
    if os.geteuid() == 0 and uid.isdecimal() and gid.isdecimal() and int(uid):
        return int(uid), int(gid)
    return None


def become_caller() -> None:
    if not (ids := caller()):
        return
    uid, gid = ids
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        os.setgroups([])
    else:
        os.initgroups(user.pw_name, gid)
        os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
    os.setgid(gid)
    os.setuid(uid)


def hand_over(fd: int, folder: Path) -> None:
    """Gives the caller a new file, but only where they could have made it themselves."""
    if ids := caller():
        with suppress(OSError):
            status = folder.stat()
            if status.st_uid == ids[0] or status.st_mode & stat.S_IWOTH:
                os.fchown(fd, *ids)
