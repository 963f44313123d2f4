"""Asks the kernel for the RDMA connection manager's ids, as `rdma resource show cm_id` does."""

import errno
import socket
from typing import NamedTuple

from cmtrace.host import netlink
from cmtrace.model.paths import Endpoint

_NLDEV = 5 << 10
_GET_DEVICES, _GET_IDS = _NLDEV + 1, _NLDEV + 11
_DEVICE_INDEX, _DEVICE_NAME, _PORT_INDEX = 1, 2, 3
_QPN, _STATE, _PID, _KERNEL_NAME, _IDS, _SOURCE, _DESTINATION = 21, 27, 28, 29, 30, 33, 34
_STATES = (
    "IDLE", "ADDR_QUERY", "ADDR_RESOLVED", "ROUTE_QUERY", "ROUTE_RESOLVED", "CONNECT", "DISCONNECT",
    "ADDR_BOUND", "LISTEN", "DEVICE_REMOVAL", "DESTROYING",
)  # fmt: skip
_ADDRESS_IN_SOCKADDR: dict[int, slice] = {
    socket.AF_INET: slice(4, 8),
    socket.AF_INET6: slice(8, 24),
}


class Id(NamedTuple):
    device: str
    #: The device's port, or 0 for a listener on all of them.
    port_number: int
    state: str
    local: Endpoint
    remote: Endpoint
    qpn: int | None
    pid: int | None
    module: str | None


def _endpoint(sockaddr: bytes) -> Endpoint:
    if not (span := _ADDRESS_IN_SOCKADDR.get(netlink.number(sockaddr[:2]))):
        return None, None
    return netlink.unpacked(sockaddr[span]), int.from_bytes(sockaddr[2:4], "big") or None


def _id(device: str, entry: bytes) -> Id:
    found = netlink.attributes(entry)
    port, state, qpn, pid = (
        netlink.number(found.get(n, b"")) for n in (_PORT_INDEX, _STATE, _QPN, _PID)
    )
    return Id(
        device,
        port,
        _STATES[state] if state < len(_STATES) else str(state),
        _endpoint(found.get(_SOURCE, b"")),
        _endpoint(found.get(_DESTINATION, b"")),
        qpn or None,
        pid or None,
        netlink.text(found.get(_KERNEL_NAME, b"")) or None,
    )


def ids() -> list[Id]:
    """Of every device of the calling thread's namespace. A listener on any address is given once
    for each device."""
    found = []
    for device in map(netlink.attributes, list(netlink.dump(netlink.RDMA, _GET_DEVICES, b""))):
        name = netlink.text(device[_DEVICE_NAME])
        request = netlink.attribute(_DEVICE_INDEX, device[_DEVICE_INDEX])
        try:
            for reply in netlink.dump(netlink.RDMA, _GET_IDS, request):
                entries = netlink.each_attribute(netlink.attributes(reply).get(_IDS, b""))
                found += [_id(name, entry) for _, entry in entries]
        except OSError as error:
            if error.errno != errno.EINVAL:  # the device has just been removed
                raise
    return found
