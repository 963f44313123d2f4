"""`-- COMMAND`: a child that is held until the probes are live."""

import errno
import os
import select
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from cmtrace.errors import CmtraceError
from cmtrace.host import sudo
from cmtrace.host.output import say
from cmtrace.host.syscalls import syscall
from cmtrace.run import inherited

OWN_FAILURE, CANNOT_RUN, NOT_FOUND = 125, 126, 127
_PATIENCE_S = 1
_QUIET_AFTER_TERM_S = 5


class CannotRun(CmtraceError):
    def __init__(self, program: str, number: int) -> None:
        super().__init__(
            f"cannot run {program!r} ({os.strerror(number)}): check its path and its mode"
        )
        self.status = NOT_FOUND if number == errno.ENOENT else CANNOT_RUN


def _run_when_told(
    gate: socket.socket, argv: Sequence[str], output_to_stderr: bool, as_caller: bool
) -> NoReturn:
    """The gate closes as the program starts. If that fails, it carries the errno back."""
    try:
        inherited.restore()
        if gate.recv(1):
            if as_caller:
                sudo.become_caller()
            if output_to_stderr:
                os.dup2(2, 1)
            os.execvp(argv[0], list(argv))
    except (OSError, ValueError) as error:  # an empty name is a ValueError
        gate.send(bytes([getattr(error, "errno", errno.ENOENT)]))
    finally:
        os._exit(OWN_FAILURE)


class Child:
    def __init__(self, argv: Sequence[str], output_to_stderr: bool, as_caller: bool) -> None:
        self._program = argv[0]
        self._gate, theirs = socket.socketpair()
        try:
            self.pid = os.fork()
        except OSError as error:
            raise CmtraceError(
                f"cannot make a process for {argv[0]!r} ({error.strerror}): "
                "free some memory, or raise the limit on processes"
            ) from None
        if not self.pid:
            self._gate.close()
            _run_when_told(theirs, argv, output_to_stderr, as_caller)
        theirs.close()
        #: Readable once the command has ended. Conda's Python has no os.pidfd_open().
        self.fd = syscall("pidfd_open", self.pid, 0)
        self.started = False

    def start(self) -> None:
        """Returns once the program runs, or raises CannotRun."""
        with suppress(ConnectionError):  # a signal has ended it while it was held
            self._gate.send(b"!", socket.MSG_NOSIGNAL)
            if failure := self._gate.recv(1):
                raise CannotRun(self._program, failure[0])
        self.started = True

    def ended(self, timeout_s: float = 0) -> bool:
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        return bool(poller.poll(timeout_s * 1000))

    def send(self, number: int) -> None:
        if not self.ended():  # until then, no other process can have its pid
            with suppress(OSError):
                os.kill(self.pid, number)

    def wait(self) -> int:
        """Its exit status, or minus the signal that killed it."""
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def end(self) -> int:
        """Its status as a shell gives it. One that goes on gets SIGTERM, which is no failure."""
        self._gate.close()  # one that is still held then exits
        if outlived := not self.ended(_PATIENCE_S):
            self.send(signal.SIGTERM)
            if not self.ended(_QUIET_AFTER_TERM_S):
                say(f"waiting for the command (pid {self.pid}), which was sent SIGTERM")
        status = self.wait()
        if outlived and status == -signal.SIGTERM:
            return 0
        return status if status >= 0 else 128 - status
