"""Passes signals on to `-- COMMAND`, which then decides when the run ends.

A thread waits for them, because a Python handler is not told who sent a signal.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from cmtrace.host import stalls
from cmtrace.run.child import Child
from cmtrace.run.signals import STOP_SIGNALS

_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
_RELAYED = {*STOP_SIGNALS, *_FROM_KEYS, signal.SIGUSR1, signal.SIGUSR2}
#: The si_code of a signal that a terminal sends.
_SI_KERNEL = 0x80


class Relay:
    def __init__(self, command: Child, stop: Callable[[], None]) -> None:
        self._command, self._stop = command, stop
        self._closing = False
        self._since_its_end: set[int] = set()
        # A script starts a background job with SIGINT ignored, and still expects it to end a trace.
        self._deaf_to_sigint = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        stalls.prepare()
        # Later threads inherit the mask. An earlier one can still take a signal, and run a handler.
        self._handlers = {
            number: signal.signal(number, lambda number, _: self._take(number, typed=False))
            for number in _RELAYED
        }
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED)
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        signal.pthread_kill(self._thread.ident or 0, signal.SIGUSR1)
        self._thread.join()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _run(self) -> None:
        while True:
            info = signal.sigwaitinfo(_RELAYED)
            if self._closing and info.si_pid == os.getpid():
                return
            self._take(info.si_signo, typed=info.si_code == _SI_KERNEL)

    def _take(self, number: int, typed: bool) -> None:
        if number == signal.SIGTERM:
            stalls.stop_waiting()
        if self._command.ended():
            # The run is ending anyway. A second signal ends it at once, as without a command.
            if number in self._since_its_end and number in STOP_SIGNALS:
                os._exit(128 + number)
            self._since_its_end.add(number)
            return
        if not (typed and number in _FROM_KEYS and self._shares_our_group()):
            self._command.send(number)
        if number == signal.SIGINT and self._deaf_to_sigint and not typed:
            self._stop()

    def _shares_our_group(self) -> bool:
        """A terminal signals its whole foreground group, so then the command has it already."""
        with suppress(OSError):
            return os.getpgid(self._command.pid) == os.getpgrp()
        return False
