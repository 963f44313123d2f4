"""The sentence that gives one case's facts."""

import errno
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from cmtrace.causes import CAUSES
from cmtrace.events import NS_PER_S, Close, Event
from cmtrace.kernel.names import Owner, address_text
from cmtrace.tcp.listeners import Listener
from cmtrace.tcp.verdicts import Sign, Verdict
from cmtrace.text import duration, endpoint, plural, process

LONG_SILENCE_NS = NS_PER_S
_ICMP_NAMES = {
    4: {
        (3, 0): "network unreachable",
        (3, 1): "host unreachable",
        (3, 2): "protocol unreachable",
        (3, 3): "port unreachable",
        (3, 9): "network prohibited",
        (3, 10): "host prohibited",
        (3, 13): "administratively prohibited",
        (11, 0): "time exceeded",
    },
    6: {
        (1, 0): "no route",
        (1, 1): "administratively prohibited",
        (1, 3): "address unreachable",
        (1, 4): "port unreachable",
        (1, 5): "source address failed policy",
        (1, 6): "reject route",
        (3, 0): "time exceeded",
    },
}


class Case(NamedTuple):
    event: Event
    verdict: Verdict
    #: The record's union of facts.
    facts: Any
    #: On the monotonic clock, as the listeners' times are.
    time_ns: int
    #: Those on the port in question, also the recently closed.
    listeners: Sequence[Listener]
    #: The process that has the port bound, if one is known.
    binder: Owner


def detail(case: Case) -> str | None:
    if case.verdict.has(Sign.AT_ONCE):
        return _of_call(case)
    if isinstance(case.event, Close):
        return _of_ending(case, case.event)
    sentence = _of_drop(case) or _of_silence(case)
    if case.event.event == "connect" and case.event.ok:
        retries = f"connected after {plural(case.facts.attempt.retries, 'retry')}"
        return f"{retries}: {sentence}" if sentence else retries
    if sentence and case.event.event == "connect" and case.verdict.error is None:
        return (
            sentence if case.event.cause == "abandoned" else f"{sentence}; the application gave up"
        )
    return sentence


def full_queue(depth: int, limit: int, somaxconn: int | None) -> str:
    capped = ", capped by net.core.somaxconn" if limit == somaxconn else ""
    return f"the accept queue was full: {depth} waiting, backlog {limit}{capped}"


def _who(owner: Owner) -> str:
    return f" ({process(owner.comm, owner.pid)})" if owner.comm else ""


def _run_there(event: Event) -> str:
    port = f" --port {event.port}" if event.port else ""
    return f"run `cmtrace{port}` on {event.raddr}"


def _of_call(case: Case) -> str | None:
    event, conflict = case.event, case.facts.conflict
    here, there = endpoint(event.laddr, event.lport), endpoint(event.raddr, event.rport)
    call = "bind" if case.verdict.has(Sign.IN_BIND) else event.event
    match event.cause:
        case "ports_exhausted":
            ports = (
                f"{conflict.lowest_port}-{conflict.highest_port}" if conflict.lowest_port else "it"
            )
            towards = f" towards {there}" if event.raddr else ""
            return f"no port of {ports} (net.ipv4.ip_local_port_range) is free{towards}"
        case "address_in_use" if call == "connect":
            return f"a connection from {here} to {there} exists, or is in TIME_WAIT"
        case "address_in_use":
            return _of_holder(case)
        case "no_route":
            return f"no route to {event.raddr} in this namespace"
        case "address_unavailable" if call == "connect":
            return f"no local address can reach {event.raddr}"
        case "address_unavailable":
            return f"{event.laddr} is not an address of this namespace"
        case "not_permitted":
            return f"{call} to {there if call == 'connect' else here} was not permitted"
        case "fd_limit":
            whose = "the process" if event.errno == "EMFILE" else "the system"
            return f"{whose} is at its limit of open files, so connections to {here} stay queued"
    if event.errno and hasattr(errno, event.errno):
        return f"{call} failed: {os.strerror(getattr(errno, event.errno))}"
    return f"{call} failed before any packet was sent"


def _of_holder(case: Case) -> str:
    event = case.event
    for listener in case.listeners:
        if listener.open_at(case.time_ns) and listener.overlaps(event.laddr):
            held = endpoint(listener.address, listener.port)
            return f"{held} is held by a listener{_who(listener.owner)}"
    if case.binder.comm:
        address = address_text(bytes(case.facts.conflict.address))
        return f"{endpoint(address, event.lport)} is held by a bound socket{_who(case.binder)}"
    return (
        f"port {event.lport} is held by no known listener; look for a connection, perhaps in "
        f"TIME_WAIT, with `ss -tanp sport = :{event.lport}`"
    )


def _target(case: Case) -> str:
    """Where the packet was going when it was dropped, which DNAT may have changed."""
    event, attempt = case.event, case.facts.attempt
    server = (event.laddr, event.lport) if event.role == "server" else (event.raddr, event.rport)
    found = (address_text(bytes(attempt.address)), attempt.port)
    if case.verdict.has(Sign.DROP_OF_REPLY) or not attempt.port or found == server:
        return endpoint(*server)
    return f"{endpoint(*found)} (after DNAT)" if event.count == 1 else endpoint(*server)


