"""Builds CM messages by the specification's offsets, which count from the end of the header."""

import socket
import struct

ATTRIBUTES = {"REQ": 0x10, "MRA": 0x11, "REJ": 0x12, "REP": 0x13, "RTU": 0x14, "DREQ": 0x15}
ATTRIBUTES |= {"DREP": 0x16, "SIDR_REQ": 0x17, "SIDR_REP": 0x18, "LAP": 0x19, "APR": 0x1A}


def build(name, transaction=1, sender=0, receiver=0, fields=None):
    """`fields` has bytes by their offset."""
    body = bytearray(struct.pack(">II224x", sender, receiver))
    for offset, value in (fields or {}).items():
        body[offset : offset + len(value)] = value
    attribute = ATTRIBUTES.get(name, name)
    return struct.pack(">BBBB4xQH6x", 1, 7, 2, 3, transaction, attribute) + body


def request(source, destination, service_id, sender, data=b"", resends=2):
    """From port 40000. It tells the receiver to wait only 67 ms for each answer."""
    source, destination = socket.inet_aton(source), socket.inet_aton(destination)
    mapped = bytes(10) + b"\xff\xff"
    header = struct.pack(">BBH12x4s12x4s", 0, 4 << 4, 40000, source, destination)
    fields = {
        8: service_id.to_bytes(8, "big"),
        16: b"far away",
        32: (sender & 0xFFFFFF).to_bytes(3, "big"),
        43: bytes([14 << 3]),
        47: bytes([14 << 3]),
        48: b"\xff\xff" + bytes([3 << 4, resends << 4]) + b"\xff" * 4,
        56: mapped + source + mapped + destination,
        93: bytes([64, 0, 14 << 3]),
        140: header + data,
    }
    return build("REQ", sender, sender, fields=fields)


def answer(name, to, sender=0, fields=None):
    transaction, asker = struct.unpack_from(">8xQ8xI", to)
    return build(name, transaction, sender, asker, fields)


def reject(to, reason, ari=b"", data=b""):
    fields = {9: bytes([len(ari) << 1]), 10: reason.to_bytes(2, "big"), 12: ari, 84: data}
    return answer("REJ", to, fields=fields)
