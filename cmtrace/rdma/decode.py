"""The records of bpf/rdma/records.h, in Python's terms."""

import mmap
import socket
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from cmtrace.host.rdma_ids import QP_STATES, QP_TYPES
from cmtrace.host.rdma_ports import GID_TYPES, Gid
from cmtrace.loader.btf import Btf
from cmtrace.loader.kernel_types import KernelTypes
from cmtrace.model.addresses import WILDCARDS, address_text
from cmtrace.model.text import decode_name
from cmtrace.rdma import mad, vocabulary

_EVENT_SITES = ("cm_event_handler", "cm_event_done")
_NO_LIMIT = (1 << 64) - 1


class CmId(NamedTuple):
    """An ib_cm_id: InfiniBand and RoCE have one for each connection, and iWARP has none."""

    handler: int
    comm_id: int
    remote_comm_id: int
    state: str | None


class Id(NamedTuple):
    """An rdma_cm_id."""

    key: tuple[int, int]
    #: The bytes of a struct owner.
    owner: bytes
    state: str | None
    inbound: bool
    run_delay_ns: int | None
    backlog: int
    port_space: int
    netns: int
    #: Of the interface that its own address is on, or that its route leaves by.
    ifindex: int
    source: Gid | None
    local: tuple[str | None, int | None]
    remote: tuple[str | None, int | None]
    lgid: str | None
    rgid: str | None
    pkey: int
    qpn: int
    remote_qpn: int
    qp_type: str | None


class Peer(NamedTuple):
    """Where a queue pair is told to send."""

    qpn: int
    lid: int
    #: Both are None for a peer that is known by its LID alone.
    gid: str | None
    source_index: int | None


class Qp(NamedTuple):
    """A queue pair, and the change that was asked of it."""

    owner: bytes
    netns: int
    qpn: int
    type: str | None
    state: str | None
    elapsed_ns: int
    source: Gid | None
    peer: Peer | None


class Resource(NamedTuple):
    """A process's request for memory, in bytes, or for a queue pair."""

    owner: bytes
    netns: int
    size: int
    pinned: int
    lock_limit: int | None
    send_requests: int
    receive_requests: int

    def over(self, limit: int) -> bool:
        """The kernel counts whole pages, of which the memory may touch one more."""
        return self.pinned + self.size + 2 * mmap.PAGESIZE > limit


class Login(NamedTuple):
    """A refused Fabrics Connect."""

    #: On a target, the key of the queue's id.
    key: tuple[int, int]
    nqn: str


class Caller(NamedTuple):
    """The process in which a kernel consumer was running."""

    owner: bytes
    #: Whether --pid covers it.
    followed: bool


class HookRecord(NamedTuple):
    site: str
    time_ns: int
    #: The connection's `conn`, if this is its first record.
    number: int
    #: False while the trace is paused.
    enabled: bool = True
    returned: bool = False
    status: int = 0
    event: str | None = None
    retries: int = 0
    device: str | None = None
    port_number: int = 0
    cm: CmId | None = None
    id: Id | None = None
    message: mad.Mad | None = None
    thread: int = 0
    #: The address of the object for which a kernel consumer makes its ids.
    context: int = 0
    caller: Caller | None = None
    qp: Qp | None = None
    resource: Resource | None = None
    gid: Gid | None = None
    login: Login | None = None


