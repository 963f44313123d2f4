"""What dropped a packet, and where."""

import re
import socket

from cmtrace.drops import DROPS, UNTOLD
from cmtrace.model.text import endpoint
from cmtrace.tcp.case import Case
from cmtrace.tcp.sentences.holders import other_holder

_NO_ADDRESS = "::"
_SOURCE_NAT = 0x10  # IPS_SRC_NAT
#: A veth frees what its XDP program drops in one of these, as the compiler has inlined them.
_RUN_XDP = ("veth_poll", "veth_xdp_rcv", "veth_xdp_rcv_skb")
_TUNNELS = {socket.IPPROTO_UDP: "UDP", socket.IPPROTO_GRE: "GRE"}


def where(c: Case) -> str:
    """Such as "on its way through netns edge (forward, from eth0 to eth1)"."""
    outcome, site = c.outcome, c.sections["drop_site"]
    inbound, elsewhere = outcome.has("drop_inbound"), site.drop_netns != c.event.netns
    name = c.netns_name(site.drop_netns)
    if inbound and not (site.in_device or outcome.hook):
        way = f"in {name}"
    elif inbound and (site.out_device or outcome.has("bridged")):
        way = f"on its way through {name}"
    elif inbound:
        way = f"as it arrived in {name}" if elsewhere else "as it arrived"
    else:
        way = f"on its way out of {name}" if elsewhere else "on its way out"

    if site.in_device and site.out_device:
        devices = f"from {site.in_device} to {site.out_device}"
    else:
        devices = f"on {c.event.drop_device}" if c.event.drop_device else ""
    facts = ", ".join(filter(None, (c.event.drop_hook, devices)))
    return (f"{way} ({facts})" if facts else way) + _tunnel(c)


def _tunnel(c: Case) -> str:
    if not c.outcome.has("tunnelled"):
        return ""
    if not (outer := c.sections.get("filtered_packet")):
        return ", inside a tunnel's packet"
    to = endpoint(outer.daddr, outer.dport if outer.protocol == socket.IPPROTO_UDP else None)
    return f", inside a tunnel's {_TUNNELS.get(outer.protocol, 'IP')} packet to {to}"


def _rule(c: Case) -> str:
    found = c.firewall
    if not found:
        return ""
    if found.rule:
        return f"; the rule is `{found.rule}`"
    if found.none_matches:
        return "; no rule matches it now, so the rules have changed, or a program or queue did it"
    if not found.candidates:
        return f"; the rule is unknown: {found.unread}" if found.unread else ""
    listed = " or ".join(f"`{each}`" for each in found.candidates)
    more = f", or one of {found.more_candidates:,} others" if found.more_candidates else ""
    unread = f", or one that was not read, as {found.unread}" if found.unread else ""
    return f"; the rule may be {listed}{more}{unread}"


def _filled_in(check: str, c: Case) -> str:
    """With this packet's facts in place of the table's words in capitals."""
    to = c.sections.get("destination")
    facts = {"DEVICE": c.event.drop_device, "ADDRESS": to and to.address}
    return re.sub("DEVICE|ADDRESS", lambda word: facts[word[0]] or word[0], check)


def _label(c: Case) -> str:
    """The reason's name, which must not pass for the kernel's word if it is not."""
    name = c.outcome.drop
    if c.outcome.given_reason:
        return f" ({name})"
    return "" if name == "NOT_SPECIFIED" or name in UNTOLD else f" ({name}, inferred)"


def _reason(c: Case) -> str:
    name = c.outcome.drop
    function = name == "NOT_SPECIFIED" and c.lookups.function(c.sections["drop_site"].code)
    by_xdp = c.outcome.has("by_xdp") or function in _RUN_XDP
    if function and not by_xdp:
        return f"{function}() dropped it, and gives no reason{_label(c)}"
    drop = DROPS.get("XDP" if by_xdp else name) or UNTOLD.get(name)
    return f"{drop.meaning}{_label(c)}; {_filled_in(drop.check, c)}" if drop else name


def discarded(c: Case) -> str:
    return f"netfilter discarded {c.packet} {where(c)}{_rule(c)}"


def rejected(c: Case) -> str:
    outcome, answer = c.outcome, ""
    if outcome.has("reset_received"):
        answer = " with a reset"
    elif outcome.has("icmp") or outcome.error:
        answer = f" with {c.icmp}"
    return f"netfilter discarded {c.packet} {where(c)}, and answered{answer}{_rule(c)}"


def no_real_server(c: Case) -> str:
    name = c.netns_name(c.sections["drop_site"].drop_netns)
    return f"{c.target} is an IPVS service in {name}, and has no real server to take it"


def by_conntrack(c: Case) -> str:
    dropped = f"connection tracking dropped {c.packet} {where(c)}"
    tracking, packet = c.sections.get("tracking"), c.sections["filtered_packet"]
    if not tracking:
        return f"{dropped}; no rule matches it"
    source = endpoint(packet.saddr, packet.sport)
    if tracking.status_bits & _SOURCE_NAT:
        return f"{dropped}: no source port was free for NAT, and another flow has {source}"
    return f"{dropped}: after NAT, another flow has the same addresses and ports"


def no_neighbor(c: Case) -> str:
    site, to = c.sections["drop_site"], c.sections["destination"]
    # A tunnel's next hop is not the inner packet's.
    on_link = "" if c.outcome.has("tunnelled") else to.address
    next_hop = on_link if site.gateway == _NO_ADDRESS else site.gateway
    named = f", {next_hop}," if next_hop else ""
    sentence = f"the next hop for {c.packet}{named} did not answer ARP or neighbour discovery"
    if not site.out_device:
        return sentence
    of_whom = "" if site.drop_netns == c.event.netns else f" in {c.netns_name(site.drop_netns)}"
    kind = ", a bridge" if site.out_kind == "bridge" else ""
    route = f"the route{of_whom} leaves by {site.out_device}{kind}"
    return f"{sentence}; {route}{other_holder(c, next_hop, site.drop_netns)}"


def icmp_error(c: Case) -> str:
    sentence = f"{c.packet} was answered with {c.icmp}"
    return f"{sentence}: it was dropped {where(c)}, as {_reason(c)}" if c.outcome.drop else sentence


def reverse_path(c: Case) -> str:
    why = "the route back to its sender uses another device"
    return f"rp_filter dropped {c.packet} {where(c)}: {why}"


def hairpin(c: Case) -> str:
    site = c.sections["drop_site"]
    return (
        f"NAT sent {c.packet} back to its sender, and the bridge in "
        f"{c.netns_name(site.drop_netns)} dropped it: hairpin mode is off on port {site.in_device}"
    )


def by_the_kernel(c: Case) -> str:
    return f"the kernel dropped {c.packet} {where(c)}: {_reason(c)}"


def of_its_packets(c: Case) -> str:
    """The end of a sentence about an open connection."""
    if not c.outcome.drop or "drop_site" not in c.sections:
        return ""
    if c.outcome.drop == "NETFILTER_DROP":
        return f"; this host dropped its packets{_label(c)} {where(c)}{_rule(c)}"
    return f"; this host dropped its packets {where(c)}: {_reason(c)}"
