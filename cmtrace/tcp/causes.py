"""From the kernel's evidence to a cause and its sentence. The first rule that applies decides.

cmtrace/causes.py says what each cause means.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from cmtrace.causes import CAUSES
from cmtrace.loader.hooks import Hook
from cmtrace.model.text import duration, plural
from cmtrace.tcp.case import Case
from cmtrace.tcp.outcome import Outcome
from cmtrace.tcp.sentences import drops, endings, holders, peers, stalls

_ICMP_ERRORS = {"EHOSTUNREACH", "ENETUNREACH", "ECONNREFUSED", "EACCES", "EHOSTDOWN", "ENONET"}
_ICMP_ERRORS |= {"ENOPROTOOPT", "EPROTO"}
_LATE_OVERFLOW = "an accept queue that fills between a SYN and its last ACK"
_ANSWERS = "that a firewall answered, in the server's counts and metrics"


class Rule(NamedTuple):
    #: None where the evidence shows only that the cause cannot be known.
    cause: str | None
    applies: Callable[[Outcome], bool]
    #: Gives the facts of one case. Without it, the sentence is the cause's meaning.
    sentence: Callable[[Case], str] | None = None
    #: The optional hooks that serve only this rule. A kprobe stands for fentry too.
    hooks: tuple[Hook, ...] = ()


def _has(evidence: str) -> Callable[[Outcome], bool]:
    return lambda outcome: outcome.has(evidence)


def _errno(*names: str) -> Callable[[Outcome], bool]:
    return lambda outcome: outcome.error in names


def _drop(*prefixes: str) -> Callable[[Outcome], bool]:
    return lambda outcome: outcome.drop.startswith(prefixes)


# A call fails before any packet leaves.


def _about_the_port(o: Outcome) -> bool:
    return o.error in (None, "EADDRINUSE") or (o.error == "EADDRNOTAVAIL" and o.has("port_sought"))


def _no_descriptor(c: Case) -> str:
    whose = "the process" if c.event.errno == "EMFILE" else "the system"
    return f"{whose} is at its limit of open files, so connections to {c.here} stay queued"


def _other_error(c: Case) -> str:
    if c.event.errno and hasattr(errno, c.event.errno):
        return f"{c.call} failed: {os.strerror(getattr(errno, c.event.errno))}"
    return f"{c.call} failed before any packet was sent"


_OF_CALLS = [
    Rule(
        "ports_exhausted", lambda o: _about_the_port(o) and o.has("no_port"), holders.no_free_port
    ),
    Rule(
        "address_in_use",
        # With no errno, only a listen is known to fail for no other reason.
        lambda o: _about_the_port(o) and (o.error is not None or o.kind == "listen"),
        holders.held_port,
    ),
    Rule(
        "no_route",
        _errno("ENETUNREACH", "EHOSTUNREACH"),
        lambda c: f"no route to {c.event.raddr} in this namespace",
    ),
    Rule("address_unavailable", _errno("EADDRNOTAVAIL"), holders.foreign_address),
    Rule(
        "not_permitted",
        _errno("EACCES", "EPERM"),
        lambda c: f"{c.call} to {c.there if c.call == 'connect' else c.here} was not permitted",
    ),
    Rule("fd_limit", _errno("EMFILE", "ENFILE"), _no_descriptor),
    Rule(None, lambda o: True, _other_error),
]


# This host drops a packet of the handshake. These explain a reject and a late success too.


def _icmp_answer(o: Outcome) -> bool:
    return not o.has("reset_received") and (o.has("icmp") or o.error in _ICMP_ERRORS)


def _was_answered(o: Outcome) -> bool:
    return o.has("answered") or o.has("reset_received") or _icmp_answer(o)


def _no_neighbor(o: Outcome) -> bool:
    # Older kernels give no reason as IPv6 drops what waited for a neighbour.
    unnamed = o.drop == "NOT_SPECIFIED" and o.has("ipv6") and o.error == "EHOSTUNREACH"
    return unnamed or o.drop.startswith("NEIGH_")


def full_accept_queue(depth: int, limit: int, somaxconn: int | None) -> str:
    capped = ", capped by net.core.somaxconn" if limit == somaxconn else ""
    return f"the accept queue was full: {depth} waiting, backlog {limit}{capped}"


def _full_accept_queue(c: Case) -> str:
    queue = c.sections.get("full_queue")
    return full_accept_queue(**vars(queue)) if queue else CAUSES["accept_queue_full"].meaning


def _full_syn_queue(c: Case) -> str:
    queue = c.sections["full_queue"]
    half_open = plural(queue.depth, "half-open connection")
    return f"the listener had {half_open}, backlog {queue.limit}, and no SYN cookies"


_OF_DROPS = [
    Rule(
        "accept_queue_full",
        _has("accept_queue_full"),
        _full_accept_queue,
        hooks=(
            Hook("kprobe", "tcp_v4_syn_recv_sock", _LATE_OVERFLOW),
            Hook("kprobe", "tcp_v6_syn_recv_sock", _LATE_OVERFLOW, module="ipv6"),
        ),
    ),
    Rule("syn_queue_full", _has("syn_queue_full"), _full_syn_queue),
    Rule(
        "conntrack_full",
        _has("conntrack_full"),
        lambda c: f"the connection tracking table had no room for {c.packet} {drops.where(c)}",
        hooks=(
            Hook(
                "kretprobe",
                "early_drop",
                "conntrack_full, which shows as firewall_drop",
                module="nf_conntrack",
            ),
        ),
    ),
    Rule("no_listener", _has("no_real_server"), drops.no_real_server),
    Rule(
        "firewall_reject",
        lambda o: o.drop == "NETFILTER_DROP" and _was_answered(o),
        drops.rejected,
        hooks=(
            Hook("tracepoint", "icmp_send", "that a firewall answered with ICMP, on the server"),
            Hook("kprobe", "nf_send_reset", _ANSWERS, module="nf_reject_ipv4"),
            Hook("kprobe", "nf_send_reset6", _ANSWERS, module="nf_reject_ipv6"),
            Hook("kprobe", "nf_send_unreach6", _ANSWERS, module="nf_reject_ipv6"),
        ),
    ),
    Rule("conntrack_drop", _has("by_conntrack"), drops.by_conntrack),
    Rule("firewall_drop", _drop("NETFILTER_DROP"), drops.discarded),
    Rule("tuple_in_use", _has("old_socket"), holders.old_socket),
    Rule(
        "no_listener",
        lambda o: o.drop == "NO_SOCKET" and not (o.has("drop_of_reply") or o.has("tunnelled")),
        holders.missing_listener,
    ),
    Rule("no_neighbor", _no_neighbor, drops.no_neighbor),
    Rule("icmp_error", _icmp_answer, drops.icmp_error),
    Rule("rp_filter", _drop("IP_RPFILTER"), drops.reverse_path),
    Rule(
        "auth_mismatch",
        _drop("TCP_MD5", "TCP_AO", "TCP_AUTH"),
        lambda c: f"{c.packet} failed the signature check ({c.outcome.drop})",
    ),
    Rule("kernel_drop", _has("hairpin"), drops.hairpin),
    Rule("kernel_drop", lambda o: bool(o.drop), drops.by_the_kernel),
]


# A connect fails, and no drop on this host explains it.

_UNRECORDED = Rule(
    None,
    _has("incomplete"),
    lambda c: "the cause is unknown: this host was dropping more packets than could be recorded",
)
_OF_FAILED_CONNECTS = [
    Rule("destroyed", _errno("ECONNABORTED")),
    _UNRECORDED,
    Rule(
        "refused",
        _has("reset_received"),
        lambda c: f"{c.there} answered with a reset; {peers.lead(c, 'why')}{c.earlier_drops}",
    ),
    Rule(
        "no_reply",
        _errno("ETIMEDOUT"),
        lambda c: f"no answer to {c.syns}; {peers.lead(c, 'if they arrive')}{c.earlier_drops}",
    ),
    Rule(
        "abandoned",
        lambda o: o.error is None,
        lambda c: (
            f"the application gave up with no answer to {c.syns}; {peers.lead(c)}{c.earlier_drops}"
        ),
    ),
]


# An open connection is held up. A drop that was seen gives its own cause, between these two.

_OF_STALLS = [
    Rule("close_wait", _has("half_closed"), stalls.close_wait),
    Rule("zero_window", _has("zero_window"), stalls.zero_window),
    Rule("not_reading", _has("not_reading"), stalls.not_reading),
    Rule(
        "mtu_black_hole",
        lambda o: o.has("short_tail") or o.drop == "PKT_TOO_BIG",
        stalls.black_hole,
    ),
    Rule("no_route", _has("unrouted"), stalls.no_route),
]
_OF_SILENCES = [
    Rule("packet_loss", _has("hole"), stalls.hole),
    Rule("no_ack", _has("no_ack"), stalls.no_ack),
    Rule("no_reply", lambda o: o.old_state == "SYN_SENT", stalls.no_reply),
]
_LOSSY = Rule("packet_loss", _has("lossy"), endings.packet_loss)


# An open connection ends badly.


def _was_reset(o: Outcome) -> bool:
    return o.has("reset_received") or o.error in ("ECONNRESET", "EPIPE")


def _left_in_queue(c: Case) -> str:
    waited_ns = getattr(c.event, "duration_ns", None)
    waited = f" for {duration(waited_ns)}" if waited_ns else ""
    return f"the listener closed; this connection had waited in its queue{waited}"


def _unacknowledged(c: Case) -> str:
    totals = c.sections["totals"]
    what = c.amount("unacked_bytes") if totals.unacked_bytes else "the FIN"
    tries = plural(totals.retransmits, "retransmit")
    return f"{what} went unacknowledged after {tries}{peers.forgotten(c)}{drops.of_its_packets(c)}"


def _sent_too_late(o: Outcome) -> bool:
    return _was_reset(o) and o.old_state in ("CLOSE_WAIT", "LAST_ACK") and o.has("unacked")


# A leak is older than the death that ends it.
_DIED = Rule("process_died", lambda o: o.has("died") and not o.has("half_closed"), endings.died)
_OF_ENDINGS = [
    Rule("unanswered", _has("unanswered"), endings.unanswered),
    Rule("process_died", _has("peer_died"), endings.peer_died),
    Rule(
        "packet_loss",
        lambda o: o.has("lossy") and (o.has("late_data") or _sent_too_late(o)),
        endings.packet_loss,
    ),
    Rule(
        "data_after_close",
        _has("late_data"),
        lambda c: "data arrived after this end had closed, so the kernel reset the connection",
    ),
    Rule(
        "data_after_close",
        _sent_too_late,
        lambda c: f"sent {c.amount('unacked_bytes')} after the peer had closed, and was reset",
    ),
    Rule("peer_reset", _was_reset, peers.reset),
    Rule("destroyed", _errno("ECONNABORTED")),
    Rule(
        "accept_queue_full",
        _has("accept_queue_full"),
        lambda c: f"the server never took the connection, as {_full_accept_queue(c)}",
    ),
    Rule(
        "keepalive_timeout",
        lambda o: o.error is not None and o.has("keepalive") and not o.has("unacked"),
        lambda c: f"keepalive probes went unanswered{c.silence}{drops.of_its_packets(c)}",
    ),
    Rule("mtu_black_hole", lambda o: o.drop == "PKT_TOO_BIG", _unacknowledged),
    Rule("retransmit_timeout", lambda o: o.error is not None, _unacknowledged),
    Rule("never_accepted", _has("not_accepted"), _left_in_queue),
    Rule(
        "unread_data",
        _has("unread"),
        lambda c: (
            f"closed with {c.amount('unread_bytes')} unread, so the kernel reset the connection"
        ),
    ),
    Rule("linger_abort", _has("linger")),
    Rule("local_abort", lambda o: True),
]

RULES = [*_OF_CALLS, *_OF_DROPS, *_OF_FAILED_CONNECTS, *_OF_STALLS, *_OF_SILENCES]
RULES += [_LOSSY, _DIED, *_OF_ENDINGS]


def rule_for(outcome: Outcome) -> Rule | None:
    if outcome.has("at_once"):
        rules = _OF_CALLS
    elif outcome.is_of_connection and not outcome.has("failed"):
        rules = [_LOSSY]
    elif outcome.kind in ("stall", "socket") or outcome.has("gave_up"):
        rules = [_DIED, *_OF_STALLS, *_OF_DROPS, *_OF_SILENCES]
    elif outcome.kind == "close":
        rules = [_DIED, *_OF_ENDINGS]
    elif outcome.kind == "connect" and outcome.has("failed"):
        rules = _OF_DROPS + _OF_FAILED_CONNECTS
    else:
        rules = [*_OF_DROPS, _UNRECORDED]
    return next((rule for rule in rules if rule.applies(outcome)), None)


def _sentence(rule: Rule, case: Case) -> str:
    with suppress(KeyError):  # its section was torn: see Sections.sound_length
        if rule.sentence and case.outcome.is_of_connection and rule in _OF_DROPS:
            return f"{stalls.symptom(case)}: {rule.sentence(case)}"
        if rule.sentence:
            return rule.sentence(case)
    return CAUSES[rule.cause or ""].meaning


def detail(rule: Rule | None, case: Case) -> str | None:
    outcome = case.outcome
    sentence = _sentence(rule, case) if rule else None
    if outcome.has("at_once"):
        return sentence
    if outcome.has("gave_up") and rule and rule.cause not in ("close_wait", "process_died"):
        sentence = f"{sentence}; the {'kernel' if outcome.error else 'application'} gave up"
    elif not (outcome.has("failed") or outcome.is_of_connection):
        retries = f"connected after {plural(case.retries, 'retry')}"
        if outcome.kind == "accept":
            retries += " of the SYN-ACK"
        sentence = f"{retries}: {sentence}" if sentence else retries
    elif outcome.kind == "connect" and rule and rule.cause != "abandoned" and not outcome.error:
        sentence = f"{sentence}; the application gave up"
    return sentence and peers.named_in(sentence, case)
