"""TCP records as the programs would send them, and a host about which nothing can be found out."""

import ctypes
import errno
from collections import Counter
from concurrent.futures import Future
from ipaddress import ip_address
from types import SimpleNamespace

from cmtrace.firewall.finding import Finding
from cmtrace.loader.btf import filled
from cmtrace.loader.objects import open_object
from cmtrace.model.addresses import IPV4_MAPPED
from cmtrace.session.cgroup_names import CgroupNames
from cmtrace.session.owners import Owner, Owners
from cmtrace.tcp.decode import TcpDecoder
from cmtrace.tcp.inquiry import Inquiry
from cmtrace.tcp.listeners import Listener
from cmtrace.tcp.outcome import OutcomeNames

TYPES = open_object("tcp").types
NOW_NS = 10**12
DROPS = "NOT_SPECIFIED NO_SOCKET NETFILTER_DROP NEIGH_FAILED IP_RPFILTER TCP_MD5FAILURE XFRM_POLICY"
DROPS += " TCP_INVALID_SYN TCP_RFC7323_TW_PAWS TC_INGRESS PKT_TOO_BIG OF_A_LATER_KERNEL"
DROP_NUMBERS = {name: number for number, name in enumerate(DROPS.split(), 2)}
OUTCOMES = OutcomeNames(TYPES, {number: name for name, number in DROP_NUMBERS.items()})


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


def record(kind, evidence="", error=None, drop=None, state=None, hook="none", **sections):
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
        "hook": TYPES.enum("hook")[hook.upper()],
        "port": 5432,
    }
    identity = {"outcome": outcome, "tuple": {"lport": lport, "rport": rport, "netns": 1}}
    head = filled(TYPES.struct("record"), {"time_ns": NOW_NS, "flow": 7, "id": identity})
    ctypes.memmove(ctypes.byref(head.id.tuple.laddr), address(laddr), 16)
    if kind != "listen":
        ctypes.memmove(ctypes.byref(head.id.tuple.raddr), address(raddr), 16)
    else:
        ctypes.memset(ctypes.byref(head.id.tuple.raddr), 0xFF, 16)
    if drop:
        to = {"address": address("192.0.2.2"), "port": 5432, "netns": 1}
        sections = {"destination": to, "drop_site": {"drop_netns": 1}} | sections
    if kind == "close":
        sections.setdefault("totals", {})
    tail = b"".join(section(*each) for each in sections.items())
    return bytes(head)[: TYPES.struct("record").sections.offset] + tail


class Lookups:
    """Each of `facts` is the answer to the question of its name, whatever is asked."""

    def __init__(self, listeners=(), **facts):
        self._facts = {
            "address_holders": [],
            "port_holders": Counter(),
            "path_of": "/a/path",
        } | facts
        self.listeners = SimpleNamespace(
            on_port=lambda netns, port: [each for each in listeners if each.netns == netns],
            namespaces_with=lambda port: {each.netns for each in listeners},
        )

    def name(self, netns):
        return f"netns {netns}"

    def peer_owner(self, peer):
        return Owner(peer.pid or None, peer.comm or None)

    def __getattr__(self, question):
        return lambda *arguments: self._facts.get(question)


def _answering(answer):
    future = Future()
    future.set_result(answer)
    return lambda *question: future


def decode(raw, finding=None, nat_targets=(), **facts):
    owners = Owners(TYPES, CgroupNames(), lineages=None)
    inquiry = Inquiry(Lookups(**facts), function_hooks=False)
    answers = {"rule_for": finding or Finding(), "targets_for": nat_targets}
    inquiry.firewalls = SimpleNamespace(**{name: _answering(answers[name]) for name in answers})
    decoder = TcpDecoder(TYPES, SimpleNamespace(offset_ns=0), owners, OUTCOMES, inquiry)
    (event,) = decoder.decode([raw]) + inquiry.answered(final=False)
    return event


def listener(at, closed_ns=0, netns=1):
    return {
        "listeners": [Listener(1, Owner(812, "postgres"), netns, at, 5432, False, 1, closed_ns)]
    }


def call(kind, error, evidence="", **sections):
    return record(kind, f"failed at_once {evidence}", error, **sections)


def failed(error, evidence="", drop=None, **sections):
    return record("connect", f"failed {evidence}", error, drop, **sections)


def ending(error, evidence="", drop=None, state="ESTABLISHED", more=(), **totals):
    return record("close", f"failed {evidence}", error, drop, state, totals=totals, **dict(more))


def stalled(evidence, drop=None, kind="stall", error=None, more=(), **hindrance):
    """For 3.2 s, with 3,500 bytes to send and 70,000 to read."""
    sections = {"hindrance": {"stalled_ns": 32 * 10**8} | hindrance} | dict(more)
    if kind == "close":
        evidence, sections["totals"] = f"gave_up {evidence}", {"unacked_bytes": 3500}
    else:
        sections["queues"] = {"unacked_bytes": 500, "unsent_bytes": 3000, "unread_bytes": 70_000}
    return record(kind, f"failed {evidence}", error, drop, "ESTABLISHED", **sections)
