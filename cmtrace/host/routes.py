"""How the calling thread's namespace would route a TCP packet, as `ip route get` says."""

import errno
import socket
import struct
from typing import NamedTuple

from cmtrace.host import netlink
from cmtrace.host.netlink import attribute, number, packed, u32

_GETROUTE = 26
_RTMSG = struct.Struct("BBBBBBBBI")
_DST, _SRC, _IIF, _OIF, _GATEWAY, _PREFSRC, _MARK, _VIA = 1, 2, 3, 4, 5, 7, 16, 18
_IP_PROTO, _SPORT, _DPORT = 27, 28, 29
_TYPES = {
    1: "unicast",
    2: "local",
    3: "broadcast",
    4: "anycast",
    5: "multicast",
    6: "blackhole",
    7: "unreachable",
    8: "prohibit",
}
#: A route that refuses is answered with its error.
_REFUSALS = {
    errno.ENETUNREACH: "unreachable",
    errno.EHOSTUNREACH: "unreachable",
    errno.EACCES: "prohibit",
    errno.EINVAL: "blackhole",
    errno.EXDEV: "blackhole",
}


class Decision(NamedTuple):
    #: Such as "local" or "unicast". No route is "unreachable", and so is an IPv4 packet that comes
    #: in where forwarding is off. One that comes in with a martian source is "blackhole".
    type: str
    ifindex: int | None = None
    #: None if the destination is on the link.
    gateway: str | None = None
    #: The address that a socket would be given, if it has none.
    preferred_source: str | None = None


def get(
    daddr: str,
    saddr: str | None = None,
    *,
    iif: int = 0,
    oif: int = 0,
    mark: int = 0,
    sport: int = 0,
    dport: int = 0,
) -> Decision:
    """For a packet that came in by the device `iif`, or else for one that is sent from here."""
    destination, source = packed(daddr), packed(saddr) if saddr else b""
    family = netlink.family_of(daddr)
    request = _RTMSG.pack(family, 8 * len(destination), 8 * len(source), 0, 0, 0, 0, 0, 0)
    keys = {
        _DST: destination,
        _SRC: source,
        _IIF: u32(iif),
        _OIF: u32(oif),
        _MARK: u32(mark),
        _IP_PROTO: bytes([socket.IPPROTO_TCP]),
        _SPORT: sport.to_bytes(2, "big"),
        _DPORT: dport.to_bytes(2, "big"),
    }
    request += b"".join(attribute(kind, value) for kind, value in keys.items() if value)
    try:
        reply = netlink.get(netlink.ROUTE, _GETROUTE, request)
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
        return Decision(_REFUSALS[error.errno])
    found = netlink.attributes(reply, _RTMSG.size)
    # RTA_VIA is a gateway of the other family, which it names first.
    gateway = found.get(_GATEWAY) or found.get(_VIA, b"")[2:]
    return Decision(
        type=_TYPES.get(_RTMSG.unpack_from(reply)[7], "unknown"),
        ifindex=number(found.get(_OIF, b"")) or None,
        gateway=netlink.unpacked(gateway) if gateway else None,
        preferred_source=netlink.unpacked(found[_PREFSRC]) if _PREFSRC in found else None,
    )
