"""What counts as a problem, for `why`, the flight recorder and the metrics alike."""

from cmtrace.events import Event
from cmtrace.model.matching import is_problem

#: The other kinds are only steps on the way to one of these.
_OUTCOMES = frozenset({"listen", "connect", "accept", "reject", "close", "stall", "socket"})


def needs_attention(event: Event) -> bool:
    if not is_problem(event):
        return False
    has_recovered = event.ok and event.event == "stall"
    return event.event in _OUTCOMES and not (event.harmless or has_recovered)
