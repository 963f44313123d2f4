"""Just enough io_uring to connect or accept without the usual system call."""

import ctypes
import mmap
import os
import socket
import struct

_SETUP, _ENTER = 425, 426
_ACCEPT, _CONNECT = 13, 16
_ENTRIES_OFFSET = 0x10000000
_libc = ctypes.CDLL(None, use_errno=True)


def _perform(opcode, fd, address=0, length=0):
    parameters = ctypes.create_string_buffer(120)
    ring = _libc.syscall(_SETUP, 1, parameters)
    assert ring >= 0, os.strerror(ctypes.get_errno())
    (tail_at,) = struct.unpack_from("I", parameters, 44)
    (completions_at,) = struct.unpack_from("I", parameters, 100)
    with mmap.mmap(ring, 4096) as queues, mmap.mmap(ring, 64, offset=_ENTRIES_OFFSET) as entry:
        entry[:24] = struct.pack("B3xiQQ", opcode, fd, length, address)
        struct.pack_into("I", queues, tail_at, 1)
        assert _libc.syscall(_ENTER, ring, 1, 1, 1, None, 0) == 1
        (result,) = struct.unpack_from("8xi", queues, completions_at)
    os.close(ring)
    return result


def connect(connection, address, port):
    raw = struct.pack("H", socket.AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton(address))
    buffer = ctypes.create_string_buffer(raw)
    return _perform(_CONNECT, connection.fileno(), ctypes.addressof(buffer), len(raw))


def accept(listener):
    return _perform(_ACCEPT, listener.fileno())
