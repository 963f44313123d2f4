"""The signals that end a run."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def stopping_on_signals(stop: Callable[[int], None]) -> Iterator[None]:
    """A second signal of a kind ends the process, in case its output is blocked."""

    def handle(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop(number)

    earlier = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number, handler in earlier.items():
        if not (number == signal.SIGHUP and handler == signal.SIG_IGN):  # under nohup
            signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def children_got_it_too(number: int) -> bool:
    """A terminal sends its SIGINT to the whole foreground group."""
    try:
        with Path("/dev/tty").open("rb") as terminal:
            return number == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
