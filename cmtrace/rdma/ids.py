"""Follows rdma_cm's ids: the calls that their owners make, and the events that they are given."""

import errno

from cmtrace.events import Call
from cmtrace.rdma import causes
from cmtrace.rdma.binds import Binds
from cmtrace.rdma.decode import CmId, HookRecord, Id
from cmtrace.rdma.end import CONNECTED, End, Failure, Stage
from cmtrace.rdma.ends import Ends
from cmtrace.rdma.holders import Holders
from cmtrace.rdma.host import Host
from cmtrace.rdma.outcomes import Emit, Outcomes
from cmtrace.rdma.resources import Resources
from cmtrace.rdma.stopwatch import Stopwatch

_UNBOUND = ("IDLE", "ADDR_BOUND")
#: For each call that is a step of a set-up: the id's states in which the kernel takes it, the
#: phase that it starts, and the stage to which it leads.
_STEPS: dict[str, tuple[tuple[str, ...], str | None, Stage]] = {
    "rdma_bind_addr": (("IDLE",), "bind", Stage.NEW),
    "rdma_listen": (_UNBOUND, None, Stage.NEW),
    "rdma_resolve_addr": (_UNBOUND, "resolve_addr", Stage.RESOLVING),
    "rdma_resolve_route": (("ADDR_RESOLVED",), "resolve_route", Stage.RESOLVING),
    "rdma_connect_locked": (("ROUTE_RESOLVED",), "handshake", Stage.CONNECTING),
}
#: Where an id stands that is first seen halfway.
_STAGES = {
    state: stage
    for stage, states in {
        Stage.LISTENING: "LISTEN",
        Stage.CONNECTING: "REQ_SENT MRA_REQ_RCVD REP_RCVD MRA_REP_SENT SIDR_REQ_SENT",
        Stage.REQUESTED: "REQ_RCVD MRA_REQ_SENT SIDR_REQ_RCVD",
        Stage.OPEN: "REP_SENT MRA_REP_RCVD ESTABLISHED DREQ_SENT DREQ_RCVD",
    }.items()
    for state in states.split()
}
_CONNECT_OUTCOMES = ("ESTABLISHED", "REJECTED", "CONNECT_ERROR")
_RESOLUTIONS = ("ADDR_RESOLVED", "ADDR_ERROR", "ROUTE_RESOLVED", "ROUTE_ERROR")
_PORT_SPACE_IB = 0x13F
#: rdma_cm tries these without asking whether they apply, and EINVAL says that they do not.
_TRIED = ("ib_send_cm_dreq", "ib_send_cm_drep", "ib_send_cm_mra", "ib_prepare_cm_mra")


def call_fields(function: str, status: int) -> dict[str, object]:
    error = causes.errno_name(status)
    harmless = "probe" if function in _TRIED and error == "EINVAL" else None
    return {
        "function": function,
        "status": status,
        "ok": not status,
        "errno": error,
        "harmless": harmless,
    }


def _stage_at_first_sight(end: End, record: HookRecord, facts: Id) -> Stage:
    cm_state = record.cm.state if record.cm else None
    if facts.state == "LISTEN":
        return Stage.LISTENING
    if record.event == "CONNECT_REQUEST":
        return Stage.REQUESTED
    if record.event == "DISCONNECTED":
        return Stage.OPEN
    if record.event in _RESOLUTIONS:
        return Stage.RESOLVING
    timed_out = record.event == "UNREACHABLE" and cm_state == "IDLE"
    if end.role == "client" and (record.event in _CONNECT_OUTCOMES or timed_out):
        return Stage.CONNECTING
    return Stage.NEW if facts.state == "DISCONNECT" else _STAGES.get(cm_state or "", Stage.NEW)


