"""The start of a run, which leaves every file as it was if it fails.

Views open their own files as they are made, so they find the start here and not in an argument.
"""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from cmtrace.errors import CmtraceError

_LOOK_FOR_READER_S = 0.02


class _Start(NamedTuple):
    stopped: Callable[[], bool]
    on_success: list[Callable[[], object]]
    on_failure: list[Callable[[], object]]


_current: ContextVar[_Start | None] = ContextVar("start", default=None)


@contextmanager
def starting(stopped: Callable[[], bool]) -> Iterator[None]:
    """The run begins if the block ends well. `stopped` says if it is too late to wait for that."""
    start = _Start(stopped, [], [])
    token = _current.set(start)
    try:
        yield
        for action in start.on_success:
            action()
    except BaseException:
        for undo in reversed(start.on_failure):
            undo()
        raise
    finally:
        _current.reset(token)


def once_begun(action: Callable[[], object]) -> None:
    """For what cannot be undone. Outside a start, it is done at once."""
    if start := _current.get():
        start.on_success.append(action)
    else:
        action()


def if_start_fails(undo: Callable[[], object]) -> None:
    if start := _current.get():
        start.on_failure.append(undo)


def open_when_read(path: Path, flags: int = 0) -> int:
    """Opens for writing. A FIFO has to have a reader first, which a plain open() awaits forever."""
    start = _current.get()
    while True:
        try:
            fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY | flags, 0o666)
        except OSError as error:
            if error.errno != errno.ENXIO or not path.is_fifo():
                raise
        else:
            os.set_blocking(fd, True)
            return fd
        if start and start.stopped():
            raise CmtraceError(
                f"nothing opened the FIFO {str(path)!r} for reading, so nothing was written: "
                "start its reader, or write to a file"
            )
        time.sleep(_LOOK_FOR_READER_S)
