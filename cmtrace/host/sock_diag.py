"""Asks the kernel for the TCP sockets of the calling thread's namespace, as `ss` does."""

import socket
import struct
from collections.abc import Iterable
from ctypes import sizeof
from itertools import product
from pathlib import Path
from typing import NamedTuple

from cmtrace.host import netlink
from cmtrace.host.netlink import Endpoint
from cmtrace.host.syscalls import U8, U16, U32, c_struct
from cmtrace.model.addresses import IPV4_MAPPED
from cmtrace.model.memo import Memo

_BY_FAMILY = 20
_LISTEN = 1 << 10
_SKMEMINFO, _SKV6ONLY = 7, 11
_BYTECODE, _LPORT_AT_LEAST, _LPORT_AT_MOST, _REMOTE_IS = 1, 2, 3, 8
_ANY_COOKIE = (0xFFFFFFFF, 0xFFFFFFFF)
_STATES = (
    "", "ESTABLISHED", "SYN_SENT", "SYN_RECV", "FIN_WAIT1", "FIN_WAIT2", "TIME_WAIT", "CLOSE",
    "CLOSE_WAIT", "LAST_ACK", "LISTEN", "CLOSING", "NEW_SYN_RECV", "BOUND_INACTIVE",
)  # fmt: skip
_ALL_BUT_LISTEN = (1 << len(_STATES)) - 2 - _LISTEN
#: The family, state, ports, addresses, queues and inode of an inet_diag_msg.
_BRIEF = struct.Struct("!BB2xHH16s16s16x4s4s4x4s")

# fmt: off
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


class Socket(NamedTuple):
    #: One that is only bound is in CLOSE, and is listed since Linux 6.8.
    state: str
    laddr: str
    lport: int
    raddr: str
    rport: int
    #: 0 if no process has it: it is closed, or not accepted yet.
    inode: int
    unread_bytes: int = 0
    bytes_to_send: int = 0


def _parse(message: bytes) -> Listening:
    found = _Socket.from_buffer_copy(message)
    attributes = netlink.attributes(message, sizeof(found))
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
    request = _Request(protocol=socket.IPPROTO_TCP, extensions=1 << _SKMEMINFO - 1, states=_LISTEN)
    for port, request.family in product(ports, (socket.AF_INET, socket.AF_INET6)):
        request.id.sport = socket.htons(port)
        found += map(_parse, netlink.dump(netlink.SOCK_DIAG, _BY_FAMILY, bytes(request)))
    return found


def _unmapped(address: bytes) -> str:
    return netlink.unpacked(address.removeprefix(IPV4_MAPPED))


_TEXTS = {
    socket.AF_INET: Memo[bytes, str](lambda address: netlink.unpacked(address[:4])),
    socket.AF_INET6: Memo(_unmapped),
}


def _socket(message: bytes) -> Socket:
    family, state, lport, rport, laddr, raddr, unread, to_send, inode = _BRIEF.unpack_from(message)
    ends = _TEXTS[family][laddr], lport, _TEXTS[family][raddr], rport
    return Socket(_STATES[state], *ends, *map(netlink.number, (inode, unread, to_send)))


def _filter(lports: range | None, raddr: str | None, rport: int | None) -> bytes:
    """A program of tests. Each goes on to the next, or rejects by jumping past the end."""
    tests = []
    if lports:
        tests.append((_LPORT_AT_LEAST, struct.pack("2xH", lports[0])))
        tests.append((_LPORT_AT_MOST, struct.pack("2xH", lports[-1])))
    if raddr or rport is not None:
        family, address = (netlink.family_of(raddr), netlink.packed(raddr)) if raddr else (0, b"")
        condition = struct.pack("BBi", family, 8 * len(address), -1 if rport is None else rport)
        tests.append((_REMOTE_IS, condition + address))
    program = b""
    for code, operand in tests:
        length = 4 + len(operand)
        program = struct.pack("BBH", code, length, length + len(program) + 4) + operand + program
    return netlink.attribute(_BYTECODE, program) if program else b""


def sockets(
    lports: range | None = None, raddr: str | None = None, rport: int | None = None
) -> list[Socket]:
    """All but listeners. An IPv6 socket that speaks IPv4 has IPv4 addresses here."""
    if lports is not None and not lports:
        return []
    found: list[Socket] = []
    program = _filter(lports, raddr, rport)
    for family in sorted({netlink.family_of(raddr or ""), socket.AF_INET6}):
        request = _Request(family=family, protocol=socket.IPPROTO_TCP, states=_ALL_BUT_LISTEN)
        found += map(_socket, netlink.dump(netlink.SOCK_DIAG, _BY_FAMILY, bytes(request) + program))
    return found


def lookup(local: Endpoint, remote: Endpoint) -> Socket | None:
    """The socket with exactly this tuple, unless it is bound to a device. No table is walked."""
    request = _Request(family=netlink.family_of(local[0]), protocol=socket.IPPROTO_TCP)
    request.id.sport, request.id.dport = socket.htons(local[1]), socket.htons(remote[1])
    request.id.src = tuple(netlink.packed(local[0]))
    request.id.dst = tuple(netlink.packed(remote[0]))
    request.id.cookie = _ANY_COOKIE
    reply = netlink.find(netlink.SOCK_DIAG, _BY_FAMILY, bytes(request))
    found = _socket(reply) if reply else None
    # The kernel falls back on a listener, as it would for a packet.
    return found if found and found.state != "LISTEN" else None


def listen_counters(process: Path = Path("/proc/thread-self")) -> tuple[int, int]:
    """The ListenOverflows and ListenDrops of the process's namespace."""
    names, numbers = (process / "net/netstat").read_text().splitlines()[:2]
    counters = dict(zip(names.split(), numbers.split(), strict=True))
    return int(counters["ListenOverflows"]), int(counters["ListenDrops"])


def somaxconn() -> int:
    return int(Path("/proc/sys/net/core/somaxconn").read_text())
