"""Follows rdma_cm's ids: the calls that their owners make, and the events that they are given."""

import errno
from collections.abc import Callable

from cmtrace.events import Call
from cmtrace.rdma import verdicts
from cmtrace.rdma.ends import End, Ends, Stage, Verdict
from cmtrace.rdma.outcomes import Emit, Outcomes
from cmtrace.rdma.sightings import CmId, Id, Sighting
from cmtrace.rdma.stopwatch import Stopwatch
from cmtrace.text import endpoint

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
_CONNECTED = ("ESTABLISHED", "DREQ_SENT", "DREQ_RCVD", "TIMEWAIT")
_CONNECT_OUTCOMES = ("ESTABLISHED", "REJECTED", "CONNECT_ERROR")
_RESOLUTIONS = ("ADDR_RESOLVED", "ADDR_ERROR", "ROUTE_RESOLVED", "ROUTE_ERROR")
_PORT_SPACE_IB = 0x13F


def call_fields(function: str, status: int) -> dict[str, object]:
    error = verdicts.errno_name(status)
    return {"function": function, "status": status, "ok": not status, "errno": error}


def _stage_at_first_sight(end: End, seen: Sighting, facts: Id) -> Stage:
    cm_state = seen.cm.state if seen.cm else None
    if facts.state == "LISTEN":
        return Stage.LISTENING
    if seen.event == "CONNECT_REQUEST":
        return Stage.REQUESTED
    if seen.event == "DISCONNECTED":
        return Stage.OPEN
    if seen.event in _RESOLUTIONS:
        return Stage.RESOLVING
    timed_out = seen.event == "UNREACHABLE" and cm_state == "IDLE"
    if end.role == "client" and (seen.event in _CONNECT_OUTCOMES or timed_out):
        return Stage.CONNECTING
    return Stage.NEW if facts.state == "DISCONNECT" else _STAGES.get(cm_state or "", Stage.NEW)