class RdmaDecoder:
    def __init__(self, types: Btf, kernel: KernelTypes) -> None:
        self._struct, self._sites = types.struct("hook_record"), types.names("site")
        self._facts = types.names("facts")
        self.learn_enums(kernel)

    def learn_enums(self, kernel: KernelTypes) -> None:
        """From the modules that are loaded now."""

        def names(enum: str, module: str, prefix: str) -> dict[int, str]:
            return {
                n: name.removeprefix(prefix) for n, name in kernel.module_enum(enum, module).items()
            }

        self._events = names("rdma_cm_event_type", "rdma_cm", "RDMA_CM_EVENT_")
        self._id_states = names("rdma_cm_state", "rdma_cm", "RDMA_CM_")
        # The BCC engine reads only this one, and may have no BTF.
        self._cm_states = names("ib_cm_state", "ib_cm", "IB_CM_") or dict(
            enumerate(vocabulary.CM_STATES)
        )

    def read(self, records: Iterable[bytes]) -> Iterator[HookRecord]:
        for raw in map(self._struct.from_buffer_copy, records):
            site, facts, cm = self._sites[raw.site], self._facts[raw.facts], raw.cm
            yield HookRecord(
                site,
                raw.time_ns,
                raw.number,
                bool(raw.enabled),
                bool(raw.returned),
                raw.status,
                self._events.get(raw.event, str(raw.event)) if site in _EVENT_SITES else None,
                raw.retries,
                _name(bytes(raw.device)),
                raw.port_number,
                CmId(cm.handler, cm.comm_id, cm.remote_comm_id, self._cm_states.get(cm.state))
                if cm.handler
                else None,
                _id(raw.address, raw.of.id, self._id_states) if facts == "ID" else None,
                mad.decode(bytes(raw.of.mad)) if facts == "MAD" else None,
                raw.thread,
                raw.context,
                Caller(bytes(raw.caller), bool(raw.caller_followed)) if raw.caller.flags else None,
                _qp(raw.of.qp) if facts == "QP" else None,
                _resource(raw.of.resource) if facts == "RESOURCE" else None,
                _gid_entry(raw.of.gid) if facts == "GID" else None,
                _login(raw.address, raw.of.login) if facts == "LOGIN" else None,
            )


def _id(address: int, raw: Any, states: dict[int, str]) -> Id:
    state = states.get(raw.state)
    remote_address, remote_port = _socket_address(bytes(raw.remote))
    return Id(
        key=(address, raw.serial),
        owner=bytes(raw.owner),
        state=state,
        inbound=not raw.has_port and state != "IDLE",
        run_delay_ns=raw.run_delay_ns if raw.run_delay_ns >= 0 else None,
        backlog=raw.backlog,
        port_space=raw.port_space,
        netns=raw.netns,
        ifindex=raw.ifindex,
        source=_gid_entry(raw.source),
        local=_socket_address(bytes(raw.local)),
        remote=(remote_address if remote_port else _specific(remote_address), remote_port),
        lgid=_gid(bytes(raw.lgid)),
        rgid=_gid(bytes(raw.rgid)),
        pkey=raw.pkey,
        qpn=raw.qpn,
        remote_qpn=raw.remote_qpn,
        qp_type=QP_TYPES.get(raw.qp_type),
    )


def _qp(raw: Any) -> Qp:
    route = (_gid(bytes(raw.rgid)), raw.gid_index) if raw.has_grh else (None, None)
    return Qp(
        owner=bytes(raw.owner),
        netns=raw.netns,
        qpn=raw.qpn,
        type=QP_TYPES.get(raw.type),
        state=QP_STATES.get(raw.state),
        elapsed_ns=raw.elapsed_ns,
        source=_gid_entry(raw.source),
        peer=Peer(raw.remote_qpn, raw.remote_lid, *route) if raw.has_peer else None,
    )


def _resource(raw: Any) -> Resource:
    return Resource(
        owner=bytes(raw.owner),
        netns=raw.netns,
        size=raw.size,
        pinned=raw.pinned_pages * mmap.PAGESIZE,
        lock_limit=None if raw.lock_limit == _NO_LIMIT else raw.lock_limit,
        send_requests=raw.send_requests,
        receive_requests=raw.receive_requests,
    )


def _login(address: int, raw: Any) -> Login:
    return Login((address, raw.serial), decode_name(bytes(raw.nqn)))


def _gid_entry(raw: Any) -> Gid | None:
    if not raw.known:
        return None
    return Gid(raw.index, _gid(bytes(raw.gid)), GID_TYPES.get(raw.type), _name(bytes(raw.netdev)))


def _specific(address: str | None) -> str | None:
    return None if address in WILDCARDS else address


_gid = lru_cache(maxsize=1024)(mad.gid_text)


@lru_cache(maxsize=256)
def _name(raw: bytes) -> str | None:
    return decode_name(raw) or None


@lru_cache(maxsize=1024)
def _socket_address(raw: bytes) -> tuple[str | None, int | None]:
    port = int.from_bytes(raw[2:4], "big") or None
    match int.from_bytes(raw[:2], sys.byteorder):
        case socket.AF_INET:
            return socket.inet_ntop(socket.AF_INET, raw[4:8]), port
        case socket.AF_INET6:
            return address_text(raw[8:24]), port
    return None, None
