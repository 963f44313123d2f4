"""What the kernel knew of a packet as netfilter dropped it. None is a value that is not known."""

from typing import NamedTuple


class Addresses(NamedTuple):
    saddr: str | None
    sport: int | None
    daddr: str | None
    dport: int | None


class Tracking(NamedTuple):
    """The packet's conntrack entry."""

    #: "new", "established", "related" or "untracked". An untracked packet has nothing else.
    state: str
    #: Whether the packet goes against the direction of its connection's first.
    reply: bool = False
    #: The kernel's IPS_ bits, which say how far NAT had got.
    status: int = 0
    mark: int | None = None
    #: Those of the connection's first packet, before NAT.
    original: Addresses | None = None


class Packet(NamedTuple):
    netns: int
    #: Where it may have been dropped, in the order in which a packet passes them: of "ingress",
    #: "prerouting", "input", "forward", "output", "postrouting" and "egress".
    hooks: tuple[str, ...]
    ip_version: int
    #: IPPROTO_TCP, or for a tunnel's packet the outer protocol. All else is then the outer's too.
    protocol: int
    #: As they were at the drop, so after any NAT that came before it.
    addresses: Addresses
    tcp_flags: int | None = None
    ttl: int | None = None
    #: IPv4's type of service, or IPv6's traffic class.
    tos: int | None = None
    #: From the IP header on.
    length: int | None = None
    mark: int | None = None
    #: Of the local socket that sent it.
    uid: int | None = None
    #: None if it had no entry: conntrack had yet to see it, found it invalid, or is not in use.
    tracking: Tracking | None = None

    #: A bridge was passing it on. So the bridge family's chains may have dropped it, at any of
    #: their hooks; and with br_netfilter, those of IP at `hooks`, with the bridge as the device.
    bridged: bool = False
    #: Indexes of devices, or 0 for none: skb->skb_iif, skb->dev and the device of its route.
    arrived_by: int | None = None
    device: int | None = None
    route_device: int | None = None
