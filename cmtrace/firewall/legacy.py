"""Which tables of iptables-legacy are in use, and whether they have changed."""

import ctypes
import errno
import os
import socket
import struct
import zlib
from typing import NamedTuple

from cmtrace.firewall.facts import NET
from cmtrace.firewall.finding import Unreadable
from cmtrace.host.syscalls import libc

_GET_INFO, _GET_ENTRIES = 64, 65
#: struct ipt_getinfo: the name, the hooks and where their chains are, and the table's size.
_INFO = struct.Struct("32s48xI")
#: The start of struct ipt_get_entries.
_ENTRIES = struct.Struct("32sI4x")
_NO_COUNTS = bytes(16)


class _Layout(NamedTuple):
    names: str
    family: int
    level: int
    #: Where an entry has its size, and its counters.
    size_at: int
    counters_at: int


_LAYOUTS = {
    4: _Layout("ip_tables_names", socket.AF_INET, socket.IPPROTO_IP, 90, 96),
    6: _Layout("ip6_tables_names", socket.AF_INET6, socket.IPPROTO_IPV6, 142, 152),
}


def table_names(ip_version: int) -> list[str]:
    """To ask for any other table would register it, and might load a module."""
    try:
        return (NET / _LAYOUTS[ip_version].names).read_text().split()
    except FileNotFoundError:
        return []
    except PermissionError:
        raise Unreadable("it needs root or CAP_DAC_READ_SEARCH") from None


def _get(layout: _Layout, option: int, buffer: bytearray) -> None:
    """Python's getsockopt() cannot pass a request in."""
    size, shared = ctypes.c_uint32(len(buffer)), (ctypes.c_char * len(buffer)).from_buffer(buffer)
    with socket.socket(layout.family, socket.SOCK_DGRAM) as handle:
        if libc.getsockopt(handle.fileno(), layout.level, option, shared, ctypes.byref(size)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def checksum(ip_version: int, table: str) -> object:
    """Of its rules, without their counters."""
    layout = _LAYOUTS[ip_version]
    info = bytearray(_INFO.pack(table.encode(), 0))
    _get(layout, _GET_INFO, info)
    size = _INFO.unpack(info)[1]
    entries = bytearray(_ENTRIES.size + size)
    _ENTRIES.pack_into(entries, 0, table.encode(), size)
    try:
        _get(layout, _GET_ENTRIES, entries)
    except OSError as error:
        if error.errno != errno.EAGAIN:
            raise
        return object()  # it is changing, so this equals no other
    at = _ENTRIES.size
    while at < len(entries):
        entries[at + layout.counters_at : at + layout.counters_at + len(_NO_COUNTS)] = _NO_COUNTS
        at += struct.unpack_from("H", entries, at + layout.size_at)[0]
    return size, zlib.crc32(entries)
