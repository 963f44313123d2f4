"""What connection tracking knows in the calling thread's namespace. No module is ever loaded."""

import re
import socket
from typing import NamedTuple

from cmtrace.host import modules, netlink, procnet
from cmtrace.host.netlink import Endpoint, attribute, attributes, nested, packed, unpacked

_CT_GET = 1 << 8 | 1
_TUPLE_ORIG, _TUPLE_REPLY = 1, 2
_TUPLE_IP, _TUPLE_PROTO = 1, 2
_PROTO_NUM, _SRC_PORT, _DST_PORT = 1, 2, 3
#: The attributes for a source and a destination.
_ADDRESSES: dict[int, tuple[int, int]] = {socket.AF_INET: (1, 2), socket.AF_INET6: (3, 4)}
_LISTED_TUPLE = r"src=(\S+) dst=(\S+) sport=(\d+) dport=(\d+)"


class Ends(NamedTuple):
    source: Endpoint
    destination: Endpoint


class State(NamedTuple):
    count: int  # type: ignore[assignment]  # it hides tuple.count()
    #: For all namespaces, though each may have that many.
    max: int
    #: Since the namespace was made. None if the kernel does not show them.
    drop: int | None
    insert_failed: int | None


def _encode(ends: Ends, family: int) -> bytes:
    addresses = map(
        attribute, _ADDRESSES[family], (packed(address) for address, _ in ends), strict=True
    )
    ports = map(
        attribute,
        (_SRC_PORT, _DST_PORT),
        (port.to_bytes(2, "big") for _, port in ends),
        strict=True,
    )
    protocol = attribute(_PROTO_NUM, bytes([socket.IPPROTO_TCP]))
    return nested(
        _TUPLE_ORIG, nested(_TUPLE_IP, *addresses), nested(_TUPLE_PROTO, protocol, *ports)
    )


def _decode(content: bytes, family: int) -> Ends:
    parts = attributes(content)
    addresses, ports = attributes(parts[_TUPLE_IP]), attributes(parts[_TUPLE_PROTO])
    source, destination = (unpacked(addresses[kind]) for kind in _ADDRESSES[family])
    sport, dport = (int.from_bytes(ports[kind], "big") for kind in (_SRC_PORT, _DST_PORT))
    return Ends((source, sport), (destination, dport))


def _asked(ends: Ends) -> list[Ends]:
    """The kernel finds an entry by either of its tuples, whichever the request calls it."""
    family = netlink.family_of(ends.source[0])
    request = bytes([family, 0, 0, 0]) + _encode(ends, family)
    if not (reply := netlink.find(netlink.NETFILTER, _CT_GET, request)):
        return []
    found = attributes(reply, 4)
    return [_decode(found[kind], family) for kind in (_TUPLE_ORIG, _TUPLE_REPLY)]


def _listed(ends: Ends) -> list[Ends]:
    ports = f" sport={ends.source[1]} dport={ends.destination[1]} "
    for line in procnet.table("nf_conntrack"):
        if ports in line and " tcp " in line and " zone" not in line.replace(" zone=0 ", " "):
            tuples = [
                Ends((unpacked(packed(src)), int(sport)), (unpacked(packed(dst)), int(dport)))
                for src, dst, sport, dport in re.findall(_LISTED_TUPLE, line)
            ]
            if ends in tuples:
                return tuples
    return []


def translated(ends: Ends) -> Ends | None:
    """What NAT makes of a packet, in either direction of its connection. None with no entry.

    An OSError means that there may be an entry which we cannot see.
    """
    if not procnet.setting("netfilter/nf_conntrack_count"):
        return None
    try:
        tuples = _asked(ends) if modules.safe_to_use("nf_conntrack_netlink") else _listed(ends)
    except OSError:
        if modules.is_loadable("nf_conntrack") and not modules.is_loadable("nf_nat"):
            return None
        raise
    if not tuples:
        return None
    original, reply = tuples
    opposite = reply if ends == original else original
    return Ends(opposite.destination, opposite.source)


def drop_counts() -> tuple[int, int] | None:
    """Its counters `drop` and `insert_failed`. None if the kernel does not show them."""
    try:
        names, *cpus = map(str.split, procnet.table("stat/nf_conntrack"))
    except OSError:
        return None
    columns = map(names.index, ("drop", "insert_failed"))
    drop, insert_failed = (sum(int(cpu[column], 16) for cpu in cpus) for column in columns)
    return drop, insert_failed


def state() -> State | None:
    count, limit = (procnet.setting(f"netfilter/nf_conntrack_{name}") for name in ("count", "max"))
    if count is None or limit is None:
        return None
    drop, insert_failed = drop_counts() or (None, None)
    return State(count, limit, drop, insert_failed)
