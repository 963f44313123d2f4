"""Takes an end from stage to stage. Several layers may report one outcome: the first one counts."""

from collections import deque
from collections.abc import Callable
from copy import copy

from cmtrace.events import Accept, Close, Connect, Event, Listen, Reject, State
from cmtrace.model.text import plural
from cmtrace.rdma import causes
from cmtrace.rdma.decode import HookRecord
from cmtrace.rdma.end import End, Failure, Stage
from cmtrace.rdma.ends import Ends
from cmtrace.rdma.outages import Outages
from cmtrace.rdma.stopwatch import Stopwatch

#: Takes the event's type, the end, the hook record that showed it, and the event's own fields.
Emit = Callable[[type[Event], End, HookRecord, dict[str, object]], None]
#: How long an event waits for a later record that could change it.
HOLD_NS = 500_000_000
#: These may be the first sign of an outage.
_HELD_CAUSES = ("local_error", "transport_error")


def failure_fields(failure: Failure) -> dict[str, object]:
    fields = {"ok": False, "errno": failure.errno, "cause": failure.cause}
    return fields | {"detail": failure.detail, "mad": failure.refusal}


def _since(start_ns: int | None, record: HookRecord) -> int | None:
    return None if start_ns is None else record.time_ns - start_ns


def queue_pair_times(end: End) -> dict[str, object]:
    return {"create_qp_ns": end.create_qp_ns, "modify_qp_ns": end.modify_qp_ns}


