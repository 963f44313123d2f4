"""Reads the private data of the kernel's consumers. Only their known codes ever leave here."""

import struct

_NVME_PORT, _NVME_MODULES = 4420, ("nvme_rdma", "nvmet_rdma")
_RDS_PORTS = (18634, 16385)
_RDS_REFUSAL = (b"\1\0\0\0", b"\0\0\0\1")  # in the sender's byte order
_SRP_LOGIN_REJECT = 0xC2

_NVME_STATUSES = {
    1: "invalid private data length",
    2: "invalid record format",
    3: "invalid queue id",
    4: "invalid host SQ size",
    5: "invalid host RQ size",
    6: "no resources",
    7: "invalid IRD",
    8: "invalid ORD",
    9: "invalid controller id",
}
_SRP_REASONS = {
    0x10000: "it cannot establish the channel",
    0x10001: "insufficient resources",
    0x10002: "the requested IU length is too large",
    0x10003: "it cannot associate the channel with the nexus",
    0x10004: "unsupported descriptor format",
    0x10005: "it does not support several channels",
    0x10006: "the channel limit is reached",
}


def is_nvme(port: int | None, module: str | None) -> bool:
    return port == _NVME_PORT or module in _NVME_MODULES


def nvme_queue(request: bytes) -> str | None:
    record_format, queue, receive_size = struct.unpack_from("<HHH", request)
    if record_format or not receive_size:
        return None
    return f"I/O queue {queue}" if queue else "the admin queue"


def refusal(port: int | None, module: str | None, request: bytes, reject: bytes) -> str | None:
    """Why a known consumer refused, from the private data of the request and of the reject."""
    if is_nvme(port, module):
        record_format, status = struct.unpack_from("<HH", reject)
        if record_format or status not in _NVME_STATUSES:
            return None
        queue = (request and nvme_queue(request)) or "the queue"
        return f"the NVMe target refused {queue}: {_NVME_STATUSES[status]}"
    if port in _RDS_PORTS and reject[:4] in _RDS_REFUSAL:
        return (
            "RDS refused with code 1, which it sends when both ends connect at once, for a stale "
            "connection, when it cannot make one, and for another protocol version"
        )
    reason = _SRP_REASONS.get(int.from_bytes(reject[4:8], "big"))
    if reject[0] == _SRP_LOGIN_REJECT and reason:
        return f"the SRP target refused the login: {reason}"
    return None