class Ids:
    def __init__(
        self, ends: Ends, outcomes: Outcomes, resources: Resources, emit: Emit, host: Host
    ) -> None:
        self._ends, self._outcomes, self._resources = ends, outcomes, resources
        self._emit, self._host, self._holders = emit, host, Holders(ends, host)
        self._binds = Binds(self._holders, outcomes, emit)

    def follow(self, end: End, record: HookRecord, facts: Id) -> None:
        resolves_again = end.stage is Stage.DONE and record.event in _RESOLUTIONS
        if (end.stage is Stage.NEW and not end.call) or resolves_again:
            end.stage = _stage_at_first_sight(end, record, facts)
        match record.site:
            case "id_created":
                end.stopwatch = Stopwatch(record.time_ns, facts.run_delay_ns)
            case "cm_send_req":
                end.stage = Stage.CONNECTING
                end.stopwatch.start("handshake", record.time_ns)
            case "cm_disconnect":
                self._disconnect(end, record)
            case "cm_event_handler":
                self._event(end, record, facts)
            case "cm_event_done":
                if record.event == "CONNECT_REQUEST" and record.status == -errno.ENOMEM:
                    self._drop(end, record)
            case "cm_id_destroy":
                self._destroy(end, record)
            case site if site.startswith("rdma_") and record.returned:
                self._return(end, record, facts)
            case _:
                self._entry(end, record, facts)

    def request_handled(self, end: End, record: HookRecord, cm: CmId) -> None:
        """The return of the callback by which ib_cm gives rdma_cm a request."""
        # rdma_cm installs another callback just before it offers the request to the listener.
        offered = cm.handler != end.handler
        if record.status == -errno.ENOMEM and offered:
            self._drop(end, record)
        elif record.status and not offered:
            listeners = self._holders.names(self._holders.listeners(end))
            end.evidence = causes.of_unoffered_request(end, record.status, listeners)

    @staticmethod
    def _disconnect(end: End, record: HookRecord) -> None:
        if not end.closed_by:
            end.closed_by, end.closing_ns = "local", record.time_ns

    def _entry(self, end: End, record: HookRecord, facts: Id) -> None:
        if record.site == "rdma_disconnect" and end.stage is Stage.OPEN:
            self._disconnect(end, record)
        if record.site == "rdma_reject":
            self._give_up(end, record)
        if record.site == "rdma_accept" and end.stage in (Stage.REQUESTED, Stage.CONNECTING):
            end.call = record.site
        # Listening and resolving bind the id if they must, and that is no step of its own.
        if record.site not in _STEPS or (record.site == "rdma_bind_addr" and end.call):
            return
        states, phase, stage = _STEPS[record.site]
        if facts.state in states:
            end.call, end.stage = record.site, stage
            if record.site == "rdma_bind_addr":
                self._binds.begin(end, record)
            if phase:
                end.stopwatch.start(phase, record.time_ns)

    def _return(self, end: End, record: HookRecord, facts: Id) -> None:
        # librdmacm binds a throwaway id as it starts, to learn whether the kernel has AF_IB.
        probing = facts.port_space == _PORT_SPACE_IB and not end.laddr
        if probing and record.site == "rdma_bind_addr":
            end.call = None
            return
        fields = call_fields(record.site, record.status)
        if record.site == end.call == "rdma_bind_addr" and record.status:
            end.call = None
            end.stopwatch.stop(record.time_ns)
            self._binds.fail(end, record, self._binds.judge(end, record, facts), fields)
            return
        self._emit(Call, end, record, fields)
        if record.site == end.call:
            end.call = None
            if record.site == "rdma_accept":
                self._accept_returned(end, record)
            else:
                self._step_returned(end, record, facts)
        elif record.site == "rdma_reject" and not record.status:
            failure = Failure("consumer_reject", "the application refused")
            self._outcomes.reject(end, record, failure)
            self._outcomes.fail(end, record, failure)

    def _accept_returned(self, end: End, record: HookRecord) -> None:
        """A client calls it too, to confirm the reply."""
        if not record.status:
            self._outcomes.accept(end, record)
        elif end.role == "server":
            self._outcomes.fail_to_accept(end, record, causes.of_error(record.site, record.status))
        else:
            failure = causes.of_error("confirming the reply", record.status)
            self._outcomes.fail(end, record, failure)

    def _step_returned(self, end: End, record: HookRecord, facts: Id) -> None:
        if record.site == "rdma_bind_addr":
            end.stopwatch.stop(record.time_ns)
        if not record.status:
            if record.site == "rdma_listen":
                self._outcomes.listen(end, record, facts.backlog)
            return
        if record.site == "rdma_listen":
            self._outcomes.fail_to_listen(end, record, self._binds.judge(end, record, facts))
        elif record.site == "rdma_resolve_addr":
            self._outcomes.fail(end, record, self._binds.judge(end, record, facts))
        elif record.site == "rdma_resolve_route" and record.status == -errno.ENODEV:
            self._outcomes.fail(end, record, causes.of_address_error(end, "", record.status))
        else:
            step = record.site.removesuffix("_locked")
            # An iWARP driver may open its TCP connection within the call.
            cause = "rejected" if record.status == -errno.ECONNREFUSED else None
            self._outcomes.fail(end, record, causes.of_error(step, record.status, cause))

    def _event(self, end: End, record: HookRecord, facts: Id) -> None:
        # A wildcard listener hears a second time of each request.
        if record.event == "CONNECT_REQUEST" and facts.state == "LISTEN":
            return
        self._emit(Call, end, record, call_fields(f"RDMA_CM_EVENT_{record.event}", record.status))
        match record.event:
            case "ADDR_RESOLVED" | "ROUTE_RESOLVED":
                end.stopwatch.stop(record.time_ns)
                end.ready_ns = end.ready_ns or record.time_ns
            case "CONNECT_REQUEST":
                end.requested_ns = end.ready_ns = end.requested_ns or record.time_ns
            case "ESTABLISHED":
                self._outcomes.connect(end, record)
                self._outcomes.accept(end, record)
                end.unconfirmed = False
            case "DISCONNECTED" if not record.status:
                self._outcomes.close(end, record)
            case _ if failure := self._judge(end, record):
                self._outcomes.fail(end, record, failure)

    def _judge(self, end: End, record: HookRecord) -> Failure | None:
        """Why an rdma_cm event ends something badly, or None if it does not."""
        error = causes.errno_name(record.status)
        match record.event:
            case "ADDR_ERROR":
                step, way = "resolving the address", self._host.way_to(end)
                return causes.of_address_error(end, step, record.status, way)
            case "ROUTE_ERROR":
                return causes.of_error("resolving the route", record.status, "no_route")
            case "CONNECT_ERROR":
                return causes.of_error("completing the connection", record.status)
            case "DISCONNECTED" if record.cm:
                return causes.of_failed_send(end, "DREQ", error)
            case "DISCONNECTED":
                return causes.of_error("the connection", record.status)
            case "DEVICE_REMOVAL":
                return causes.DEVICE_REMOVED
            case "REJECTED" | "UNREACHABLE" if record.status > 0 or record.event == "REJECTED":
                end.closed_by = end.closed_by or "remote"
                refusal = end.evidence and end.evidence.refusal
                if refusal and refusal.status == record.status:
                    return end.evidence
                return causes.of_error("the request", record.status, "rejected")
            case "UNREACHABLE":
                return self._judge_unreachable(end, record, error)
        return None

    def _judge_unreachable(self, end: End, record: HookRecord, error: str | None) -> Failure:
        """ib_cm goes back to IDLE before it reports a time-out. A neighbour's change does not."""
        waiting = end.stage is Stage.CONNECTING or end.role == "server"
        if not waiting or (record.cm and record.cm.state != "IDLE"):
            return causes.of_neighbor_change(end)
        message = "REP" if end.role == "server" else end.request.name if end.request else "request"
        if not record.cm:  # iWARP has no messages
            return causes.of_silence(end, message, 0, error)
        return causes.of_failed_send(end, message, error)

    def _give_up(self, end: End, record: HookRecord) -> None:
        """The application may have failed at something between two steps."""
        if end.stage in (Stage.RESOLVING, Stage.CONNECTING, Stage.REQUESTED):
            end.evidence = end.evidence or self._resources.behind(end, record.time_ns)

    def _destroy(self, end: End, record: HookRecord) -> None:
        self._give_up(end, record)
        resolving = end.stage is Stage.RESOLVING and (end.stopwatch.running or end.evidence)
        if end.stage is Stage.CONNECTING and end.cm_state in CONNECTED:
            end.stage = Stage.DONE  # a full ring took its outcome, and that loss is reported
        elif end.stage is Stage.CONNECTING or resolving:
            self._outcomes.fail(end, record, causes.of_abandonment(end))
        elif end.stage is Stage.REQUESTED and not end.request:
            failure = end.evidence or Failure("consumer_reject", "the application closed")
            self._outcomes.reject(end, record, failure)
        else:
            self._outcomes.close(end, record)
        self._ends.destroy(end, record.time_ns)

    def _drop(self, end: End, record: HookRecord) -> None:
        backlogs = (other.id.backlog for other in self._holders.listeners(end) if other.id)
        self._outcomes.reject(end, record, causes.of_full_queue(end, next(backlogs, None)))