class Ids:
    def __init__(
        self, ends: Ends, outcomes: Outcomes, emit: Emit, name_owner: Callable[[End], str]
    ) -> None:
        self._ends, self._outcomes, self._emit, self._name_owner = ends, outcomes, emit, name_owner

    def follow(self, end: End, seen: Sighting, facts: Id) -> None:
        resolves_again = end.stage is Stage.DONE and seen.event in _RESOLUTIONS
        if (end.stage is Stage.NEW and not end.call) or resolves_again:
            end.stage = _stage_at_first_sight(end, seen, facts)
        match seen.site:
            case "id_created":
                end.stopwatch = Stopwatch(seen.time_ns, facts.run_delay_ns)
            case "cm_send_req":
                end.stage = Stage.CONNECTING
                end.stopwatch.start("handshake", seen.time_ns)
            case "cm_disconnect":
                end.closed_by = end.closed_by or "local"
            case "cm_event_handler":
                self._event(end, seen, facts)
            case "cm_event_done":
                if seen.event == "CONNECT_REQUEST" and seen.status == -errno.ENOMEM:
                    self._drop(end, seen)
            case "cm_id_destroy":
                self._destroy(end, seen)
            case _ if seen.returned:
                self._return(end, seen, facts)
            case _:
                self._entry(end, seen, facts)

    def request_handled(self, end: End, seen: Sighting, cm: CmId) -> None:
        """The return of the callback by which ib_cm gives rdma_cm a request."""
        # rdma_cm installs another callback just before it offers the request to the listener.
        offered = cm.handler != end.handler
        if seen.status == -errno.ENOMEM and offered:
            self._drop(end, seen)
        elif seen.status and not offered:
            listeners = [self._name(other) for other in self._listeners(end)]
            end.evidence = verdicts.of_unoffered_request(end, seen.status, listeners)

    def _entry(self, end: End, seen: Sighting, facts: Id) -> None:
        if seen.site == "rdma_disconnect" and end.stage is Stage.OPEN:
            end.closed_by = end.closed_by or "local"
        if seen.site == "rdma_accept" and end.stage in (Stage.REQUESTED, Stage.CONNECTING):
            end.call = seen.site
        # Listening and resolving bind the id if they must, and that is no step of its own.
        if seen.site not in _STEPS or (seen.site == "rdma_bind_addr" and end.call):
            return
        states, phase, stage = _STEPS[seen.site]
        if facts.state in states:
            end.call, end.stage = seen.site, stage
            if phase:
                end.stopwatch.start(phase, seen.time_ns)

    def _return(self, end: End, seen: Sighting, facts: Id) -> None:
        # librdmacm binds a throwaway id as it starts, to learn whether the kernel has AF_IB.
        probing = facts.port_space == _PORT_SPACE_IB and not end.laddr
        if probing and seen.site == "rdma_bind_addr":
            end.call = None
            return
        self._emit(Call, end, seen, call_fields(seen.site, seen.status))
        if seen.site == end.call:
            end.call = None
            if seen.site == "rdma_accept":
                self._accept_returned(end, seen)
            else:
                self._step_returned(end, seen, facts)
        elif seen.site == "rdma_reject" and not seen.status:
            verdict = Verdict("consumer_reject", "the application refused")
            self._outcomes.reject(end, seen, verdict)
            self._outcomes.fail(end, seen, verdict)

    def _accept_returned(self, end: End, seen: Sighting) -> None:
        """A client calls it too, to confirm the reply."""
        if not seen.status:
            self._outcomes.accept(end, seen)
        elif end.role == "server":
            self._outcomes.fail_to_accept(end, seen, verdicts.of_error(seen.site, seen.status))
        else:
            verdict = verdicts.of_error("confirming the reply", seen.status)
            self._outcomes.fail(end, seen, verdict)

    def _step_returned(self, end: End, seen: Sighting, facts: Id) -> None:
        if seen.site == "rdma_bind_addr":
            end.stopwatch.stop(seen.time_ns)
        if not seen.status:
            if seen.site == "rdma_listen":
                self._outcomes.listen(end, seen, facts.backlog)
            return
        holders = [self._name(other) for other in self._ends.sharing_port(end, facts.port_space)]
        verdict = verdicts.of_address_error(end, seen.site, seen.status, holders)
        if seen.site in ("rdma_bind_addr", "rdma_listen"):
            self._outcomes.fail_to_listen(end, seen, verdict)
        elif seen.site == "rdma_resolve_addr":
            self._outcomes.fail(end, seen, verdict)
        else:
            step = seen.site.removesuffix("_locked")
            # An iWARP driver may open its TCP connection within the call.
            cause = "rejected" if seen.status == -errno.ECONNREFUSED else None
            self._outcomes.fail(end, seen, verdicts.of_error(step, seen.status, cause))

    def _event(self, end: End, seen: Sighting, facts: Id) -> None:
        # A wildcard listener hears a second time of each request.
        if seen.event == "CONNECT_REQUEST" and facts.state == "LISTEN":
            return
        self._emit(Call, end, seen, call_fields(f"RDMA_CM_EVENT_{seen.event}", seen.status))
        match seen.event:
            case "ADDR_RESOLVED" | "ROUTE_RESOLVED":
                end.stopwatch.stop(seen.time_ns)
            case "CONNECT_REQUEST":
                end.requested_ns = end.requested_ns or seen.time_ns
            case "ESTABLISHED":
                self._outcomes.connect(end, seen)
                self._outcomes.accept(end, seen)
            case "DISCONNECTED" if not seen.status:
                self._outcomes.close(end, seen)
            case _ if verdict := self._judge(end, seen):
                self._outcomes.fail(end, seen, verdict)

    def _judge(self, end: End, seen: Sighting) -> Verdict | None:
        """The verdict of an event that ends something badly."""
        error = verdicts.errno_name(seen.status)
        match seen.event:
            case "ADDR_ERROR":
                return verdicts.of_address_error(end, "resolving the address", seen.status)
            case "ROUTE_ERROR":
                return verdicts.of_error("resolving the route", seen.status, "no_route")
            case "CONNECT_ERROR":
                return verdicts.of_error("completing the connection", seen.status)
            case "DISCONNECTED" if seen.cm:
                return verdicts.of_silence(end, "DREQ", end.retries, error)
            case "DISCONNECTED":
                return verdicts.of_error("the connection", seen.status)
            case "DEVICE_REMOVAL":
                return verdicts.DEVICE_REMOVED
            case "REJECTED" | "UNREACHABLE" if seen.status > 0 or seen.event == "REJECTED":
                end.closed_by = end.closed_by or "remote"
                refusal = end.evidence and end.evidence.refusal
                if refusal and refusal.status == seen.status:
                    return end.evidence
                return verdicts.of_error("the request", seen.status, "rejected")
            case "UNREACHABLE":
                return self._judge_unreachable(end, seen, error)
        return None

    def _judge_unreachable(self, end: End, seen: Sighting, error: str | None) -> Verdict:
        """ib_cm goes back to IDLE before it reports a time-out. A neighbour's change does not."""
        waiting = end.stage is Stage.CONNECTING or end.role == "server"
        if not waiting or (seen.cm and seen.cm.state != "IDLE"):
            return verdicts.of_neighbor_change(end)
        message = "REP" if end.role == "server" else end.request.name if end.request else "request"
        return verdicts.of_silence(end, message, end.retries, error)

    def _destroy(self, end: End, seen: Sighting) -> None:
        resolving = end.stage is Stage.RESOLVING and end.stopwatch.running
        if end.stage is Stage.CONNECTING and end.cm_state in _CONNECTED:
            end.stage = Stage.DONE  # a full ring took its outcome, and that loss is reported
        elif end.stage is Stage.CONNECTING or resolving:
            self._outcomes.fail(end, seen, verdicts.of_abandonment(end))
        elif end.stage is Stage.REQUESTED and not end.request:
            self._outcomes.reject(end, seen, Verdict("consumer_reject", "the application closed"))
        else:
            self._outcomes.close(end, seen)
        self._ends.destroy(end, seen.time_ns)

    def _drop(self, end: End, seen: Sighting) -> None:
        backlogs = (other.id.backlog for other in self._listeners(end) if other.id)
        self._outcomes.reject(end, seen, verdicts.of_full_queue(end, next(backlogs, None)))

    def _listeners(self, end: End) -> list[End]:
        others = self._ends.sharing_port(end, (end.service_id or 0) >> 16)
        return [other for other in others if other.stage is Stage.LISTENING]

    def _name(self, end: End) -> str:
        return f"{endpoint(end.laddr, None)} ({self._name_owner(end)})"
