"""The errors that users see. Each message names the value or the fault, and the remedy."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager


class CmtraceError(Exception):
    """Something that cmtrace could not do. The command exits 1."""


class BadValue(CmtraceError, ValueError):
    """A filter or option that makes no sense. The command exits 2."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class Unavailable(CmtraceError):
    """This host lacks a privilege, library or kernel feature."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"{reason}: {remedy}")
        self.reason = reason
        self.remedy = remedy


class ProbeBug(Unavailable):
    """The probes do not fit this kernel, which is cmtrace's fault and not the host's."""


class RecordingWarning(UserWarning):
    """A recording is cut short, has a damaged line, or has events that this release does not know.

    The rest is still read.
    """


def is_out_of_descriptors(error: BaseException) -> bool:
    """The dynamic loader gives no errno, only its words. ENFILE's words begin with EMFILE's."""
    if isinstance(error, OSError) and error.errno:
        return error.errno in (errno.EMFILE, errno.ENFILE)
    return isinstance(error, OSError | ImportError) and os.strerror(errno.EMFILE) in str(error)


def descriptor_shortage(error: BaseException | None) -> BaseException | None:
    """The error, or one that led to it, if that was for want of a descriptor."""
    while error and not is_out_of_descriptors(error):
        error = error.__context__
    return error


@contextmanager
def naming_descriptor_shortage() -> Iterator[None]:
    """Any call can fail for want of a descriptor, and its caller may have blamed something else."""
    try:
        yield
    except Exception as error:
        if not (cause := descriptor_shortage(error)):
            raise
        if os.strerror(errno.ENFILE) in str(cause):
            reason, remedy = "this host is out of file descriptors", "raise fs.file-max"
        else:
            reason = "this process is out of file descriptors"
            remedy = "raise its limit with `ulimit -n`, or LimitNOFILE= in a service"
        raise Unavailable(reason, remedy) from None
