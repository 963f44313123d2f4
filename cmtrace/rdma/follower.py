"""Joins each hook record to its end, and hands it to the layer that it came from."""

from collections.abc import Iterable

from cmtrace.events import Call
from cmtrace.rdma import callers, recovery
from cmtrace.rdma.callers import Callers
from cmtrace.rdma.decode import Caller, CmId, HookRecord, Id, Resource
from cmtrace.rdma.end import End, Stage
from cmtrace.rdma.ends import Ends, place_of
from cmtrace.rdma.holders import Holders
from cmtrace.rdma.host import Host
from cmtrace.rdma.ids import Ids, call_fields
from cmtrace.rdma.mad import Mad
from cmtrace.rdma.outages import Outages
from cmtrace.rdma.outcomes import Emit, Outcomes
from cmtrace.rdma.queue_pairs import QueuePairs
from cmtrace.rdma.recovery import Recovery
from cmtrace.rdma.resources import Resources
from cmtrace.rdma.stalls import Stalls
from cmtrace.rdma.wire import Wire

_SENDING = ("mad_sent", "cm_send_handler")
_REQUEST_HANDLER = "cma_ib_req_handler"
_OF_PORTS = ("ib_dispatch_event", "del_gid", "add_modify_gid")


class Follower:
    def __init__(
        self,
        host: Host,
        emit: Emit,
        capacity: int,
        stall_ns: int,
        sees_ids: bool,
        sees_mad_layer: bool,
    ) -> None:
        """Without the MAD layer's tracepoints, ib_cm's callback shows each received message."""
        self._host, self._emit = host, emit
        self._receiving = "mad_received" if sees_mad_layer else "cm_recv_handler"
        self.ends, self.outages = Ends(capacity), Outages()
        self.outcomes = Outcomes(self.ends, self.outages, emit, stall_ns)
        self.stalls = Stalls(self.outages, emit, host, stall_ns)
        self.wire = Wire(self.ends, Holders(self.ends, host), self.outcomes, emit, sees_ids)
        self.queue_pairs = QueuePairs(self.ends, self.outcomes, emit, host, capacity)
        self._resources, self._callers, self._recovery = Resources(), Callers(), Recovery(self.ends)
        self._ids = Ids(self.ends, self.outcomes, self._resources, emit, host)

    def all(self) -> list[End]:
        return [*self.ends.all(), *self.queue_pairs.all()]

    def add_listed(self, ends: Iterable[End]) -> None:
        """Those that are older than the tracer."""
        for end in ends:
            if end.via == "cm":
                local, remote = (end.laddr, end.lport), (end.raddr, end.rport)
                self.ends.add_listed(place_of(end.port_space or 0, local, remote), end)
            if end.qpn and end.stage is Stage.OPEN:
                self.queue_pairs.add_listed(end)
            self.stalls.follow([end], HookRecord("listing", end.listed_ns or 0, 0))

    def follow(self, record: HookRecord) -> None:
        self.outcomes.release(record.time_ns)
        if record.site in _OF_PORTS:
            self._follow_port(record)
        elif end := self._follow_end(record):
            self.stalls.follow([end], record)

    def _follow_end(self, record: HookRecord) -> End | None:
        if record.message:
            return self._follow_message(record, record.message)
        if record.id:
            return self._follow_id(record, record.id)
        if record.cm:
            return self._follow_cm_id(record, record.cm)
        if record.qp:
            if record.site == "qp_created":
                self._resources.made_queue_pair(self._host.identify(record.qp.owner)[0])
            return self.queue_pairs.follow(record, record.qp)
        if record.resource:
            self._follow_resource(record, record.resource)
        elif record.login:
            self._recovery.login(record, record.login)
        elif record.site in callers.MODULES:
            self._callers.transport(record, self._caller_of(record))
        elif record.site in recovery.SITES:
            self._recovery.follow(record)
        # The rest are the kernel's own refusals, on an id that nobody has. Their messages show.
        return None

    def _follow_port(self, record: HookRecord) -> None:
        device, port, time_ns = record.device or "", record.port_number, record.time_ns
        if record.gid and record.site == "del_gid":
            self.outages.gid_removed(device, port, record.gid, time_ns)
        elif record.gid:
            self.outages.gid_added(device, port, record.gid, time_ns)
        elif record.status:
            self.outages.port_down(device, port, self._host.netdev_of(device, port), time_ns)
        else:
            self.outages.port_up(device, port, time_ns)
        self.stalls.follow((end for end in self.all() if end.device == device), record)

    def _follow_message(self, record: HookRecord, mad: Mad) -> End:
        # A callback is about a message that has been seen: a request in it is no new one.
        fresh = record.site in ("mad_sent", self._receiving)
        end = self.ends.of_message(record, mad, sent=record.site in _SENDING, fresh=fresh)
        if record.device and not end.id:
            end.device, end.device_port = record.device, record.port_number
            end.netdev = self._host.netdev_of(record.device, record.port_number)
        if record.site == "mad_sent":
            self.wire.sent(end, record, mad)
        elif record.site == "cm_send_handler":
            self.wire.send_callback(end, record, mad)
        elif record.site == "cm_recv_handler":
            self.wire.callback(end, record, mad)
        if record.site == self._receiving:
            self.wire.received(end, record, mad)
        return end

    def _follow_id(self, record: HookRecord, facts: Id) -> End | None:
        pid, module = self._host.identify(facts.owner)
        if not (end := self.ends.of_id(record, facts, pid)):
            return None
        is_new, end.device = not end.id, record.device or end.device
        end.learn_from_id(record, facts)
        if is_new:
            end.pid, end.module, end.named = end.pid or pid, module, self._host.name_owner(end)
        if facts.ifindex and not facts.source and record.status:
            end.netdev = self._host.interface(end, facts.ifindex)
        if not facts.inbound and facts.state != "IDLE":
            self.ends.hold_port(end)
        if record.site == "id_created" and module:
            end.caller = self._callers.of_new_id(end, record, self._caller_of(record))
        self.outcomes.state(end, record)
        if module:
            self._recovery.follow_id(end, record)
        self._ids.follow(end, record, facts)
        return end

    def _follow_cm_id(self, record: HookRecord, cm: CmId) -> End:
        end = self.ends.of_cm_id(record, cm)
        end.device = record.device
        if not end.handler:
            end.handler = cm.handler
            if not end.id and record.site != _REQUEST_HANDLER:
                self._name_direct_user(end, cm)
        self.outcomes.state(end, record)
        if record.returned:
            self._emit(Call, end, record, call_fields(record.site, record.status))
            if record.site == _REQUEST_HANDLER:
                self._ids.request_handled(end, record, cm)
        return end

    def _follow_resource(self, record: HookRecord, request: Resource) -> None:
        if not (pid := self._host.identify(request.owner)[0]):
            return
        if record.site != "do_exit":
            self._resources.follow(record, request, pid)
            return
        # Its ids are destroyed after this, and any attempt of theirs has the failure then.
        attempts = (end for end in self.ends.all() if end.pid == pid and end.ready_ns)
        want = self._resources.unexplained(pid, record.time_ns)
        if want and all(end.stage in (Stage.OPEN, Stage.DONE) for end in attempts):
            end = End(record.number, "verbs", Stage.CONNECTING, "client", settled=True)
            end.owner, end.pid, end.netns = request.owner, pid, request.netns or None
            end.device = want.record.device
            self.outcomes.fail(end, record, want.failure)

    def _caller_of(self, record: HookRecord) -> Caller | None:
        """A worker of the kernel's is none."""
        pid = record.caller and self._host.identify(record.caller.owner)[0]
        return record.caller if pid else None

    def _name_direct_user(self, end: End, cm: CmId) -> None:
        """IPoIB and SRP use ib_cm without rdma_cm, and only their callbacks say who they are."""
        module = self._host.module_at(cm.handler)
        if module and module != "rdma_cm":
            end.module, end.unjudged, end.settled = module, True, True
