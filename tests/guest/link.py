"""A link between two guests, made of socket pairs. It reads the CM's messages, and loses some."""

import select
import socket
import struct
import time
from typing import NamedTuple

from tests.guest.two_hosts import MEETING
from tests.rdma import mads

_NAMES = {attribute: name for name, attribute in mads.ATTRIBUTES.items()}
_IPV4, _ROCE_PORT, _CM_CLASS = 0x0800, 4791, 7
#: Where each header starts in a frame. The datagram's header lies between the last two.
_IP, _UDP, _TRANSPORT, _MAD = 14, 34, 42, 62


class Cable(NamedTuple):
    mac: str
    plug: socket.socket


class Crossing(NamedTuple):
    """A message of the CM that one guest sent."""

    sender: str
    name: str
    #: The server's port, which only the connection's REQ gives.
    port: int
    comm_id: int
    #: Of a REQ or a REP.
    qpn: int | None
    lost: bool


class Link:
    def __init__(self, hosts, losses):
        """`losses` has a port and a message's name for each message that is to be lost once."""
        self.crossings, self.cables = [], {}
        self._losses = set(losses)
        self._hosts, self._ports, self._waiting = {}, {}, {}
        for number, host in enumerate(hosts, 1):
            ours, plug = socket.socketpair()
            self._hosts[ours] = host
            self.cables[host] = Cable(f"02:00:00:00:00:{number:02}", plug)

    def close(self):
        for each in (*self._hosts, *(cable.plug for cable in self.cables.values())):
            each.close()

    def carry(self, patience_s):
        """Until a guest is gone: the other can then wait for nothing. Call it once both run."""
        for cable in self.cables.values():
            cable.plug.close()
        deadline = time.monotonic() + patience_s
        while (left_s := deadline - time.monotonic()) > 0:
            for source in select.select(self._hosts, [], [], left_s)[0]:
                try:
                    self._pass_on(source, _receive(source))
                except ConnectionError:
                    return

    def _pass_on(self, source, frame):
        (destination,) = self._hosts.keys() - {source}
        if _number(frame, 12, 2) != MEETING:
            if not (_is_of_the_cm(frame) and self._note(self._hosts[source], frame[_MAD:]).lost):
                _send(destination, frame)
        elif destination in self._waiting:
            _send(source, self._waiting.pop(destination))
            _send(destination, frame)
        else:
            self._waiting[source] = frame

    def _note(self, sender, mad):
        name, body = _NAMES[_number(mad, 16, 2)], mad[24:]
        ids = struct.unpack_from(">II", body)
        if name == "REQ":
            self._ports[ids[0]] = _number(body, 14, 2)
        port = self._ports.get(ids[0]) or self._ports[ids[1]]
        qpn = {"REQ": _number(body, 32, 3), "REP": _number(body, 12, 3)}.get(name)
        lost = (port, name) in self._losses
        self._losses.discard((port, name))
        self.crossings.append(Crossing(sender, name, port, ids[0], qpn, lost))
        return self.crossings[-1]


def _number(data, offset, size):
    return int.from_bytes(data[offset : offset + size], "big")


def _is_of_the_cm(frame):
    return (
        _number(frame, 12, 2) == _IPV4
        and frame[_IP + 9] == socket.IPPROTO_UDP
        and _number(frame, _UDP + 2, 2) == _ROCE_PORT
        and _number(frame, _TRANSPORT + 5, 3) == 1  # the queue pair for management
        and frame[_MAD + 1] == _CM_CLASS
    )


def _receive(source):
    """QEMU puts its length before each frame."""
    if not (length := source.recv(4, socket.MSG_WAITALL)):
        raise ConnectionResetError
    return source.recv(int.from_bytes(length, "big"), socket.MSG_WAITALL)


def _send(destination, frame):
    destination.sendall(len(frame).to_bytes(4, "big") + frame)
