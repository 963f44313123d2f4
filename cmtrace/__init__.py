"""Trace TCP and RDMA connections: who made them, where the time went, and why they failed."""

from cmtrace.version import VERSION

TYPE_CHECKING = False  # importing typing takes as long as starting Python
if TYPE_CHECKING:
    from cmtrace.api import Events, read, sockets, trace, why
    from cmtrace.diagnosis.problem import Problem
    from cmtrace.errors import BadValue, CmtraceError, RecordingWarning, Unavailable
    from cmtrace.events import (
        Accept,
        Call,
        Close,
        Connect,
        Event,
        Listen,
        Lost,
        Message,
        Reject,
        Socket,
        Stall,
        State,
    )
    from cmtrace.run.control import window
else:
    _HOMES = ("errors", "events", "run.control", "api", "diagnosis.problem")

    def __getattr__(name):
        """Imports a name on first use, so that the command can set up its signals before that."""
        from importlib import import_module

        if name in ("api", "causes", "errors", "events"):
            return import_module(f"cmtrace.{name}")
        for home in _HOMES if name in __all__ else ():
            if found := getattr(import_module(f"cmtrace.{home}"), name, None):
                globals()[name] = found
                return found
        raise AttributeError(f"module 'cmtrace' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = VERSION
__all__ = [
    "Accept",
    "BadValue",
    "Call",
    "Close",
    "CmtraceError",
    "Connect",
    "Event",
    "Events",
    "Listen",
    "Lost",
    "Message",
    "Problem",
    "RecordingWarning",
    "Reject",
    "Socket",
    "Stall",
    "State",
    "Unavailable",
    "read",
    "sockets",
    "trace",
    "why",
    "window",
]
