"""The look that `why` takes at a live host, once it has watched for a while."""

from cmtrace.diagnosis import headroom
from cmtrace.diagnosis.diagnosis import Look
from cmtrace.events import Socket, parse_time
from cmtrace.host.blind_spots import of_capabilities
from cmtrace.host.namespaces import Namespaces
from cmtrace.model.filters import Filters
from cmtrace.model.text import plural
from cmtrace.session.live import Live

_UNSEEN_BY_HOOKS = {"tracepoint": "calls that fail at once, as no hook is on them"}


def _unseen(live: Live) -> list[str]:
    health, tracers = live.health(), live.probing.values()
    counts = {
        "the events of {} that the kernel skipped": (health.missed, "probe"),
        "{} that a full map refused": (health.untracked, "entry"),
        "the cause of {}, in a flood": (health.lost_evidence, "connect"),
    }
    unseen = [words.format(plural(*count)) for words, count in counts.items() if count[0] > 0]
    unseen += [_UNSEEN_BY_HOOKS[each.hooks] for each in tracers if each.hooks in _UNSEEN_BY_HOOKS]
    spots = [*(spot for each in tracers for spot in each.blind_spots()), *of_capabilities()]
    return unseen + [spot.unseen for spot in spots if spot.check != "tcp_send_reset"]


def _namespaces_in_question(filters: Filters, sockets: list[Socket], known: Namespaces) -> set[int]:
    """A router's has no socket."""
    if filters.netns:
        return set(filters.netns)
    if filters.tests("owner", "address"):
        return {row.netns for row in sockets if row.netns}
    return set(known.paths)


def look_at(live: Live) -> Look:
    filters, namespaces = live.session.filters, Namespaces()
    lasted_ns = parse_time(live.session.clock.now()) - parse_time(live.started)
    sockets = live.sockets(healthy_too=True)
    warnings = [
        *headroom.of_descriptors(sockets, filters.pid),
        *headroom.of_ports(sockets, namespaces),
        *headroom.of_conntrack(_namespaces_in_question(filters, sockets, namespaces), namespaces),
        *headroom.of_tcp_memory(),
    ]
    wanted = [
        each
        for each in warnings
        if each.cause in (filters.cause or [each.cause]) and each.cause not in filters.exclude_cause
    ]
    return Look(sockets, wanted, _unseen(live), lasted_ns)
