"""Questions to the kernel over netlink, about the calling thread's network namespace."""

import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator

#: An address and a port.
Endpoint = tuple[str, int]

ROUTE, SOCK_DIAG, NETFILTER, RDMA = 0, 4, 12, 20
_REQUEST, _ACK, _DUMP = 0x1, 0x4, 0x300
_ERROR, _DONE = 2, 3
_NESTED, _TYPE_MASK = 0x8000, 0x3FFF
_SOL_NETLINK, _GET_STRICT_CHK = 270, 12
_HEADER = struct.Struct("IHHII")
_ATTRIBUTE = struct.Struct("HH")


def attribute(kind: int, content: bytes) -> bytes:
    length = _ATTRIBUTE.size + len(content)
    return _ATTRIBUTE.pack(length, kind) + content + bytes(-length % 4)


def nested(kind: int, *members: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(members))


def each_attribute(data: bytes, at: int = 0) -> Iterator[tuple[int, bytes]]:
    """The type and content of each, in order: for a list, in which types repeat."""
    while at + _ATTRIBUTE.size <= len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, at)
        if length < _ATTRIBUTE.size:
            return
        yield kind & _TYPE_MASK, data[at + _ATTRIBUTE.size : at + length]
        at += length + 3 & ~3


def attributes(data: bytes, at: int = 0) -> dict[int, bytes]:
    return dict(each_attribute(data, at))


def u32(value: int) -> bytes:
    """In the host's byte order, as is `number()`. Netfilter's numbers are big-endian instead."""
    return struct.pack("I", value)


def number(content: bytes, signed: bool = False) -> int:
    return int.from_bytes(content, sys.byteorder, signed=signed)


def text(content: bytes) -> str:
    return content.partition(b"\0")[0].decode(errors="backslashreplace")


def family_of(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def packed(address: str) -> bytes:
    return socket.inet_pton(family_of(address), address)


def unpacked(address: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(address) == 4 else socket.AF_INET6, address)


def _replies(protocol: int, kind: int, flags: int, request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as link:
        if protocol == ROUTE:
            # Without this, the kernel ignores most of a dump's filters.
            link.setsockopt(_SOL_NETLINK, _GET_STRICT_CHK, 1)
        link.send(_HEADER.pack(_HEADER.size + len(request), kind, flags, 0, 0) + request)
        while True:
            data, at = link.recv(1 << 16), 0
            while at < len(data):
                length, reply, _, _, _ = _HEADER.unpack_from(data, at)
                content = data[at + _HEADER.size : at + length]
                if reply in (_DONE, _ERROR):
                    if code := -number(content[:4], signed=True):
                        raise OSError(code, os.strerror(code))
                    return
                yield content
                at += length + 3 & ~3


def get(protocol: int, kind: int, request: bytes) -> bytes:
    """The one reply, without its netlink header. A refusal is an OSError."""
    return next(_replies(protocol, kind, _REQUEST, request), b"")


def confirm(protocol: int, kind: int, request: bytes) -> None:
    """For a request whose success has no reply. A refusal is an OSError."""
    next(_replies(protocol, kind, _REQUEST | _ACK, request), None)


def find(protocol: int, kind: int, request: bytes) -> bytes | None:
    """As `get()`, but None if there is no such thing."""
    try:
        return get(protocol, kind, request)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise
        return None


def dump(protocol: int, kind: int, request: bytes) -> Iterator[bytes]:
    """Each reply. The question is asked as the first is taken, in that thread's namespace."""
    return _replies(protocol, kind, _REQUEST | _DUMP, request)
