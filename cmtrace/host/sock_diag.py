"""Asks the kernel for the listeners of the calling thread's namespace, as `ss` does."""

import os
import socket
from collections.abc import Iterable, Iterator
from ctypes import c_int32, sizeof
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from cmtrace.host.syscalls import U8, U16, U32, c_struct
from cmtrace.model.addresses import IPV4_MAPPED

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP, _ERROR, _DONE = 4, 20, 0x301, 2, 3
_LISTEN = 1 << 10
_SKMEMINFO, _SKV6ONLY = 7, 11

# fmt: off
_Header = c_struct("nlmsghdr", length=U32, type=U16, flags=U16, seq=U32, pid=U32)
_Attribute = c_struct("nlattr", length=U16, type=U16)
_SocketId = c_struct(
    "inet_diag_sockid", sport=U16, dport=U16, src=U8 * 16, dst=U8 * 16, interface=U32,
    cookie=U32 * 2,
)
_Request = c_struct(
    "inet_diag_req_v2", family=U8, protocol=U8, extensions=U8, pad=U8, states=U32, id=_SocketId
)
_Socket = c_struct(
    "inet_diag_msg", family=U8, state=U8, timer=U8, retrans=U8, id=_SocketId, expires=U32,
    rqueue=U32, wqueue=U32, uid=U32, inode=U32,
)
_Memory = c_struct("sk_meminfo", amounts=U32 * 8, drops=U32)
# fmt: on


class Listening(NamedTuple):
    inode: int
    #: IPv6, or IPv4 mapped into it.
    address: bytes
    port: int
    v6_only: bool
    queue_depth: int
    queue_limit: int
    drops: int


def _parts(data: bytes, header: Any, at: int = 0) -> Iterator[tuple[int, bytes]]:
    """The type and content of each message or attribute."""
    while at < len(data):
        head = header.from_buffer_copy(data, at)
        yield head.type, data[at + sizeof(head) : at + head.length]
        at += head.length + -head.length % 4


def _messages(link: socket.socket) -> Iterator[bytes]:
    while True:
        for kind, content in _parts(link.recv(1 << 16), _Header):
            if kind in (_DONE, _ERROR):
                if number := -c_int32.from_buffer_copy(content).value:
                    raise OSError(number, os.strerror(number))
                return
            yield content


def _parse(message: bytes) -> Listening:
    found = _Socket.from_buffer_copy(message)
    attributes = dict(_parts(message, _Attribute, sizeof(found)))
    address = bytes(found.id.src)
    return Listening(
        inode=found.inode,
        address=IPV4_MAPPED + address[:4] if found.family == socket.AF_INET else address,
        port=socket.ntohs(found.id.sport),
        v6_only=any(attributes.get(_SKV6ONLY, b"")),
        queue_depth=found.rqueue,
        queue_limit=found.wqueue,
        drops=_Memory.from_buffer_copy(attributes[_SKMEMINFO]).drops,
    )


def listening(ports: Iterable[int] = (0,)) -> list[Listening]:
    """On these ports, of which 0 stands for all."""
    found: list[Listening] = []
    header = _Header(length=sizeof(_Header) + sizeof(_Request), type=_BY_FAMILY, flags=_DUMP)
    request = _Request(protocol=socket.IPPROTO_TCP, extensions=1 << _SKMEMINFO - 1, states=_LISTEN)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link:
        for port, request.family in product(ports, (socket.AF_INET, socket.AF_INET6)):
            request.id.sport = socket.htons(port)
            link.send(bytes(header) + bytes(request))
            found += map(_parse, _messages(link))
    return found


def listen_counters(process: Path = Path("/proc/thread-self")) -> tuple[int, int]:
    """The ListenOverflows and ListenDrops of the process's namespace."""
    names, numbers = (process / "net/netstat").read_text().splitlines()[:2]
    counters = dict(zip(names.split(), numbers.split(), strict=True))
    return int(counters["ListenOverflows"]), int(counters["ListenDrops"])


def somaxconn() -> int:
    return int(Path("/proc/sys/net/core/somaxconn").read_text())
