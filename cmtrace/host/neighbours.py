"""Where the calling thread's namespace believes its neighbours to be."""

import socket
import struct

from cmtrace.host import netlink
from cmtrace.host.netlink import attribute, u32

_GETNEIGH = 30
_NDMSG = struct.Struct("B3xiHBB")
_DST, _LLADDR, _MASTER = 1, 2, 9
_PERMANENT = 0x80


def mac_of(address: str, ifindex: int) -> bytes | None:
    """None unless ARP or neighbour discovery has had an answer."""
    request = _NDMSG.pack(netlink.family_of(address), ifindex, 0, 0, 0)
    request += attribute(_DST, netlink.packed(address))
    reply = netlink.find(netlink.ROUTE, _GETNEIGH, request)
    return netlink.attributes(reply, _NDMSG.size).get(_LLADDR) if reply else None


def port_of(mac: bytes, bridge: int) -> int | None:
    """The port behind which a bridge has seen it, or the bridge itself for its own address."""
    request = _NDMSG.pack(socket.AF_BRIDGE, 0, 0, 0, 0)
    request += attribute(_LLADDR, mac) + attribute(_MASTER, u32(bridge))
    if not (reply := netlink.find(netlink.ROUTE, _GETNEIGH, request)):
        return None
    _, port, state, _, _ = _NDMSG.unpack_from(reply)
    return bridge if state & _PERMANENT else int(port)
