"""Takes an end from stage to stage. Several layers may report one outcome: the first one counts."""

from collections.abc import Callable

from cmtrace.events import Accept, Close, Connect, Event, Listen, Reject, State
from cmtrace.model.text import plural
from cmtrace.rdma.decode import HookRecord
from cmtrace.rdma.ends import End, Ends, Failure, Stage
from cmtrace.rdma.stopwatch import Stopwatch

#: Takes the event's type, the end, the hook record that showed it, and the event's own fields.
Emit = Callable[[type[Event], End, HookRecord, dict[str, object]], None]


def failure_fields(failure: Failure) -> dict[str, object]:
    fields = {"ok": False, "errno": failure.errno, "cause": failure.cause}
    return fields | {"detail": failure.detail, "mad": failure.refusal}


def _since(start_ns: int | None, record: HookRecord) -> int | None:
    return None if start_ns is None else record.time_ns - start_ns


class Outcomes:
    def __init__(self, ends: Ends, emit: Emit) -> None:
        self._ends, self._emit = ends, emit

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
        fields = self._finish_attempt(end, record)
        if end.retries and end.evidence:
            fields |= {"cause": end.evidence.cause, "detail": end.evidence.detail}
        elif end.retries:
            fields["detail"] = f"the request was resent {plural(end.retries, 'time')}"
        self._open(end, record)
        self._emit(Connect, end, record, fields)

    def accept(self, end: End, record: HookRecord) -> None:
        if end.stage is Stage.REQUESTED:
            self._open(end, record)
            self._emit(Accept, end, record, {"queue_ns": _since(end.requested_ns, record)})

    def fail_to_accept(self, end: End, record: HookRecord, failure: Failure) -> None:
        self._finish(end, record)
        fields = failure_fields(failure) | {"queue_ns": _since(end.requested_ns, record)}
        self._emit(Accept, end, record, fields)

    def reject(self, end: End, record: HookRecord, failure: Failure) -> None:
        if end.stage is not Stage.REQUESTED:
            return
        if client := self._ends.client_of(end):
            client.evidence = failure
        end.settled = True
        self._finish(end, record)
        self._emit(Reject, end, record, failure_fields(failure))

    def close(self, end: End, record: HookRecord, failure: Failure | None = None) -> None:
        if end.stage not in (Stage.OPEN, Stage.LISTENING):
            return
        # The event is the same whoever disconnected, and on iWARP no message tells.
        closed_by = end.closed_by or (None if record.event == "DISCONNECTED" else "local")
        fields = {"closed_by": closed_by, "duration_ns": _since(end.opened_ns, record)}
        self._finish(end, record)
        self._emit(Close, end, record, fields | (failure_fields(failure) if failure else {}))

    def fail(self, end: End, record: HookRecord, failure: Failure) -> None:
        """Ends whatever is under way."""
        match end.stage:
            case Stage.RESOLVING | Stage.CONNECTING:
                # An attempt that ends in silence has the cause that the server's end showed.
                if failure.cause in ("no_reply", "abandoned") and end.evidence:
                    failure = end.evidence._replace(errno=failure.errno)
                fields = self._finish_attempt(end, record)
                self._finish(end, record)
                self._emit(Connect, end, record, fields | failure_fields(failure))
            case Stage.REQUESTED:
                self.fail_to_accept(end, record, failure)
            case _:
                self.close(end, record, failure)

    def _finish_attempt(self, end: End, record: HookRecord) -> dict[str, object]:
        run_delay_ns = end.id.run_delay_ns if end.id else None
        fields = end.stopwatch.finish(record.time_ns, run_delay_ns) | {"retries": end.retries}
        # The application may try again with the same id.
        timed = "setup_ns" in fields
        end.stopwatch = Stopwatch(record.time_ns, run_delay_ns) if timed else Stopwatch()
        return fields

    def _open(self, end: End, record: HookRecord) -> None:
        end.stage, end.opened_ns, end.retries, end.evidence = Stage.OPEN, record.time_ns, 0, None

    def _finish(self, end: End, record: HookRecord) -> None:
        end.stage, end.evidence = Stage.DONE, None
        if not end.id:
            self._ends.linger(end, record.time_ns)
