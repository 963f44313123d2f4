"""The signals that end a run."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cmtrace.host import stalls

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """A second signal of a kind ends the process, in case its output is blocked."""

    def handle(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if number == signal.SIGTERM:
            stalls.stop_waiting()
        stop()

    stalls.prepare()
    earlier = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    for number, handler in earlier.items():
        if not (number == signal.SIGHUP and handler == signal.SIG_IGN):  # under nohup
            signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
