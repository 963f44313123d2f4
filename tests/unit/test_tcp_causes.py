"""From a record's bytes to its cause and sentence. tests/live shows that the kernel gives them."""

import ctypes
import errno
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from cmtrace.causes import CAUSES
from cmtrace.loader.btf import filled
from cmtrace.loader.objects import open_object
from cmtrace.model.addresses import IPV4_MAPPED
from cmtrace.session.owners import Owner, Owners
from cmtrace.tcp import causes
from cmtrace.tcp.decode import TcpDecoder
from cmtrace.tcp.listeners import Listener

TYPES = open_object("tcp").types
NOW_NS = 10**12
DROPS = "NOT_SPECIFIED NO_SOCKET NETFILTER_DROP NEIGH_FAILED IP_RPFILTER TCP_MD5FAILURE XFRM_POLICY"
DROP_NUMBERS = {name: number for number, name in enumerate(DROPS.split(), 2)}
THERE = "run `cmtrace --port 5432` on 192.0.2.2"
SYN = "the SYN to 192.0.2.2:5432"


def address(text):
    return (IPV4_MAPPED + ip_address(text).packed)[-16:]


def section(name, members):
    """Bytes stand for a struct or an array among the members."""
    ctype = TYPES.struct(name)
    body = filled(ctype, {m: v for m, v in members.items() if not isinstance(v, bytes)})
    for member, value in members.items():
        if isinstance(value, bytes):
            ctypes.memmove(ctypes.byref(body, getattr(ctype, member).offset), value, len(value))
    padded = bytes(body) + bytes(-ctypes.sizeof(body) % 8)
    head = TYPES.struct("section_head")(TYPES.constants("section")[name], 8 + len(padded))
    return bytes(head) + padded


def record(kind, evidence="", error=None, drop=None, state=None, **sections):
    """Of the client 192.0.2.1:40000 and the server 192.0.2.2:5432."""
    server = kind in ("listen", "accept", "reject")
    ends = [("192.0.2.1", 40000), ("192.0.2.2", 5432)]
    (laddr, lport), (raddr, rport) = ends[::-1] if server else ends
    outcome = {
        "kind": TYPES.enum("kind")[kind.upper()],
        "role": TYPES.enum("role")["SERVER" if server else "CLIENT"],
        "evidence": sum(1 << TYPES.constants("evidence")[e.upper()] for e in evidence.split()),
        "error": getattr(errno, error) if error else 0,
        "drop_reason": DROP_NUMBERS.get(drop, 0),
        "old_state": TYPES.enum("tcp_state").get(state, 0),
        "port": 5432,
    }
    identity = {"outcome": outcome, "tuple": {"lport": lport, "rport": rport, "netns": 1}}
    head = filled(TYPES.struct("record"), {"time_ns": NOW_NS, "id": identity})
    ctypes.memmove(ctypes.byref(head.id.tuple.laddr), address(laddr), 16)
    if kind != "listen":
        ctypes.memmove(ctypes.byref(head.id.tuple.raddr), address(raddr), 16)
    else:
        ctypes.memset(ctypes.byref(head.id.tuple.raddr), 0xFF, 16)
    if drop:
        sections.setdefault("destination", {"address": address("192.0.2.2"), "port": 5432})
    if kind == "close":
        sections.setdefault("totals", {})
    tail = b"".join(section(*each) for each in sections.items())
    return bytes(head)[: TYPES.struct("record").sections.offset] + tail


def decode(raw, listeners=()):
    owners = Owners(TYPES, {"cgroup_paths": {}}, None, lineages=None)
    reasons = {number: name for name, number in DROP_NUMBERS.items()}
    clock = SimpleNamespace(offset_ns=0)
    (event,) = TcpDecoder(TYPES, clock, owners, reasons, lambda *port: listeners).decode([raw])
    return event


def listener(at, closed_ns=0):
    return [Listener(1, Owner(812, "postgres"), 1, at, 5432, False, 1, closed_ns)]


def call(kind, error, evidence="", **sections):
    return record(kind, f"failed at_once {evidence}", error, **sections)


def failed(error, evidence="", drop=None, **sections):
    return record("connect", f"failed {evidence}", error, drop, **sections)


def ending(error, evidence="", drop=None, state="ESTABLISHED", **totals):
    return record("close", f"failed {evidence}", error, drop, state, totals=totals)


RANGE = {"lowest": 32768, "highest": 60999}
HOLDER = bytes(filled(TYPES.struct("owner"), {"pid": 9, "flags": 1})).replace(
    bytes(15) + b"\1", b"redis".ljust(15, b"\0") + b"\1"
)
PROHIBITED = {"type": 3, "code": 13, "sender": address("192.0.2.9")}
QUEUE = {"depth": 129, "limit": 128, "somaxconn": 128}
EARLIER = {"drops": 1, "reason": DROP_NUMBERS["NETFILTER_DROP"]}
RETRIED = {"resends": {"retries": 2}}

