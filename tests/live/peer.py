"""Another machine: a tap device that the test answers from, or leaves silent."""

import fcntl
import os
import select
import socket
import struct
from ipaddress import ip_address

from tests.live.actors import PATIENCE_S

HERE = {4: "203.0.113.1", 6: "2001:db8:2::1"}
PEER = {4: "203.0.113.2", 6: "2001:db8:2::2"}
_SET_INTERFACE, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002
_SYN, _RST, _ACK = 0x02, 0x04, 0x10
_ETHERNET = 14
_HERE_MAC, _PEER_MAC = "02:00:00:00:00:01", "02:00:00:00:00:02"


def _checksum(data):
    total = sum(struct.unpack(f"!{(len(data) + 1) // 2}H", data + bytes(len(data) % 2)))
    return struct.pack("!H", 0xFFFF - (total % 0xFFFF or 0xFFFF))


class Peer:
    def __init__(self, namespace, ip):
        self._ip = ip
        self._fd = namespace.inside(lambda: os.open("/dev/net/tun", os.O_RDWR))
        fcntl.ioctl(self._fd, _SET_INTERFACE, struct.pack("16sH22x", b"tap0", _TAP_WITHOUT_HEADER))
        namespace.ip(
            f"address add {HERE[ip]}/{24 if ip == 4 else '64 nodad'} dev tap0",
            f"link set tap0 address {_HERE_MAC} up",
            f"neighbour add {PEER[ip]} lladdr {_PEER_MAC} dev tap0",
        )
        self._header_bytes = 20 if ip == 4 else 40

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.close(self._fd)

    def await_syn(self, flags=_SYN):
        while select.select([self._fd], [], [], PATIENCE_S)[0]:
            frame = os.read(self._fd, 2048)
            packet = frame[_ETHERNET:]
            is_tcp = packet[0] >> 4 == self._ip and packet[9 if self._ip == 4 else 6] == 6
            if is_tcp and packet[self._header_bytes + 13] == flags:
                self._frame = frame
                return
        raise AssertionError("no SYN came")

    def connect(self, port):
        self._send_segment(999, port, 1000, 0, _SYN)
        self.await_syn(_SYN | _ACK)
        self._answer(_ACK, sent=1)

    def reset(self):
        self._answer(_RST | _ACK)

    def accept(self):
        self._answer(_SYN | _ACK)

    def abort(self):
        """Resets the connection that it has accepted."""
        self._answer(_RST | _ACK, sent=1)

    def acknowledge(self, count):
        """So many sequence numbers of the connection that it has accepted."""
        self._answer(_ACK, sent=1, received=count)

    def collide(self, port, timestamp):
        """Sends a SYN of its own, with the sequence number of the one that it last saw."""
        (seq,) = struct.unpack_from("!4xI", self._frame, _ETHERNET + self._header_bytes)
        options = struct.pack("!BBBBI4x", 1, 1, 8, 10, timestamp) if timestamp else b""
        self._send_segment(999, port, seq, 0, _SYN, options)

    def prohibit(self):
        protocol, kind, code = (1, 3, 13) if self._ip == 4 else (58, 1, 1)
        self._send(protocol, struct.pack("!BB6x", kind, code) + self._frame[_ETHERNET:], 2)

    def _answer(self, flags, sent=0, received=0):
        theirs, ours, seq = struct.unpack_from("!HHI", self._frame, _ETHERNET + self._header_bytes)
        self._send_segment(ours, theirs, 1000 + sent, (seq + 1 + received) % 2**32, flags)

    def _send_segment(self, source, destination, seq, ack, flags, options=b""):
        fields = (source, destination, seq, ack, (5 + len(options) // 4) << 4, flags, 65535)
        self._send(socket.IPPROTO_TCP, struct.pack("!HHIIBBH4x", *fields) + options, 16)

    def _send(self, protocol, payload, checksum_at):
        addresses = ip_address(PEER[self._ip]).packed + ip_address(HERE[self._ip]).packed
        covered = b"" if protocol == 1 else addresses + struct.pack("!HH", protocol, len(payload))
        payload = payload[:checksum_at] + _checksum(covered + payload) + payload[checksum_at + 2 :]
        if self._ip == 4:
            start = struct.pack("!BxH4xBB", 0x45, 20 + len(payload), 64, protocol)
            header = start + _checksum(start + addresses) + addresses
        else:
            header = struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64) + addresses
        kind = "0800" if self._ip == 4 else "86dd"
        link = bytes.fromhex(f"{_HERE_MAC}{_PEER_MAC}{kind}".replace(":", ""))
        os.write(self._fd, link + header + payload)
