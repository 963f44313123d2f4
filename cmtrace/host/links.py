"""The devices of the calling thread's namespace, and their addresses, as `ip` shows them."""

import struct
from socket import AF_INET, AF_INET6
from typing import NamedTuple

from cmtrace.host import netlink
from cmtrace.host.netlink import attribute, attributes, number, text, u32

_GETLINK, _GETADDR, _GETNSID = 18, 22, 90
_IFINFOMSG, _IFADDRMSG = struct.Struct("BxHiII"), struct.Struct("BBBBI")
_MAC, _IFNAME, _LINK, _MASTER, _LINKINFO, _GROUP, _EXT_MASK = 1, 3, 5, 10, 18, 27, 29
_LINK_NETNSID, _XDP, _TARGET_NETNSID = 37, 43, 46
_INFO_KIND, _INFO_DATA, _INFO_SLAVE_KIND, _INFO_SLAVE_DATA = 1, 2, 4, 5
_BRPORT_MODE, _XDP_ATTACHED = 4, 2
_IFA_ADDRESS, _IFA_LOCAL, _IFA_TARGET_NETNSID = 1, 2, 10
_NETNSA_NSID, _NETNSA_FD = 1, 3
_UP, _LOWER_UP = 0x1, 0x10000
_WITHOUT_STATISTICS = attribute(_EXT_MASK, u32(1 << 3))


class Link(NamedTuple):
    ifindex: int
    name: str
    #: Such as "veth" or "bridge". None for a NIC and for loopback.
    kind: str | None
    mac: bytes
    #: The index of its bridge, bond or VRF, and which of those that is.
    master: int | None
    master_kind: str | None
    group: int
    #: The index of a veth's other end, or of the device that a macvlan or VLAN is on.
    peer: int | None
    #: This namespace's id for the one that `peer` is in. None if that is this one.
    peer_nsid: int | None
    up: bool
    carrier: bool
    #: None unless it is a bridge's port.
    hairpin: bool | None
    xdp: bool
    #: The attributes that are particular to its kind, unparsed.
    settings: bytes


class Address(NamedTuple):
    ifindex: int
    address: str
    prefix_length: int


def _link(message: bytes) -> Link:
    _, _, ifindex, flags, _ = _IFINFOMSG.unpack_from(message)
    found = attributes(message, _IFINFOMSG.size)
    info = attributes(found.get(_LINKINFO, b""))
    master_kind = text(info.get(_INFO_SLAVE_KIND, b"")) or None
    port = attributes(info.get(_INFO_SLAVE_DATA, b"")) if master_kind == "bridge" else None
    return Link(
        ifindex=ifindex,
        name=text(found[_IFNAME]),
        kind=text(info.get(_INFO_KIND, b"")) or None,
        mac=found.get(_MAC, b""),
        master=number(found.get(_MASTER, b"")) or None,
        master_kind=master_kind,
        group=number(found.get(_GROUP, b"")),
        peer=number(found.get(_LINK, b"")) or None,
        peer_nsid=number(found[_LINK_NETNSID], signed=True) if _LINK_NETNSID in found else None,
        up=bool(flags & _UP),
        carrier=bool(flags & _LOWER_UP),
        hairpin=any(port[_BRPORT_MODE]) if port else None,
        xdp=any(attributes(found.get(_XDP, b"")).get(_XDP_ATTACHED, b"")),
        settings=info.get(_INFO_DATA, b""),
    )


def link(ifindex: int, nsid: int | None = None) -> Link | None:
    """Here, or in the namespace that has this id here."""
    request = _IFINFOMSG.pack(0, 0, ifindex, 0, 0) + _WITHOUT_STATISTICS
    if nsid is not None:
        request += attribute(_TARGET_NETNSID, u32(nsid))
    reply = ifindex > 0 and netlink.find(netlink.ROUTE, _GETLINK, request)
    return _link(reply) if reply else None


def links(master: int | None = None) -> list[Link]:
    """All, or the ports of one bridge."""
    request = bytes(_IFINFOMSG.size) + _WITHOUT_STATISTICS
    if master:
        request += attribute(_MASTER, u32(master))
    return [*map(_link, netlink.dump(netlink.ROUTE, _GETLINK, request))]


def _address(message: bytes) -> Address:
    _, prefix_length, _, _, ifindex = _IFADDRMSG.unpack_from(message)
    found = attributes(message, _IFADDRMSG.size)
    # On a point-to-point link, IFA_ADDRESS is the other end's.
    own = found.get(_IFA_LOCAL) or found[_IFA_ADDRESS]
    return Address(ifindex, netlink.unpacked(own), prefix_length)


def addresses(nsid: int | None = None) -> list[Address]:
    """Here, or in the namespace that has this id here."""
    request = bytes(_IFADDRMSG.size)
    if nsid is not None:
        request += attribute(_IFA_TARGET_NETNSID, u32(nsid))
    messages = netlink.dump(netlink.ROUTE, _GETADDR, request)
    return [_address(message) for message in messages if message[0] in (AF_INET, AF_INET6)]


def nsid_of(fd: int) -> int:
    """This namespace's id for the one that is open as `fd`. Negative if it has none."""
    reply = netlink.get(netlink.ROUTE, _GETNSID, bytes(4) + attribute(_NETNSA_FD, u32(fd)))
    return number(attributes(reply, 4)[_NETNSA_NSID], signed=True)
