"""Asks the kernel for rdma_cm's ids and for the queue pairs, as `rdma resource show` does."""

import errno
import socket
from collections.abc import Iterator
from typing import NamedTuple

from cmtrace.host import netlink, processes
from cmtrace.model.memo import Memo
from cmtrace.model.paths import Endpoint

_NLDEV = 5 << 10
_GET_DEVICES, _GET_QPS, _GET_IDS = _NLDEV + 1, _NLDEV + 10, _NLDEV + 11
_DEVICE_INDEX, _DEVICE_NAME, _PORT_INDEX = 1, 2, 3
_QPS, _QPN, _REMOTE_QPN, _TYPE, _STATE, _PID, _KERNEL_NAME = 19, 21, 22, 26, 27, 28, 29
_IDS, _PORT_SPACE, _SOURCE, _DESTINATION = 30, 32, 33, 34
#: By enum ib_qp_type and enum ib_qp_state.
QP_TYPES = {2: "RC", 3: "UC", 4: "UD", 9: "XRC_INI", 10: "XRC_TGT"}
QP_STATES = dict(enumerate(("RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR")))
_STATES = dict(enumerate((
    "IDLE", "ADDR_QUERY", "ADDR_RESOLVED", "ROUTE_QUERY", "ROUTE_RESOLVED", "CONNECT", "DISCONNECT",
    "ADDR_BOUND", "LISTEN", "DEVICE_REMOVAL", "DESTROYING",
)))  # fmt: skip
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
    port_space: int


class QueuePair(NamedTuple):
    device: str
    port_number: int
    qpn: int
    #: None until it is connected, and for a datagram's.
    remote_qpn: int | None
    type: str | None
    state: str | None
    pid: int | None
    module: str | None


def _endpoint(sockaddr: bytes) -> Endpoint:
    if not (span := _ADDRESS_IN_SOCKADDR.get(netlink.number(sockaddr[:2]))):
        return None, None
    return netlink.unpacked(sockaddr[span]), int.from_bytes(sockaddr[2:4], "big") or None


class _Entry(NamedTuple):
    device: str
    found: dict[int, bytes]
    pid: int | None
    module: str | None

    def number(self, attribute: int) -> int:
        return netlink.number(self.found.get(attribute, b""))


def _devices() -> dict[str, bytes]:
    """Those of the calling thread's namespace, each with the attribute that asks about it."""
    found = map(netlink.attributes, netlink.dump(netlink.RDMA, _GET_DEVICES, b""))
    return {
        netlink.text(each[_DEVICE_NAME]): netlink.attribute(_DEVICE_INDEX, each[_DEVICE_INDEX])
        for each in found
    }


def _entries(command: int, table: int) -> Iterator[_Entry]:
    # The kernel names the thread that made the entry.
    pids: Memo[int, int | None] = Memo(lambda thread: processes.status_number(thread, "Tgid"))
    for name, request in _devices().items():
        try:
            for reply in netlink.dump(netlink.RDMA, command, request):
                for _, entry in netlink.each_attribute(netlink.attributes(reply).get(table, b"")):
                    found = netlink.attributes(entry)
                    module = netlink.text(found.get(_KERNEL_NAME, b"")) or None
                    yield _Entry(name, found, pids[netlink.number(found.get(_PID, b""))], module)
        except OSError as error:
            if error.errno != errno.EINVAL:  # the device has just been removed
                raise


def ids() -> list[Id]:
    """A listener on any address is given once for each device."""
    return [
        Id(
            entry.device,
            entry.number(_PORT_INDEX),
            _STATES.get(entry.number(_STATE), str(entry.number(_STATE))),
            _endpoint(entry.found.get(_SOURCE, b"")),
            _endpoint(entry.found.get(_DESTINATION, b"")),
            entry.number(_QPN) or None,
            entry.pid,
            entry.module,
            entry.number(_PORT_SPACE),
        )
        for entry in _entries(_GET_IDS, _IDS)
    ]


def queue_pairs() -> list[QueuePair]:
    """The kernel asks the adapter about each one, so this is slower."""
    return [
        QueuePair(
            entry.device,
            entry.number(_PORT_INDEX),
            entry.number(_QPN),
            entry.number(_REMOTE_QPN) or None,
            QP_TYPES.get(entry.number(_TYPE)),
            QP_STATES.get(entry.number(_STATE)),
            entry.pid,
            entry.module,
        )
        for entry in _entries(_GET_QPS, _QPS)
    ]


def management_state(device: str, port: int) -> str | None:
    """That of a port's QP 1. Each port has one, so the kernel files it under both numbers."""
    request = _devices().get(device, b"") + netlink.attribute(_QPN, netlink.u32(port << 24 | 1))
    request += netlink.attribute(_PORT_INDEX, netlink.u32(port))
    found = netlink.attributes(netlink.get(netlink.RDMA, _GET_QPS, request))
    return QP_STATES.get(netlink.number(found.get(_STATE, b"")))
