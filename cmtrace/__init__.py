"""Trace TCP and RDMA connections: who made them, where the time went, and why they failed."""

from cmtrace.version import VERSION

# Lazy, so that the command can set up its signals before anything slow is imported.
lazy from cmtrace import api as api
lazy from cmtrace import causes as causes
lazy from cmtrace import errors as errors
lazy from cmtrace import events as events
lazy from cmtrace.api import Events, read, sockets, trace, why
lazy from cmtrace.diagnosis.problem import Problem
lazy from cmtrace.errors import BadValue, CmtraceError, RecordingWarning, Unavailable
lazy from cmtrace.events import (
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
lazy from cmtrace.run.control import window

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
