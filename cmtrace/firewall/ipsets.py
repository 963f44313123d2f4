"""Asks the kernel whether an ipset has a packet, as `ipset test` does. No set is ever listed."""

import socket
from collections.abc import Sequence

from cmtrace.firewall import nfnetlink
from cmtrace.firewall.view import View
from cmtrace.host import netlink
from cmtrace.host.netlink import attribute, attributes, each_attribute, nested

_LIST, _TEST, _HEADER = (6 << 8 | command for command in (7, 11, 12))
_PROTOCOL, _SETNAME, _TYPENAME, _FAMILY, _DATA, _MEMBERS = 1, 2, 3, 5, 7, 8
_IP, _PORT, _IP_PROTOCOL, _NAME, _IP2, _IFACE = 1, 4, 7, 18, 20, 23
_BIG_ENDIAN = 0x4000
#: The errors for an element that is not in the set, and for one outside a bitmap's range.
_MISSING, _OUT_OF_RANGE = 4103, 4352
_FAMILIES = {4: 2, 6: 10}


def _request(name: str) -> bytes:
    version = attribute(_PROTOCOL, b"\6")
    return nfnetlink.header(0) + version + attribute(_SETNAME, name.encode() + b"\0")


def _type_and_family(name: str) -> tuple[str, int]:
    found = attributes(netlink.get(netlink.NETFILTER, _HEADER, _request(name)), 4)
    return netlink.text(found[_TYPENAME]), found[_FAMILY][0]


def _sets_in(name: str) -> list[str]:
    return [
        netlink.text(attributes(member)[_NAME])
        for message in netlink.dump(netlink.NETFILTER, _LIST, _request(name))
        for _, member in each_attribute(attributes(message, 4).get(_MEMBERS, b""))
    ]


def _has(name: str, is_bitmap: bool, element: bytes) -> bool | None:
    try:
        netlink.confirm(netlink.NETFILTER, _TEST, _request(name) + nested(_DATA, element))
    except OSError as error:
        missing = error.errno == _MISSING or (is_bitmap and error.errno == _OUT_OF_RANGE)
        return False if missing else None
    return True


def _element(view: View, parts: Sequence[str], directions: Sequence[str]) -> bytes | None:
    element, address_kinds = b"", iter((_IP, _IP2))
    for part, direction in zip(parts, directions, strict=False):
        if part in ("ip", "net") and (address := view.address(f"{direction[0]}addr")):
            kind = (2 if ":" in address else 1) | _BIG_ENDIAN
            element += nested(next(address_kinds), attribute(kind, netlink.packed(address)))
        elif part == "port" and isinstance(port := view[f"{direction[0]}port"], int):
            element += attribute(_PORT | _BIG_ENDIAN, port.to_bytes(2, "big"))
            if len(parts) > 1:
                element += attribute(_IP_PROTOCOL, bytes([view.packet.protocol]))
        elif part == "iface" and not view.packet.bridged:
            if not (device := view["iifname" if direction == "src" else "oifname"]):
                return None
            element += attribute(_IFACE, f"{device}\0".encode())
        else:
            return None
    return element


def contains(view: View, name: str, directions: Sequence[str]) -> bool | None:
    """`directions` has "src" or "dst" for each part of an element."""
    try:
        kind, family = view.facts.ask(_type_and_family, name)
        members = view.facts.ask(_sets_in, name) if kind == "list:set" else None
    except OSError:
        return None
    if members is not None:
        found = [contains(view, member, directions) for member in members]
        return True if True in found else None if None in found else False
    storage, _, parts = kind.partition(":")
    other_family = family not in (socket.AF_UNSPEC, _FAMILIES[view.packet.ip_version])
    if other_family or len(directions) <= parts.count(","):
        return False
    element = _element(view, parts.split(","), directions)
    return view.facts.ask(_has, name, storage == "bitmap", element) if element else None
