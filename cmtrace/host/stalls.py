"""Ends a write that its reader has stopped taking, once the process has been told to go.

Standard output is shared with other processes, so it cannot be made non-blocking. Instead a timer
interrupts the write: one that got anywhere then returns, and one that did not is counted.
"""

import atexit
import errno
import signal
import threading

PATIENCE_S = 3
_TICK_S = 0.25


class Stalled(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ETIMEDOUT, f"its reader took nothing for {PATIENCE_S} s")


class _Write(threading.local):
    """A context manager, to go around one call that may block."""

    ticks: int | None = None

    def __enter__(self) -> None:
        self.ticks = 0

    def __exit__(self, *exception: object) -> None:
        self.ticks = None


watched = _Write()


def _tick(_number: int, _frame: object) -> None:
    if watched.ticks is not None:
        watched.ticks += 1
        if watched.ticks * _TICK_S >= PATIENCE_S:
            watched.ticks = None
            raise Stalled


def prepare() -> None:
    """Only the main thread may call this."""
    signal.signal(signal.SIGALRM, _tick)


def stop_waiting() -> None:
    """From now on, a watched write in the main thread raises Stalled if it stays blocked."""
    # Python takes its handlers down as it exits, and a tick would then be fatal.
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)
    signal.setitimer(signal.ITIMER_REAL, _TICK_S, _TICK_S)
