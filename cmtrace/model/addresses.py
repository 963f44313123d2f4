"""Addresses as the programs hold them: IPv6, or IPv4 mapped into it."""

import socket

IPV4_MAPPED = bytes(10) + b"\xff\xff"
WILDCARDS = ("0.0.0.0", "::")
UNKNOWN_ADDRESS = b"\xff" * 16


def address_text(raw: bytes) -> str | None:
    if raw.startswith(IPV4_MAPPED):
        return socket.inet_ntop(socket.AF_INET, raw[12:])
    return None if raw == UNKNOWN_ADDRESS else socket.inet_ntop(socket.AF_INET6, raw)


def is_loopback(address: str | None) -> bool:
    return address == "::1" or (address or "").startswith("127.")


def address_of_gid(gid: str | None) -> str | None:
    """RoCE's GIDs are IPv6 addresses, or IPv4 ones mapped into that."""
    return gid and (gid.removeprefix("::ffff:") if "." in gid else gid)


def gid_of_address(address: str) -> str:
    return address if ":" in address else f"::ffff:{address}"