def _of_missing_listener(case: Case) -> str:
    attempt = case.facts.attempt
    address = address_text(bytes(attempt.address))
    if case.event.port is None:
        return "nothing listens on these ports"
    present = [each for each in case.listeners if each.open_at(case.time_ns)]
    if elsewhere := [each for each in present if not each.takes(address)]:
        places = list(dict.fromkeys(each.scope for each in elsewhere))
        listed = ", ".join(places[:3]) + (", ..." if places[3:] else "")
        return f"port {attempt.port} is open on {listed} only{_who(elsewhere[0].owner)}"
    sentence = f"nothing listens on {_target(case)}"
    gone = [
        each
        for each in case.listeners
        if 0 < each.closed_ns <= case.time_ns and each.takes(address)
    ]
    if gone and not present:
        last = max(gone, key=lambda each: each.closed_ns)
        ago = duration(case.time_ns - last.closed_ns)
        return f"{sentence}; its listener{_who(last.owner)} closed {ago} earlier"
    return sentence


def _icmp(case: Case) -> str:
    attempt = case.facts.attempt
    if not case.verdict.has(Sign.ICMP):
        return "an ICMP error"
    version = 6 if ":" in (case.event.raddr or case.event.laddr or "") else 4
    numbers = f"type {attempt.icmp_type}, code {attempt.icmp_code}"
    name = _ICMP_NAMES[version].get((attempt.icmp_type, attempt.icmp_code), "error")
    sender = bytes(attempt.icmp_sender)
    return f"ICMP {name} ({numbers})" + (f" from {address_text(sender)}" if any(sender) else "")


def _of_drop(case: Case) -> str | None:
    verdict, attempt = case.verdict, case.facts.attempt
    reply = verdict.has(Sign.DROP_OF_REPLY)
    packet = f"the SYN-ACK from {_target(case)}" if reply else f"the SYN to {_target(case)}"
    where = "as it arrived" if verdict.has(Sign.DROP_INBOUND) else "on its way out"
    match case.event.cause:
        case "no_listener":
            return _of_missing_listener(case)
        case "accept_queue_full":
            return full_queue(attempt.queue_depth, attempt.queue_limit, attempt.somaxconn)
        case "syn_queue_full":
            half_open = plural(attempt.queue_depth, "half-open connection")
            return (
                f"the listener had {half_open}, backlog {attempt.queue_limit}, and no SYN cookies"
            )
        case "conntrack_full":
            return f"the connection tracking table had no room for {packet}"
        case "firewall_drop":
            return f"netfilter discarded {packet} {where}"
        case "firewall_reject":
            answer = "a reset" if verdict.has(Sign.RESET_RECEIVED) else _icmp(case)
            return f"netfilter discarded {packet} {where}, and answered with {answer}"
        case "icmp_error":
            return f"{packet} was answered with {_icmp(case)}"
        case "no_neighbor":
            return f"the next hop for {packet} did not answer ARP or neighbour discovery"
        case "rp_filter":
            return f"rp_filter dropped {packet}: the route back to its sender uses another device"
        case "auth_mismatch":
            return f"{packet} failed the signature check ({verdict.drop})"
        case "kernel_drop":
            return f"the kernel dropped {packet} {where}: {verdict.drop}"
    return None


def _of_silence(case: Case) -> str | None:
    event, syns = case.event, plural(case.facts.attempt.retries + 1, "SYN")
    there = endpoint(event.raddr, event.rport)
    match event.cause:
        case "refused":
            return f"{there} answered with a reset; {_run_there(event)} to see why"
        case "no_reply":
            return f"no answer to {syns}; {_run_there(event)} to see if they arrive"
        case "abandoned":
            return f"the application gave up with no answer to {syns}; {_run_there(event)}"
    return CAUSES[event.cause].meaning if event.cause == "destroyed" else None


def _of_ending(case: Case, event: Close) -> str | None:
    totals, verdict = case.facts.totals, case.verdict
    idle_ns = event.idle_ns or 0
    silence = f" after {duration(idle_ns)} of silence" if idle_ns >= LONG_SILENCE_NS else ""
    unacked, unread = plural(totals.unacked_bytes, "byte"), plural(totals.unread_bytes, "byte")
    drop = f"; this host dropped its packets ({verdict.drop})" if verdict.drop else ""
    match event.cause:
        case "peer_reset":
            return f"the peer reset the connection{silence}; {_run_there(event)} to see why"
        case "unread_data":
            return f"closed with {unread} unread, so the kernel reset the connection"
        case "data_after_close" if verdict.has(Sign.LATE_DATA):
            return "data arrived after this end had closed, so the kernel reset the connection"
        case "data_after_close":
            return f"sent {unacked} after the peer had closed, and was reset"
        case "never_accepted":
            waited = f" for {duration(event.duration_ns)}" if event.duration_ns else ""
            return f"the listener closed; this connection had waited in its queue{waited}"
        case "keepalive_timeout":
            return f"keepalive probes went unanswered{silence}{drop}"
        case "retransmit_timeout":
            what = unacked if totals.unacked_bytes else "the FIN"
            return (
                f"{what} went unacknowledged after {plural(totals.retransmits, 'retransmit')}{drop}"
            )
    return CAUSES[event.cause].meaning if event.cause else None
