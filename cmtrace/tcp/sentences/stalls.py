"""What holds an open connection up. These serve a stall, a row of `sockets`, and the close of an
application that gave up."""

from cmtrace.model.text import amount, duration, plural
from cmtrace.tcp.case import Case
from cmtrace.tcp.sentences import drops, peers


def lasted(c: Case) -> str:
    return duration(c.sections["hindrance"].stalled_ns)


def _to_send(c: Case) -> str:
    """A close counts what is unsent among what is unacknowledged."""
    if queues := c.sections.get("queues"):
        return _bytes(queues.unacked_bytes + queues.unsent_bytes)
    return _bytes(c.sections["totals"].unacked_bytes)


def _bytes(count: int) -> str:
    return plural(count, "byte") if count < 10_000 else amount(count)


def zero_window(c: Case) -> str:
    shut = f"its window has been shut for {lasted(c)}, with {_to_send(c)} waiting here"
    if not (peer := c.peer):
        return f"the peer is not reading: {shut}; {peers.lead(c, 'which process that is')}"
    unread = f" and {_bytes(peer.unread_bytes)} unread there" if peer.unread_bytes else ""
    return f"{peers.the_peer(c, peer)} is not reading: {shut}{unread}"


def not_reading(c: Case) -> str:
    unread = _bytes(c.sections["queues"].unread_bytes)
    return f"the application has left {unread} unread for {lasted(c)}, so the peer can send no more"


def _unacknowledged(c: Case) -> str:
    return f"{_to_send(c)} went unacknowledged for {lasted(c)}"


def _missing(c: Case) -> str:
    missing = c.sections["hindrance"].missing_bytes
    return f"{_bytes(missing) if missing else 'data'} from the peer went missing for {lasted(c)}"


def symptom(c: Case) -> str:
    """What goes before the sentence about a drop."""
    return _unacknowledged(c) if c.outcome.has("no_ack") else _missing(c)


def no_route(c: Case) -> str:
    lost = f"this namespace has no route from {c.event.laddr} to {c.event.raddr} any more"
    return f"{_unacknowledged(c)}: {lost}"


def no_ack(c: Case) -> str:
    facts = c.sections["hindrance"]
    tries = f", through {plural(facts.timeouts, 'retransmission')}" if facts.timeouts else ""
    mtu = "; no full-sized segment has ever got through, so check the path's MTU"
    # Only a trace that was running can have seen a drop.
    if c.event.event == "socket":
        lead = f"run `cmtrace --port {c.event.port}` to see if this host drops it"
    else:
        lead = peers.lead(c, "if it arrives")
    return f"{_unacknowledged(c)}{tries}{mtu * facts.only_small_passed}; {lead}"


def no_reply(c: Case) -> str:
    syns = plural(c.sections["queues"].retransmits + 1, "SYN")
    return f"no answer to {syns} so far; run `cmtrace --port {c.event.port}` to see why"


def hole(c: Case) -> str:
    return f"{_missing(c)}, though what follows it has arrived{drops.of_its_packets(c)}"


def black_hole(c: Case) -> str:
    facts, outcome = c.sections["hindrance"], c.outcome
    if outcome.has("short_tail"):
        missing = _bytes(facts.missing_bytes)
        seen = f"only the short tail arrived, and for {lasted(c)} not the {missing} before it"
    else:
        seen = symptom(c)
    is_sure = outcome.drop and c.lookups.is_traced(c.event.drop_netns or 0)
    verdict = "an MTU black hole" if is_sure else "an MTU black hole is suspected"
    return f"{verdict}: {seen}{drops.of_its_packets(c)}"


def close_wait(c: Case) -> str:
    leak = c.sections["leak"]
    late = "had not" if c.event.event == "close" else "has not"
    sentence = f"the peer closed {lasted(c)} ago, and the application {late}"
    if leak.sockets < 2:
        return sentence
    like = f"{plural(leak.sockets, 'connection')} of port {c.event.port}"
    return f"{sentence}; it holds {like} in CLOSE_WAIT, the oldest for {duration(leak.oldest_ns)}"
