"""Closes that look orderly to the kernel, and are not."""

from cmtrace.model.text import duration, plural
from cmtrace.session.owners import Owner
from cmtrace.tcp.case import Case, killing, who
from cmtrace.tcp.sentences import peers

#: The kernel times a write in jiffies, of up to 10 ms.
_TOO_SHORT_TO_TIME_NS = 20_000_000


def died(c: Case) -> str:
    death = killing(c.outcome, c.sections["death"].signal)
    unread = f" and {c.amount('unread_bytes')} unread" if c.sections["totals"].unread_bytes else ""
    process = f"the process{who(Owner(c.event.pid, c.event.comm))}"
    return f"{process} {death} with the connection open{unread}"


def _of_dead_peer(c: Case) -> str:
    return f"{peers.the_peer(c, c.peer)} {c.peer.death}" if c.peer else "the peer was killed"


def peer_died(c: Case) -> str:
    return f"{_of_dead_peer(c)} with the connection in use, so what it sent may be cut short"


def unanswered(c: Case) -> str:
    waited_ns = c.sections["answer_wait"].waited_ns
    after = (
        f"{duration(waited_ns) if waited_ns > _TOO_SHORT_TO_TIME_NS else 'just'} after the request"
    )
    if c.outcome.has("peer_died"):
        return f"{_of_dead_peer(c)} {after}, with no answer (process_died)"
    if c.outcome.has("closed_locally"):
        return f"the application waited {duration(waited_ns)} for an answer, and gave up"
    server = peers.the_peer(c, c.peer) if c.peer else "the server"
    return f"{server} closed {after}, with no answer"


def packet_loss(c: Case) -> str:
    loss = c.sections["loss"]
    if loss.resent >= loss.out_of_order:
        part, whole, fate = loss.resent, loss.sent, "were resent"
    else:
        part, whole, fate = loss.out_of_order, loss.received, "arrived after a gap"
    share = f"{part:,} of {plural(whole, 'segment')} ({min(part / max(whole, 1), 1):.0%}) {fate}"
    if c.event.ok:
        return share
    closer = "this end" if c.outcome.has("late_data") else "the peer"
    return f"{share}, and {closer} closed while data was still on its way"