# fmt: off
#: The record, the cause, the sentence, and any listeners on the port.
CASES = [
    (call("connect", "EADDRNOTAVAIL", "port_sought no_port", port_range=RANGE), "ports_exhausted",
     "no port of 32768-60999 (net.ipv4.ip_local_port_range) is free towards 192.0.2.2:5432"),
    (call("connect", "EADDRNOTAVAIL", "port_sought"), "address_in_use",
     "a connection from 192.0.2.1:40000 to 192.0.2.2:5432 exists, or is in TIME_WAIT"),
    (call("listen", "EADDRINUSE", "in_bind"), "address_in_use",
     "0.0.0.0:5432 is held by a listener (postgres, pid 812)", listener("0.0.0.0")),
    (call("listen", "EADDRINUSE", port_holder={"owner": HOLDER, "address": address("::")}),
     "address_in_use", "[::]:5432 is held by a bound socket (redis, pid 9)"),
    (call("listen", None, "port_sought"), "address_in_use",
     "port 5432 is held by no known listener; look for a connection, perhaps in TIME_WAIT, with "
     "`ss -tanp sport = :5432`"),
    (call("connect", None, "port_sought"), None, "connect failed before any packet was sent"),
    (call("connect", "ENETUNREACH"), "no_route", "no route to 192.0.2.2 in this namespace"),
    (call("connect", "EADDRNOTAVAIL"), "address_unavailable",
     "no local address can reach 192.0.2.2"),
    (call("listen", "EADDRNOTAVAIL", "in_bind"), "address_unavailable",
     "192.0.2.2 is not an address of this namespace"),
    (call("listen", "EACCES", "in_bind"), "not_permitted",
     "bind to 192.0.2.2:5432 was not permitted"),
    (call("accept", "ENFILE"), "fd_limit",
     "the system is at its limit of open files, so connections to 192.0.2.2:5432 stay queued"),
    (call("connect", "EINVAL"), None, "connect failed: Invalid argument"),

    (failed("ETIMEDOUT", "accept_queue_full", full_queue=QUEUE), "accept_queue_full",
     "the accept queue was full: 129 waiting, backlog 128, capped by net.core.somaxconn"),
    (record("reject", "failed syn_queue_full", full_queue=QUEUE), "syn_queue_full",
     "the listener had 129 half-open connections, backlog 128, and no SYN cookies"),
    (failed("ETIMEDOUT", "conntrack_full", "NETFILTER_DROP"), "conntrack_full",
     f"the connection tracking table had no room for {SYN}"),
    (failed("ECONNREFUSED", "reset_received drop_inbound", "NETFILTER_DROP"), "firewall_reject",
     f"netfilter discarded {SYN} as it arrived, and answered with a reset"),
    (failed("EHOSTUNREACH", "", "NETFILTER_DROP"), "firewall_reject",
     f"netfilter discarded {SYN} on its way out, and answered with an ICMP error"),
    (failed("ETIMEDOUT", "drop_of_reply drop_inbound", "NETFILTER_DROP"), "firewall_drop",
     "netfilter discarded the SYN-ACK from 192.0.2.2:5432 as it arrived"),
    (failed(None, "", "NETFILTER_DROP"), "firewall_drop",
     f"netfilter discarded {SYN} on its way out; the application gave up"),
    (record("connect", "retried", None, "NETFILTER_DROP", **RETRIED), "firewall_drop",
     f"connected after 2 retries: netfilter discarded {SYN} on its way out"),
    (record("connect", "retried", **RETRIED), None, "connected after 2 retries"),
    (failed("ECONNREFUSED", "reset_received", "NO_SOCKET"), "no_listener",
     "nothing listens on 192.0.2.2:5432"),
    (failed("ECONNREFUSED", "reset_received", "NO_SOCKET"), "no_listener",
     "port 5432 is open on 127.0.0.1 only (postgres, pid 812)", listener("127.0.0.1")),
    (failed("ECONNREFUSED", "reset_received", "NO_SOCKET"), "no_listener",
     "nothing listens on 192.0.2.2:5432; its listener (postgres, pid 812) closed 4.00 s earlier",
     listener("0.0.0.0", NOW_NS - 4 * 10**9)),
    (failed("ECONNREFUSED", "", "NO_SOCKET", destination={"address": address("::1"), "port": 80}),
     "no_listener", "nothing listens on [::1]:80 (after DNAT)"),
    (failed("EHOSTUNREACH", "icmp", "NEIGH_FAILED"), "no_neighbor",
     f"the next hop for {SYN} did not answer ARP or neighbour discovery"),
    (failed("EHOSTUNREACH", "ipv6", "NOT_SPECIFIED"), "no_neighbor",
     f"the next hop for {SYN} did not answer ARP or neighbour discovery"),
    (failed("EHOSTUNREACH", "icmp", icmp_error=PROHIBITED), "icmp_error",
     f"{SYN} was answered with ICMP administratively prohibited (type 3, code 13) from 192.0.2.9"),
    (failed("ETIMEDOUT", "", "IP_RPFILTER"), "rp_filter",
     f"rp_filter dropped {SYN}: the route back to its sender uses another device"),
    (failed("ETIMEDOUT", "", "TCP_MD5FAILURE"), "auth_mismatch",
     f"{SYN} failed the signature check (TCP_MD5FAILURE)"),
    (failed("ETIMEDOUT", "drop_inbound", "XFRM_POLICY"), "kernel_drop",
     f"the kernel dropped {SYN} as it arrived: XFRM_POLICY"),

    (failed("ECONNABORTED"), "destroyed", "another process destroyed the socket"),
    (failed("ETIMEDOUT", "incomplete"), None,
     "the cause is unknown: this host was dropping more packets than could be recorded"),
    (failed("ECONNREFUSED", "reset_received"), "refused",
     f"192.0.2.2:5432 answered with a reset; {THERE} to see why"),
    (failed("ETIMEDOUT", "retried", earlier_drops=EARLIER, **RETRIED), "no_reply",
     f"no answer to 3 SYNs; {THERE} to see if they arrive; this host dropped 1 earlier packet of "
     "it (NETFILTER_DROP)"),
    (failed(None), "abandoned", f"the application gave up with no answer to 1 SYN; {THERE}"),

    (ending("ECONNRESET", "late_data"), "data_after_close",
     "data arrived after this end had closed, so the kernel reset the connection"),
    (ending("EPIPE", "reset_received unacked", state="CLOSE_WAIT", unacked_bytes=5),
     "data_after_close", "sent 5 bytes after the peer had closed, and was reset"),
    (ending("ECONNRESET", "reset_received unacked", idle_ns=300 * 10**9), "peer_reset",
     f"the peer reset the connection after 5.0 min of silence; {THERE} to see why"),
    (ending("ECONNABORTED"), "destroyed", "another process destroyed the socket"),
    (ending("ETIMEDOUT", "keepalive", "NETFILTER_DROP"), "keepalive_timeout",
     "keepalive probes went unanswered; this host dropped its packets (NETFILTER_DROP)"),
    (ending("ETIMEDOUT", "keepalive unacked", retransmits=15), "retransmit_timeout",
     "the FIN went unacknowledged after 15 retransmits"),
    (ending(None, "not_accepted unread"), "never_accepted",
     "the listener closed; this connection had waited in its queue"),
    (ending(None, "unread linger", unread_bytes=1), "unread_data",
     "closed with 1 byte unread, so the kernel reset the connection"),
    (ending(None, "linger"), "linger_abort", CAUSES["linger_abort"].meaning),
    (ending(None), "local_abort", CAUSES["local_abort"].meaning),

    (record("connect"), None, None),
    (record("close", "closed_locally"), None, None),
]
# fmt: on


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[1])
def test_cause_and_sentence(case):
    raw, cause, sentence, *listeners = case
    event = decode(raw, *listeners)
    assert (event.cause, event.detail) == (cause, sentence)


