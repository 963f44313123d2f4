"""Trace TCP and RDMA connections: who made them, where the time went, and why they failed."""

from cmtrace.api import Events, read, trace
from cmtrace.errors import BadValue, CmtraceError, RecordingWarning, Unavailable
from cmtrace.events import Accept, Call, Close, Connect, Event, Listen, Lost, Message, Reject, State
from cmtrace.run.control import window
from cmtrace.version import VERSION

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
    "RecordingWarning",
    "Reject",
    "State",
    "Unavailable",
    "read",
    "trace",
    "window",
]
