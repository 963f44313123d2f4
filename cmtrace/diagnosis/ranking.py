"""Puts the most serious fault first, and each cause above its consequences."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from cmtrace.diagnosis.faults import OUTAGES, Fault, Party
from cmtrace.diagnosis.troubles import depth

#: What an application feels when something else is wrong.
_SYMPTOMS = {None, "abandoned", "no_reply", "refused", "peer_reset", "data_after_close", "no_ack"}
_SYMPTOMS |= {"keepalive_timeout", "retransmit_timeout", "unanswered"}
_OF_OUTAGES = {"transport_error", "local_error", "disconnect_timeout", "no_route", "no_neighbor"}
#: What else a cause brings about in its own service or process.
_LEADS_TO: dict[str | None, set[str]] = {
    "process_died": {"no_listener", "never_accepted", "unread_data"},
    "address_in_use": {"no_listener"},
    "fd_limit": {"accept_queue_full", "syn_queue_full", "never_accepted"},
    "accept_queue_full": {"never_accepted"},
    "close_wait": {"fd_limit", "ports_exhausted", "tuple_in_use"},
    "firewall_drop": {"packet_loss"},
    "kernel_drop": {"packet_loss"},
    "conntrack_full": {"packet_loss"},
    "port_down": _OF_OUTAGES,
    "address_removed": _OF_OUTAGES | {"address_unavailable", "no_rdma_device"},
}
#: What a proxy's own clients see when it cannot reach its upstream.
_BEHIND_A_PROXY = _SYMPTOMS | {"accept_queue_full", "close_wait", "unread_data", "linger_abort"}
_MOST_COMPARED = 100


def _programs(parties: Iterable[Party]) -> set[Hashable]:
    return {party.program for party in parties if party.comm}


def _share_a_service(one: Fault, other: Fault) -> bool:
    """A listener has no one address if it takes them all."""
    return any(
        port == their_port and (address == theirs or {address, theirs} & {"0.0.0.0", "::"})
        for address, port in one.services
        for theirs, their_port in other.services
    )


def _explains(cause: Fault, effect: Fault) -> bool:
    if cause.is_scan or cause.example.proto != effect.example.proto:
        return False
    if cause.cause == effect.cause == "zero_window":  # a proxy stops reading when its client does
        return bool(_programs(cause.owners) & _programs(effect.peers))
    if cause.cause in OUTAGES and effect.last_time < cause.first_time:
        return False
    if (cause.example.proto, cause.cause) == ("rdma", "address_in_use"):
        return False  # RDMA has no TIME_WAIT, so the holder is a listener
    if effect.cause in _LEADS_TO.get(cause.cause, ()):
        same_process = _programs(cause.owners) & _programs(effect.owners)
        if same_process or _share_a_service(cause, effect):
            return True
    upsets_service = depth(cause.cause) >= depth("process_died")
    if effect.cause in _SYMPTOMS and upsets_service and _share_a_service(cause, effect):
        return True
    through_proxy = _programs(cause.clients) & _programs(effect.servers)
    return bool(through_proxy) and cause.has_failed and effect.cause in _BEHIND_A_PROXY


def _seriousness(fault: Fault) -> tuple[bool, bool, int, int]:
    return not fault.is_scan, fault.has_failed, fault.count, depth(fault.cause)


def ranked(faults: Iterable[Fault]) -> list[tuple[Fault, int | None]]:
    """Each with the place, from 1, of the fault that it may follow from."""
    faults = sorted(faults, key=_seriousness, reverse=True)
    causes: dict[Fault, Fault] = {}

    def chain(fault: Fault) -> Iterator[Fault]:
        yield fault
        if fault in causes:
            yield from chain(causes[fault])

    for effect in faults[:_MOST_COMPARED]:
        for cause in faults[:_MOST_COMPARED]:
            if effect not in chain(cause) and _explains(cause, effect):
                causes[effect] = cause
                break

    # A cause takes the place of its worst consequence.
    effects: defaultdict[Fault | None, dict[Fault, None]] = defaultdict(dict)
    for fault in faults:
        for link in chain(fault):
            effects[causes.get(link)][link] = None
    listed: list[tuple[Fault, int | None]] = []

    def list_effects(cause: Fault | None, place: int | None) -> None:
        for fault in effects[cause]:
            listed.append((fault, place))
            list_effects(fault, len(listed))

    list_effects(None, None)
    return listed