class Outcomes:
    def __init__(self, ends: Ends, outages: Outages, emit: Emit, stall_ns: int) -> None:
        self._ends, self._outages, self._emit, self._stall_ns = ends, outages, emit, stall_ns
        self._held: deque[tuple[int, Callable[[], None]]] = deque()

    def hold(self, record: HookRecord, conclude: Callable[[], None]) -> None:
        self._held.append((record.time_ns + HOLD_NS, conclude))

    def release(self, now_ns: int | None) -> None:
        """All records up to `now_ns` are in; None ends all waits."""
        while self._held and (now_ns is None or self._held[0][0] <= now_ns):
            self._held.popleft()[1]()

    def state(self, end: End, record: HookRecord) -> None:
        if not record.cm or record.cm.state == end.cm_state:
            return
        old, elapsed_ns = end.cm_state, _since(end.cm_state_ns, record)
        end.cm_state, end.cm_state_ns = record.cm.state, record.time_ns
        if not old and end.stage is Stage.REQUESTED:
            old = "IDLE"
        if old or end.cm_state != "IDLE":
            fields = {"old_state": old, "new_state": end.cm_state, "elapsed_ns": elapsed_ns}
            self._emit(State, end, record, dict(fields))

    def listen(self, end: End, record: HookRecord, backlog: int) -> None:
        end.role, end.stage, end.opened_ns = "server", Stage.LISTENING, record.time_ns
        self._emit(Listen, end, record, {"backlog": backlog})

    def fail_to_listen(self, end: End, record: HookRecord, failure: Failure) -> None:
        self._emit(
            Listen, end, record, failure_fields(failure) | {"role": "server", "port": end.lport}
        )

    def connect(self, end: End, record: HookRecord) -> None:
        if end.stage is not Stage.CONNECTING:
            return
        delay = (end.retries and end.evidence) or self._slow_server(end, record)
        fields = self._finish_attempt(end, record) | queue_pair_times(end)
        if delay:
            fields |= {"cause": delay.cause, "detail": delay.detail}
        elif end.retries:
            fields["detail"] = f"the request was resent {plural(end.retries, 'time')}"
        self._open(end, record)
        self._emit(Connect, end, record, fields)

    def accept(self, end: End, record: HookRecord) -> None:
        if end.stage is Stage.REQUESTED:
            self._open(end, record)
            fields = {"queue_ns": _since(end.requested_ns, record)} | queue_pair_times(end)
            self._emit(Accept, end, record, fields)

    def fail_to_accept(self, end: End, record: HookRecord, failure: Failure) -> None:
        fields: dict[str, object] = {"queue_ns": _since(end.requested_ns, record)}
        self._conclude(Accept, end, record, fields, failure)

    def reject(self, end: End, record: HookRecord, failure: Failure) -> None:
        if end.stage is not Stage.REQUESTED:
            return
        if end.peer:
            end.peer.evidence = failure._replace(errno=None)
        end.settled, end.cause = True, failure.cause
        self._finish(end, record)
        self._emit(Reject, end, record, failure_fields(failure))

    def close(self, end: End, record: HookRecord, failure: Failure | None = None) -> None:
        if end.stage not in (Stage.OPEN, Stage.LISTENING):
            return
        # The event is the same whoever disconnected, and on iWARP no message tells.
        answered = record.event == "DISCONNECTED"
        closed_by = end.closed_by or (None if answered else "local")
        fields = {"closed_by": closed_by, "duration_ns": _since(end.opened_ns, record)}
        if end.ending and not (failure and failure.cause == "device_removed"):
            failure = end.ending._replace(errno=failure.errno if failure else None)
        if answered and not failure:
            fields["disconnect_ns"] = _since(end.closing_ns, record)
        if end.via == "verbs":  # whether it survived, only its application knows
            fields["detail"] = self._outages.recall(end, record.time_ns)
        self._conclude(Close, end, record, dict(fields), failure)

    def fail(self, end: End, record: HookRecord, failure: Failure) -> None:
        """Ends whatever is under way."""
        match end.stage:
            case Stage.RESOLVING | Stage.CONNECTING:
                # An attempt that ends in silence has the cause that was seen on the way.
                if failure.cause in ("no_reply", "abandoned"):
                    known = end.evidence or self._slow_server(end, record)
                    failure = (
                        known._replace(errno=failure.errno or known.errno) if known else failure
                    )
                self._conclude(Connect, end, record, self._finish_attempt(end, record), failure)
            case Stage.REQUESTED:
                self.fail_to_accept(end, record, failure)
            case _:
                self.close(end, record, failure)

    def _slow_server(self, end: End, record: HookRecord) -> Failure | None:
        return causes.of_slow_server(end, record.time_ns, self._stall_ns)

    def _conclude(
        self,
        kind: type[Event],
        end: End,
        record: HookRecord,
        fields: dict[str, object],
        failure: Failure | None,
    ) -> None:
        def explained(end: End) -> Failure | None:
            return failure if listened else self._outages.explain(end, failure, record.time_ns)

        def emit(end: End) -> None:
            if found := explained(end):
                end.cause = found.cause
            self._emit(kind, end, record, fields | (failure_fields(found) if found else {}))

        listened = end.stage is Stage.LISTENING
        if (found := explained(end)) and found.cause in _HELD_CAUSES:
            as_it_was = copy(end)
            self.hold(record, lambda: emit(as_it_was))
        else:
            emit(end)
        self._finish(end, record)

    def _finish_attempt(self, end: End, record: HookRecord) -> dict[str, object]:
        run_delay_ns = end.id.run_delay_ns if end.id else None
        fields = end.stopwatch.finish(record.time_ns, run_delay_ns) | {"retries": end.retries}
        # The application may try again with the same id.
        timed = "setup_ns" in fields
        end.stopwatch = Stopwatch(record.time_ns, run_delay_ns) if timed else Stopwatch()
        return fields

    def _open(self, end: End, record: HookRecord) -> None:
        end.stage, end.opened_ns, end.retries, end.evidence = Stage.OPEN, record.time_ns, 0, None
        end.send_status, end.acknowledged = None, False

    def _finish(self, end: End, record: HookRecord) -> None:
        end.stage, end.evidence, end.stalled_ns = Stage.DONE, None, None
        if not end.id and end.via == "cm":
            self._ends.linger(end, record.time_ns)
