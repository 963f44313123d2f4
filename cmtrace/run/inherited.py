"""What cmtrace inherits from its parent: made usable for itself, and given back to a command."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

#: The signals that were ignored, and that cmtrace cannot leave so.
_ignored: set[int] = set()
#: Each stands in for a closed descriptor. Data fails on it as it would have, and messages vanish.
_PLACEHOLDER_MODES = (os.O_WRONLY, os.O_RDONLY, os.O_WRONLY)


def make_usable() -> None:
    _fill_standard_descriptors()
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # the kernel would keep no exit status
        _ignored.add(signal.SIGCHLD)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def restore() -> None:
    """Undoes what Python and cmtrace have changed, in a child that is about to exec."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and forgets their past
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    for ignored in _ignored:
        signal.signal(ignored, signal.SIG_IGN)
    _restore_locale()


def _fill_standard_descriptors() -> None:
    """Otherwise the next file to be opened would become standard output or error."""
    for fd, mode in enumerate(_PLACEHOLDER_MODES):
        try:
            os.fstat(fd)
        except OSError:
            os.open(os.devnull, mode | os.O_CLOEXEC)  # it takes the lowest free number
    if sys.stderr is None:  # print() would take that to mean standard output
        sys.stderr = os.fdopen(2, "w", errors="backslashreplace", closefd=False)


def _restore_locale() -> None:
    """In the C locale, Python sets LC_CTYPE. The kernel still has the environment as it came."""
    with suppress(OSError):
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        os.environb.pop(b"LC_CTYPE", None)
        for name, _, value in (entry.partition(b"=") for entry in entries):
            if name == b"LC_CTYPE":
                os.environb[name] = value
