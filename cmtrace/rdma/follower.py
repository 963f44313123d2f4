"""Joins each hook record to its end, and hands it to the layer that it came from."""

from typing import Protocol

from cmtrace.events import Call
from cmtrace.rdma.decode import CmId, HookRecord, Id
from cmtrace.rdma.ends import End, Ends
from cmtrace.rdma.ids import Ids, call_fields
from cmtrace.rdma.mad import Mad
from cmtrace.rdma.outcomes import Emit, Outcomes
from cmtrace.rdma.wire import Wire

_SENDING = ("mad_sent", "cm_send_handler")
_REQUEST_HANDLER = "cma_ib_req_handler"


class Host(Protocol):
    """What a follower asks about the host that it traces."""

    def module_of_owner(self, owner: bytes) -> str | None: ...
    def module_at(self, address: int) -> str | None: ...
    def netdev_of(self, device: str, port_number: int) -> str | None: ...
    def name_owner(self, end: End) -> str: ...


class Follower:
    def __init__(
        self,
        host: Host,
        emit: Emit,
        capacity: int,
        sees_ids: bool,
        sees_mad_layer: bool,
    ) -> None:
        """Without the MAD layer's tracepoints, ib_cm's callback shows each received message."""
        self._host, self._emit = host, emit
        self._receiving = "mad_received" if sees_mad_layer else "cm_recv_handler"
        self.ends = Ends(capacity)
        self._outcomes = Outcomes(self.ends, emit)
        self.wire = Wire(self.ends, self._outcomes, emit, sees_ids)
        self._ids = Ids(self.ends, self._outcomes, emit, host.name_owner)

    def follow(self, record: HookRecord) -> None:
        if record.message:
            self._follow_message(record, record.message)
        elif record.id:
            self._follow_id(record, record.id)
        elif record.cm:
            self._follow_cm_id(record, record.cm)

    def _follow_message(self, record: HookRecord, mad: Mad) -> None:
        # A callback is about a message that has been seen: a request in it is no new one.
        fresh = record.site in ("mad_sent", self._receiving)
        end = self.ends.of_message(record, mad, sent=record.site in _SENDING, fresh=fresh)
        if record.device and not end.id:
            end.device = record.device
            end.netdev = self._host.netdev_of(record.device, record.port_number)
        if record.site == "mad_sent":
            self.wire.sent(end, record, mad)
        elif record.site == "cm_send_handler":
            self.wire.send_callback(end, record, mad)
        elif record.site == "cm_recv_handler":
            self.wire.callback(end, record, mad)
        if record.site == self._receiving:
            self.wire.received(end, record, mad)

    def _follow_id(self, record: HookRecord, facts: Id) -> None:
        if not (end := self.ends.of_id(record, facts)):
            return
        if not end.id:
            end.module = self._host.module_of_owner(facts.owner)
        end.device = record.device or end.device
        end.learn_from_id(record, facts)
        self._outcomes.state(end, record)
        self._ids.follow(end, record, facts)

    def _follow_cm_id(self, record: HookRecord, cm: CmId) -> None:
        end = self.ends.of_cm_id(record, cm)
        end.device = record.device
        if not end.handler:
            end.handler = cm.handler
            if not end.id and record.site != _REQUEST_HANDLER:
                self._name_direct_user(end, cm)
        self._outcomes.state(end, record)
        if record.returned:
            self._emit(Call, end, record, call_fields(record.site, record.status))
            if record.site == _REQUEST_HANDLER:
                self._ids.request_handled(end, record, cm)

    def _name_direct_user(self, end: End, cm: CmId) -> None:
        """IPoIB and SRP use ib_cm without rdma_cm, and only their callbacks say who they are."""
        module = self._host.module_at(cm.handler)
        if module and module != "rdma_cm":
            end.module, end.unjudged, end.settled = module, True, True
