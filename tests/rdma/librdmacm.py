"""Just enough of librdmacm to take a connection one step at a time. No queue pair is made."""

import ctypes
import errno
import itertools
import select
import socket
import struct
import sys
from ctypes import byref, c_char_p, c_int, c_uint8, c_uint32, c_void_p
from functools import cache
from typing import NamedTuple

TCP, UDP = 0x106, 0x111
PATIENCE_S = 30

_qp_numbers = itertools.count(0x1000)


class _Parameters(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("length", c_uint8), ("limits", c_uint8 * 6), ("qpn", c_uint32))


class _Event(ctypes.Structure):
    _fields_ = (("id", c_void_p), ("listener", c_void_p), ("kind", c_int), ("status", c_int))


class Told(NamedTuple):
    """An event, as the application gets it."""

    event: str
    status: int = 0


@cache
def _library():
    library = ctypes.CDLL("librdmacm.so.1", use_errno=True)
    library.rdma_create_event_channel.restype = ctypes.POINTER(c_int)
    library.rdma_event_str.restype = c_char_p
    return library


def _call(name, *arguments):
    if getattr(_library(), f"rdma_{name}")(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"rdma_{name}: {errno.errorcode[number]}")


def _address(text, port):
    if ":" in text:
        raw = bytes(4) + socket.inet_pton(socket.AF_INET6, text) + bytes(4)
        return struct.pack("H", socket.AF_INET6) + port.to_bytes(2, "big") + raw
    raw = socket.inet_aton(text) + bytes(8)
    return struct.pack("H", socket.AF_INET) + port.to_bytes(2, "big") + raw


class Id:
    """An rdma_cm_id with an event channel of its own."""

    def __init__(self, port_space=TCP, handle=None):
        self._channel = _library().rdma_create_event_channel()
        self._handle = c_void_p(handle)
        self.qpn = next(_qp_numbers)
        if handle:
            _call("migrate_id", self._handle, self._channel)
        else:
            _call("create_id", self._channel, byref(self._handle), None, port_space)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        if self._handle:
            _call("destroy_id", self._handle)
            _library().rdma_destroy_event_channel(self._channel)
            self._handle = None

    @property
    def port(self):
        return socket.ntohs(_library().rdma_get_src_port(self._handle) & 0xFFFF)

    def bind(self, address, port=0):
        _call("bind_addr", self._handle, _address(address, port))

    def listen(self, address, port, backlog=8):
        self.bind(address, port)
        _call("listen", self._handle, backlog)
        return self

    def resolve_address(self, address, port, timeout_ms=10_000):
        _call("resolve_addr", self._handle, None, _address(address, port), timeout_ms)
        return self.told()

    def resolve(self, address, port):
        assert self.resolve_address(address, port) == Told("ADDR_RESOLVED")
        _call("resolve_route", self._handle, 10_000)
        assert self.told() == Told("ROUTE_RESOLVED")

    def request(self, data=b""):
        _call("connect", self._handle, self._parameters(data))

    def connect(self, address, port, data=b""):
        self.resolve(address, port)
        self.request(data)
        return self

    def establish(self):
        assert self.told() == Told("CONNECT_RESPONSE")
        _call("establish", self._handle)

    def next_request(self):
        told, handle = self._next(PATIENCE_S)
        assert told == Told("CONNECT_REQUEST")
        return Id(handle=handle)

    def accept(self, data=b""):
        _call("accept", self._handle, self._parameters(data))

    def reject(self, data=b""):
        _call("reject", self._handle, data, len(data))

    def disconnect(self):
        _call("disconnect", self._handle)

    def told(self, patience_s=PATIENCE_S):
        return self._next(patience_s)[0]

    def _parameters(self, data):
        return byref(_Parameters(data, len(data), qpn=self.qpn))

    def _next(self, patience_s):
        assert select.select([self._channel[0]], [], [], patience_s)[0], "no event came"
        pointer = ctypes.POINTER(_Event)()
        _call("get_cm_event", self._channel, byref(pointer))
        event = _Event.from_buffer_copy(pointer.contents)
        _call("ack_cm_event", pointer)
        name = _library().rdma_event_str(event.kind).decode().removeprefix("RDMA_CM_EVENT_")
        return Told(name, event.status), event.id


def join(listener, client):
    """Completes a connection that the client has asked for, and gives the server's end."""
    server = listener.next_request()
    server.accept()
    client.establish()
    assert server.told() == Told("ESTABLISHED")
    return server


if __name__ == "__main__":  # a client that binds its source address, and exits with the errno
    try:
        Id().bind(sys.argv[1])
    except OSError as error:
        sys.exit(error.errno)
