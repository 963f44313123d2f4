"""What `why` asks of a trace or of recordings, for the command and the API alike."""

from collections.abc import Callable
from functools import partial
from typing import cast

from cmtrace.diagnosis.diagnosis import Diagnosis, Report
from cmtrace.events import NS_PER_S, Socket
from cmtrace.model.filters import Filters
lazy from cmtrace.diagnosis.look import look_at  # reading needs none of the tracer's modules
lazy from cmtrace.session.live import Live

#: A dropped SYN's `message` is the only sign of a connect that this host's firewall still holds up.
KINDS = ("listen", "connect", "accept", "reject", "close", "message", "stall")
DEFAULT_NS = 5 * NS_PER_S


def source_filters(asked: Filters, live: bool, of_command: bool = False) -> Filters:
    """The harmless are needed to count them, and a command's successes to know it had any."""
    if live:
        return asked.but(harmless=True, problems=asked.problems or not of_command)
    return asked.but(harmless=True, events=(*asked.events, Socket.event))


def diagnosis_of(
    source: object, live: bool, asked: Filters, conclude: Callable[[Report], None]
) -> Diagnosis:
    if not live:
        return Diagnosis(conclude, None, bool(asked.harmless))
    return Diagnosis(conclude, partial(look_at, cast("Live", source)), bool(asked.harmless))
