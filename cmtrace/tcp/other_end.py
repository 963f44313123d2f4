"""Finds a failure's other end: by what the programs saw, or else by following its packets' way."""

from types import SimpleNamespace

from cmtrace.host.netlink import Endpoint
from cmtrace.host.paths import Path
from cmtrace.tcp.case import Case, Peer, killing
from cmtrace.tcp.causes import rule_for
from cmtrace.tcp.lookups import Holder, Testimony
from cmtrace.tcp.outcome import Outcome
from cmtrace.tcp.translations import set_translation


def find(case: Case) -> None:
    """Fills in the case's `peer` and `path`, and any NAT that they show."""
    event, outcome = case.event, case.outcome
    if outcome.has("at_once") or event.count > 1:
        return
    if known := case.sections.get("peer"):
        case.peer = Peer(known.netns, case.lookups.peer_owner(known))
    if event.event in ("close", "stall"):
        _of_connection(case)
    elif event.event == "connect" and not case.peer:
        _of_attempt(case)


def _translated_ends(case: Case) -> tuple[Endpoint, Endpoint]:
    """This end and the other, as the other sees them."""
    event = case.event
    local, remote = case.ends
    nat = (event.nat_addr, event.nat_port or 0) if event.nat_addr else None
    snat = (event.snat_addr, event.snat_port or 0) if event.snat_addr else None
    return (
        (snat or local, nat or remote) if event.role == "client" else (nat or local, snat or remote)
    )


def _follow(case: Case) -> Path | None:
    """From the place of a drop if there was one, as conntrack keeps nothing of a dropped SYN."""
    event, packet = case.event, case.sections.get("filtered_packet")
    local, remote = case.ends
    if not (all((*local, *remote)) and event.netns):
        return None
    outcome = case.outcome
    if (
        packet
        and event.event == "connect"
        and not (outcome.has("drop_of_reply") or outcome.has("tunnelled"))
    ):
        ends = (packet.saddr, packet.sport), (packet.daddr, packet.dport)
        return case.lookups.follow(event.drop_netns or 0, *ends, packet.arrived_by)
    path = case.lookups.follow(event.netns, local, remote)
    real = _translated_ends(case)[1]
    if path and real != remote and path.destination != real:  # conntrack has forgotten it
        return case.lookups.follow(event.netns, local, real)
    if path and not (event.nat_addr or event.snat_addr):
        set_translation(event, path.source, path.destination)
    return path


def _of_attempt(case: Case) -> None:
    case.path = path = _follow(case)
    if not (path and path.arrives):
        return
    address, port = path.destination
    on_port = case.lookups.listeners.on_port(path.arrives, port)
    takers = [each for each in on_port if each.open_at(case.time_ns) and each.takes(address)]
    takers = [each for each in takers if each.address == address] or takers
    case.peer = Peer(path.arrives)
    if len({each.owner for each in takers}) == 1:
        case.peer = Peer(path.arrives, takers[0].owner)

    # The SYN came all the way, and vanished with no drop. Only a listener does that.
    outcome = case.outcome
    if outcome.drop or outcome.has("reset_received") or outcome.has("icmp") or path.xdp:
        return
    if queue := next(filter(None, map(case.lookups.overflowed_queue, takers)), None):
        case.sections["full_queue"] = SimpleNamespace(**queue._asdict())
        case.outcome = outcome.given(accept_queue_full=True, arrived=True)


def _cause_of(testimony: Testimony, case: Case) -> str | None:
    theirs = testimony.outcome
    # Without an entry, a closed socket that sent a reset looks like one that received it.
    closed = theirs.has("orphaned") and theirs.old_state in ("FIN_WAIT1", "FIN_WAIT2")
    if closed and theirs.error == "ECONNRESET" and not theirs.has("reset_received"):
        sent_it = testimony.time_ns < case.time_ns and case.outcome.has("reset_received")
        theirs = theirs.given(late_data=sent_it or theirs.has("late_data"))
    rule = rule_for(theirs)
    return rule.cause if rule else None


def _take_testimony(case: Case, testimony: Testimony) -> None:
    owner = case.peer.owner if case.peer and not testimony.owner.comm else testimony.owner
    death = killing(testimony.outcome, testimony.signal) if testimony.signal else ""
    cause = _cause_of(testimony, case)
    case.peer = Peer(testimony.netns, owner, cause, testimony.unread_bytes, death=death)
    set_translation(case.event, testimony.remote, testimony.local)
    # The first to fail could not know what that would cost the other.
    if testimony.outcome.has("failed") and not testimony.outcome.harmless:
        case.event.harmless = None


def _other_side_of_stall(outcome: Outcome, peer: Holder) -> str | None:
    if outcome.has("zero_window") and peer.unread_bytes:
        return "not_reading"
    if outcome.has("not_reading") and peer.bytes_to_send:
        return "zero_window"
    return "mtu_black_hole" if outcome.has("short_tail") and peer.state == "ESTABLISHED" else None


def _of_connection(case: Case) -> None:
    event, outcome, lookups = case.event, case.outcome, case.lookups
    key = int(event.flow or "0", 16) * 2 + (event.role == "client")
    if event.flow and (testimony := lookups.testimony(key)):
        _take_testimony(case, testimony)
        return
    if case.peer and outcome.has("accept_queue_full"):
        case.peer = case.peer._replace(cause="accept_queue_full")
        return
    # If this end sent a reset, a peer here has left its testimony.
    if not (outcome.error or "hindrance" in case.sections or outcome.has("unanswered")):
        return
    if not case.peer:
        case.path = _follow(case)
        if not (case.path and case.path.arrives):
            return
        case.peer = Peer(case.path.arrives)
    local, remote = _translated_ends(case)
    if not (holder := lookups.tuple_holder(case.peer.netns, remote, local)):
        return
    # The one that does not read is whoever has the socket now, such as a forked worker.
    names_reader = outcome.has("zero_window") and holder.owner.comm
    owner = case.peer.owner if case.peer.owner.comm and not names_reader else holder.owner
    cause, is_open = _other_side_of_stall(outcome, holder), holder.state == "ESTABLISHED"
    case.peer = Peer(case.peer.netns, owner, cause, holder.unread_bytes, is_open)
