"""Asks the kernel for the listeners of the calling thread's namespace, as `ss` does."""

import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cmtrace.kernel.names import IPV4_MAPPED

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP, _ERROR, _DONE = 4, 20, 0x301, 2, 3
_LISTEN = 1 << 10
_SKMEMINFO, _SKV6ONLY = 7, 11
_MESSAGE = struct.Struct("=4x2s2x16s32xII4xI")


class Listening(NamedTuple):
    inode: int
    #: IPv6, or IPv4 mapped into it.
    address: bytes
    port: int
    v6_only: bool
    queue_depth: int
    queue_limit: int
    drops: int


def _messages(link: socket.socket) -> Iterator[bytes]:
    while True:
        data, at = link.recv(1 << 16), 0
        while at < len(data):
            length, kind = struct.unpack_from("IH", data, at)
            if kind in (_DONE, _ERROR):
                if number := -struct.unpack_from("i", data, at + 16)[0]:
                    raise OSError(number, os.strerror(number))
                return
            yield data[at + 16 : at + length]
            at += length + -length % 4


def _parse(message: bytes) -> Listening:
    port, address, depth, limit, inode = _MESSAGE.unpack_from(message)
    attributes, at = {}, _MESSAGE.size
    while at < len(message):
        length, kind = struct.unpack_from("HH", message, at)
        attributes[kind] = message[at + 4 : at + length]
        at += length + -length % 4
    if message[0] == socket.AF_INET:
        address = IPV4_MAPPED + address[:4]
    drops = struct.unpack_from("32xI", attributes[_SKMEMINFO])[0]
    v6_only = any(attributes.get(_SKV6ONLY, b""))
    return Listening(inode, address, int.from_bytes(port, "big"), v6_only, depth, limit, drops)


def listening() -> list[Listening]:
    found: list[Listening] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link:
        for family in (socket.AF_INET, socket.AF_INET6):
            request = struct.pack(
                "BBBxI48x", family, socket.IPPROTO_TCP, 1 << _SKMEMINFO - 1, _LISTEN
            )
            link.send(struct.pack("IHH8x", 16 + len(request), _BY_FAMILY, _DUMP) + request)
            found += map(_parse, _messages(link))
    return found


def listen_counters() -> tuple[int, int]:
    """The namespace's ListenOverflows and ListenDrops."""
    names, numbers = Path("/proc/thread-self/net/netstat").read_text().splitlines()[:2]
    counters = dict(zip(names.split(), numbers.split(), strict=True))
    return int(counters["ListenOverflows"]), int(counters["ListenDrops"])


def somaxconn() -> int:
    return int(Path("/proc/sys/net/core/somaxconn").read_text())
