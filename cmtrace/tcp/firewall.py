"""Puts a netfilter drop to the firewall's reader, and takes its answer as further evidence."""

import socket

from cmtrace.firewall.finding import Finding
from cmtrace.firewall.packet import Addresses, Packet, Tracking
from cmtrace.host.paths import Entry
from cmtrace.tcp.case import Case

_LOOPBACK_INDEX = 1
_SYN = 0x02
#: By enum ip_conntrack_info, in which 3 and 4 are the first two in the reply's direction.
_STATES = {0: "established", 1: "related", 2: "new", 3: "established", 4: "related"}
_FIRST_REPLY, _UNTRACKED = 3, 7


def _possible_hooks(case: Case) -> tuple[str, ...]:
    """The hooks that look like the one that bpf/tcp/places.h has named."""
    packet, hook = case.sections["filtered_packet"], case.outcome.hook
    if hook in ("prerouting", "bridge"):
        return ("ingress",) + ("prerouting",) * (hook == "prerouting")
    if hook == "input" and packet.arrived_by == _LOOPBACK_INDEX:
        return ("ingress", "prerouting", "input")
    one_device = packet.device_index == packet.route_index
    if hook == "forward" and (one_device or case.outcome.has("bridged")):
        return ("forward", "postrouting")
    return (hook or "egress",)


def _tracking(case: Case) -> Tracking | None:
    info = case.sections["filtered_packet"].conntrack_info
    if info == _UNTRACKED:
        return Tracking("untracked")
    if not (entry := case.sections.get("tracking")):
        return None
    original = Addresses(entry.saddr, entry.sport, entry.daddr, entry.dport)
    return Tracking(_STATES[info], info >= _FIRST_REPLY, entry.status_bits, entry.mark, original)


def _of_a_fold(packet: Packet, case: Case) -> Packet:
    """Without what may differ between the packets that one event stands for."""
    event = case.event
    addresses = Addresses(event.raddr, event.rport, event.laddr, event.lport)
    if not case.outcome.has("drop_inbound") or case.outcome.has("tunnelled"):
        addresses = Addresses(None, None, None, None)
    tracking = packet.tracking and packet.tracking._replace(mark=None, original=None)
    packet = packet._replace(ttl=None, tos=None, length=None, mark=None, uid=None)
    return packet._replace(addresses=addresses, tracking=tracking, tcp_flags=None)


def dropped_packet(case: Case) -> Packet:
    facts = case.sections["filtered_packet"]
    has_ports = facts.protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP)
    sport, dport = (facts.sport, facts.dport) if has_ports else (None, None)
    packet = Packet(
        netns=case.sections["drop_site"].drop_netns,
        hooks=_possible_hooks(case),
        ip_version=6 if ":" in facts.daddr else 4,
        protocol=facts.protocol,
        addresses=Addresses(facts.saddr, sport, facts.daddr, dport),
        tcp_flags=facts.tcp_flags if facts.protocol == socket.IPPROTO_TCP else None,
        ttl=facts.ttl,
        tos=facts.tos,
        length=facts.length,
        mark=facts.mark,
        uid=facts.socket_uid,
        tracking=_tracking(case),
        bridged=case.outcome.has("bridged"),
        arrived_by=facts.arrived_by,
        device=facts.device_index,
        route_device=facts.route_index,
    )
    return _of_a_fold(packet, case) if case.event.count > 1 else packet


def entering_syn(entry: Entry) -> Packet:
    """A request as it came to a namespace's NAT rules."""
    addresses = Addresses(*entry.source, *entry.destination)
    return Packet(
        netns=entry.netns,
        hooks=("prerouting" if entry.ifindex else "output",),
        ip_version=6 if ":" in entry.source[0] else 4,
        protocol=socket.IPPROTO_TCP,
        addresses=addresses,
        tcp_flags=_SYN,
        tracking=Tracking("new", original=addresses),
        arrived_by=entry.ifindex,
        device=entry.ifindex,
    )


def _without_a_rule(case: Case) -> dict[str, bool]:
    """Evidence of what else in netfilter drops packets."""
    netns, packet = case.sections["drop_site"].drop_netns, case.sections["filtered_packet"]
    if case.lookups.real_servers(netns, packet.daddr, packet.dport) == 0:
        return {"no_real_server": True}
    table = case.lookups.conntrack(netns)
    if not (table and table.drop) or "tracking" in case.sections:
        return {}
    return {"conntrack_full": table.count >= table.max, "by_conntrack": True}


def take_in(case: Case, finding: Finding) -> None:
    event, outcome, hooks = case.event, case.outcome, _possible_hooks(case)
    case.firewall, event.rule = finding, finding.rule
    if finding.rule:
        outcome = outcome.given(by_conntrack=False)
    elif finding.candidates and outcome.has("by_conntrack"):
        by_a_rule = case.lookups.function(case.sections["drop_site"].code) == "nft_do_chain"
        outcome = outcome.given(by_conntrack=not by_a_rule)
    elif finding.none_matches:
        outcome = outcome.given(**_without_a_rule(case))
    if finding.rejects and not outcome.has("by_conntrack"):
        outcome = outcome.given(answered=True)
    case.outcome = outcome

    if outcome.has("by_conntrack") and "tracking" in case.sections:
        case.place_drop(hooks[-1])
    elif finding.hook:
        case.place_drop(None if finding.hook in ("ingress", "egress") else finding.hook)
    elif len(set(hooks) - {"ingress"}) > 1:
        event.drop_hook = None
