"""What counts as a problem, for `why`, the flight recorder and the metrics alike."""

from cmtrace.events import Event

#: The other kinds are only steps on the way to one of these.
_OUTCOMES = frozenset({"listen", "connect", "accept", "reject", "close", "stall", "socket"})


def needs_attention(event: Event) -> bool:
    if event.ok and not (event.cause or getattr(event, "retries", 0)):
        return False
    has_recovered = event.ok and event.event == "stall"
    return event.event in _OUTCOMES and not (event.harmless or has_recovered)