def test_the_table_reaches_every_rule_and_every_cause_of_tcp(monkeypatch):
    reached, rule_for = [], causes.rule_for
    monkeypatch.setattr(causes, "rule_for", lambda o: reached.append(rule_for(o)) or reached[-1])
    for raw, *_ in CASES:
        decode(raw)
    assert [rule.cause for rule in causes.RULES if rule not in reached] == []
    of_tcp = {name for name, cause in CAUSES.items() if "tcp" in cause.protocols}
    assert {rule.cause for rule in causes.RULES} == of_tcp | {None}


def test_a_sections_members_become_the_fields_of_their_names():
    totals = {"bytes_sent": 2**40, "rtt_ns": -1, "retransmits": 3, "unread_bytes": 7}
    close = decode(record("close", totals=totals, destination={"port": 80, "netns": 2}))
    assert (close.bytes_sent, close.rtt_ns, close.retransmits) == (2**40, None, 3)
    assert (close.port, close.netns) == (5432, 1)


def test_phases_that_did_not_happen_are_left_out():
    spent = (ctypes.c_int64 * 8)(5, -1, 7, 11, -1, 13, 36, 0)
    connect = decode(record("connect", phases={"ns": bytes(spent)}))
    assert connect.phases_ns == {"socket": 5, "route": 7, "handshake": 11, "app": 13}
    assert (connect.setup_ns, connect.runqueue_ns) == (36, 0)


@pytest.mark.parametrize("torn", [b"", bytes(24), b"\xff" * 24, section("full_queue", QUEUE)[:16]])
def test_a_torn_section_costs_only_the_facts(torn):
    connect = decode(failed("ETIMEDOUT", "accept_queue_full retried", **RETRIED) + torn)
    assert (connect.cause, connect.retries) == ("accept_queue_full", 2)
    assert connect.detail == CAUSES["accept_queue_full"].meaning
