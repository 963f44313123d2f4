"""Decodes the connection manager's datagrams. They come from the network: any 256 bytes will do."""

import socket
from collections.abc import Sequence
from typing import NamedTuple

from cmtrace.model.addresses import address_text
from cmtrace.rdma import vocabulary

SIZE = 256
REQUESTS = ("REQ", "SIDR_REQ")
_NAMES = dict(enumerate(vocabulary.MESSAGES, vocabulary.FIRST_MESSAGE))
_PRIVATE_DATA_AT = {"REQ": 164, "MRA": 34, "REJ": 108, "REP": 60, "RTU": 32, "DREQ": 36, "DREP": 32}
_PRIVATE_DATA_AT |= {"SIDR_REQ": 40, "SIDR_REP": 120, "LAP": 88, "APR": 108}
_ARI_BYTES = 72
_IP_HEADER_BYTES = 36
#: The top 48 bits of the service ids that hold an IP port: rdma_cm's range, and its IPoIB space.
_IP_PORT_SPACES = {*range(0x100, 0x200), 0x2}
_ANSWERED = ("REQ", "REP", "another message")
_TRANSPORTS = ("RC", "UC", "RD", "XRC")
_REASONS_WITH_A_GID = (12, 18, 24, 25)
_REASON_WITH_AN_MTU = 26


class Addresses(NamedTuple):
    """What rdma_cm puts ahead of the application's data in a request."""

    source: str | None
    source_port: int
    destination: str | None
    port: int


class Mad(NamedTuple):
    """An id of 0 is one that the message does not carry."""

    name: str
    transaction: int
    sender_id: int = 0
    receiver_id: int = 0
    #: Its other fields, in words.
    summary: str | None = None
    private_data: bytes = b""
    #: The reason of a REJ, or the status of a SIDR_REP or an APR.
    status: int = 0
    sender_qpn: int | None = None
    service_id: int | None = None
    pkey: int | None = None
    sender_gid: str | None = None
    receiver_gid: str | None = None
    addresses: Addresses | None = None
    #: A REJ's additional reject information, in words.
    ari: str | None = None

    @property
    def refuses(self) -> bool:
        return self.name == "REJ" or self.status != 0


def gid_text(raw: bytes) -> str | None:
    return socket.inet_ntop(socket.AF_INET6, raw) if any(raw) else None


def decode(raw: bytes) -> Mad:
    def number(at: int, size: int) -> int:
        return int.from_bytes(raw[at : at + size], "big")

    attribute, transaction = number(16, 2), number(8, 8)
    if not (name := _NAMES.get(attribute)):
        return Mad("UNKNOWN", transaction, summary=f"attribute {attribute:#06x}")
    private_data = raw[_PRIVATE_DATA_AT[name] :]
    mad = Mad(name, transaction, number(24, 4), number(28, 4), private_data=private_data)
    match name:
        case "REQ":
            transport, mtu = _TRANSPORTS[raw[67] >> 1 & 3], _mtu(raw[74] >> 4)
            return _request(mad, number(32, 8))._replace(
                summary=f"{transport}, {mtu}, {_depths(raw[59], raw[63])}",
                sender_qpn=number(56, 3),
                pkey=number(72, 2),
                sender_gid=gid_text(raw[80:96]),
                receiver_gid=gid_text(raw[96:112]),
            )
        case "SIDR_REQ":
            return _request(mad, number(32, 8))._replace(pkey=number(28, 2))
        case "REP":
            return mad._replace(summary=_depths(raw[48], raw[49]), sender_qpn=number(36, 3))
        case "MRA":
            wait_s = 4.096e-6 * 2 ** (raw[33] >> 3)
            answered = _pick(_ANSWERED, raw[32] >> 6)
            return mad._replace(summary=f"the answer to {answered} may take {wait_s:.3g} s")
        case "REJ":
            reason = number(34, 2)
            ari = _ari(reason, raw[36 : 36 + min(raw[33] >> 1, _ARI_BYTES)])
            summary = f"about {_pick(_ANSWERED, raw[32] >> 6)}" + (f"; {ari}" if ari else "")
            return mad._replace(summary=summary, status=reason, ari=ari)
        case "SIDR_REP":
            return mad._replace(
                sender_id=0,
                receiver_id=mad.sender_id,
                summary=_pick(vocabulary.SIDR_STATUSES, raw[28]),
                status=raw[28],
                sender_qpn=None if raw[28] else number(32, 3),
            )
        case "LAP":
            return mad._replace(summary=f"from {gid_text(raw[48:64])} to {gid_text(raw[64:80])}")
        case "APR":
            return mad._replace(summary=_pick(vocabulary.APR_STATUSES, raw[33]), status=raw[33])
    return mad


def _request(mad: Mad, service_id: int) -> Mad:
    mad, data = mad._replace(receiver_id=0, service_id=service_id), mad.private_data
    version = data[1] >> 4
    if service_id >> 16 not in _IP_PORT_SPACES or data[0] or version not in (4, 6):
        return mad
    source, destination = (
        socket.inet_ntop(socket.AF_INET, raw[12:]) if version == 4 else address_text(raw)
        for raw in (data[4:20], data[20:36])
    )
    addresses = Addresses(
        source, int.from_bytes(data[2:4], "big"), destination, service_id & 0xFFFF
    )
    return mad._replace(addresses=addresses, private_data=data[_IP_HEADER_BYTES:])


def _pick(names: Sequence[str], number: int) -> str:
    return names[number] if number < len(names) else f"unknown code {number}"


def _mtu(code: int) -> str:
    return f"MTU {128 << code}" if 1 <= code <= 5 else f"MTU code {code}"


def _depths(responder: int, initiator: int) -> str:
    return f"responder resources {responder}, initiator depth {initiator}"


def _ari(reason: int, raw: bytes) -> str | None:
    if not raw:
        return None
    if reason in _REASONS_WITH_A_GID:
        # A redirect to another manager holds its ClassPortInfo.
        gid = raw[8:24] if reason == 24 else raw[:16]
        if len(gid) == 16 and any(gid):
            return f"it offers GID {gid_text(gid)}"
    if reason == _REASON_WITH_AN_MTU:
        return f"it offers {_mtu(raw[0] >> 4)}"
    return f"ARI {raw.hex()}"
