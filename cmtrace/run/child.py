"""`-- COMMAND`: a child that is held until the probes are live."""

import errno
import os
import select
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from cmtrace.host import sudo
from cmtrace.host.output import say

OWN_FAILURE, CANNOT_RUN, NOT_FOUND = 125, 126, 127
_PATIENCE_S = 1
_PATIENCE_AFTER_TERM_S = 5


def _run_when_told(
    gate: int, argv: Sequence[str], output_to_stderr: bool, as_caller: bool
) -> NoReturn:
    status = OWN_FAILURE
    try:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        if os.read(gate, 1):
            if as_caller:
                sudo.become_caller()
            if output_to_stderr:
                os.dup2(2, 1)
            os.execvp(argv[0], list(argv))
    except (OSError, ValueError) as error:
        missing = getattr(error, "errno", errno.ENOENT) == errno.ENOENT
        status = NOT_FOUND if missing else CANNOT_RUN
        reason = getattr(error, "strerror", None) or error
        say(f"cannot run {argv[0]!r} ({reason}): check its path and its mode")
    finally:
        os._exit(status)


class Child:
    def __init__(self, argv: Sequence[str], output_to_stderr: bool, as_caller: bool) -> None:
        gate, self._gate = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            os.close(self._gate)
            _run_when_told(gate, argv, output_to_stderr, as_caller)
        os.close(gate)
        #: Readable once the command has ended.
        self.fd = os.pidfd_open(self.pid)

    def start(self) -> None:
        os.write(self._gate, b"!")

    def ended(self, timeout_s: float = 0) -> bool:
        return bool(select.select([self.fd], [], [], timeout_s)[0])

    def send(self, number: int) -> None:
        with suppress(OSError):
            signal.pidfd_send_signal(self.fd, number)

    def finish(self) -> int:
        """Its exit status. One that outlives the trace is ended, which is not its failure."""
        os.close(self._gate)
        outlived = not self.ended(_PATIENCE_S)
        if outlived:
            self.send(signal.SIGTERM)
            if not self.ended(_PATIENCE_AFTER_TERM_S):
                say(f"the command (pid {self.pid}) ignores SIGTERM, and is left running")
                return 0
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if outlived and status == -signal.SIGTERM:
            return 0
        return status if status >= 0 else 128 - status
