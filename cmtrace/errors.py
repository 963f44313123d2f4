"""The errors that users see. Each message names the value or the fault, and the remedy."""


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
