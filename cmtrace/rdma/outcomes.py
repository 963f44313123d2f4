"""Takes an end from stage to stage. Several layers may report one outcome: the first one counts."""

from collections.abc import Callable

from cmtrace.events import Accept, Close, Connect, Event, Listen, Reject, State
from cmtrace.rdma.ends import End, Ends, Stage, Verdict
from cmtrace.rdma.sightings import Sighting
from cmtrace.rdma.stopwatch import Stopwatch
from cmtrace.text import plural

#: Takes the event's type, the end, the sighting that showed it, and the event's own fields.
Emit = Callable[[type[Event], End, Sighting, dict[str, object]], None]


def failure(verdict: Verdict) -> dict[str, object]:
    fields = {"ok": False, "errno": verdict.errno, "cause": verdict.cause}
    return fields | {"detail": verdict.detail, "mad": verdict.refusal}


def _since(start_ns: int | None, seen: Sighting) -> int | None:
    return None if start_ns is None else seen.time_ns - start_ns


class Outcomes:
    def __init__(self, ends: Ends, emit: Emit) -> None:
        self._ends, self._emit = ends, emit

    def state(self, end: End, seen: Sighting) -> None:
        if not seen.cm or seen.cm.state == end.cm_state:
            return
        old, elapsed_ns = end.cm_state, _since(end.cm_state_ns, seen)
        end.cm_state, end.cm_state_ns = seen.cm.state, seen.time_ns
        if not old and end.stage is Stage.REQUESTED:
            old = "IDLE"
        if old or end.cm_state != "IDLE":
            fields = {"old_state": old, "new_state": end.cm_state, "elapsed_ns": elapsed_ns}
            self._emit(State, end, seen, dict(fields))

    def listen(self, end: End, seen: Sighting, backlog: int) -> None:
        end.role, end.stage, end.opened_ns = "server", Stage.LISTENING, seen.time_ns
        self._emit(Listen, end, seen, {"backlog": backlog})

    def fail_to_listen(self, end: End, seen: Sighting, verdict: Verdict) -> None:
        self._emit(Listen, end, seen, failure(verdict) | {"role": "server", "port": end.lport})

    def connect(self, end: End, seen: Sighting) -> None:
        if end.stage is not Stage.CONNECTING:
            return
        fields = self._finish_attempt(end, seen)
        if end.retries and end.evidence:
            fields |= {"cause": end.evidence.cause, "detail": end.evidence.detail}
        elif end.retries:
            fields["detail"] = f"the request was resent {plural(end.retries, 'time')}"
        self._open(end, seen)
        self._emit(Connect, end, seen, fields)

    def accept(self, end: End, seen: Sighting) -> None:
        if end.stage is Stage.REQUESTED:
            self._open(end, seen)
            self._emit(Accept, end, seen, {"queue_ns": _since(end.requested_ns, seen)})

    def fail_to_accept(self, end: End, seen: Sighting, verdict: Verdict) -> None:
        self._finish(end, seen)
        fields = failure(verdict) | {"queue_ns": _since(end.requested_ns, seen)}
        self._emit(Accept, end, seen, fields)

    def reject(self, end: End, seen: Sighting, verdict: Verdict) -> None:
        if end.stage is not Stage.REQUESTED:
            return
        if client := self._ends.client_of(end):
            client.evidence = verdict
        end.settled = True
        self._finish(end, seen)
        self._emit(Reject, end, seen, failure(verdict))

    def close(self, end: End, seen: Sighting, verdict: Verdict | None = None) -> None:
        if end.stage not in (Stage.OPEN, Stage.LISTENING):
            return
        # The event is the same whoever disconnected, and on iWARP no message tells.
        closed_by = end.closed_by or (None if seen.event == "DISCONNECTED" else "local")
        fields = {"closed_by": closed_by, "duration_ns": _since(end.opened_ns, seen)}
        self._finish(end, seen)
        self._emit(Close, end, seen, fields | (failure(verdict) if verdict else {}))

    def fail(self, end: End, seen: Sighting, verdict: Verdict) -> None:
        """Ends whatever is under way."""
        match end.stage:
            case Stage.RESOLVING | Stage.CONNECTING:
                # An attempt that ends in silence has the cause that the server's end showed.
                if verdict.cause in ("no_reply", "abandoned") and end.evidence:
                    verdict = end.evidence._replace(errno=verdict.errno)
                fields = self._finish_attempt(end, seen)
                self._finish(end, seen)
                self._emit(Connect, end, seen, fields | failure(verdict))
            case Stage.REQUESTED:
                self.fail_to_accept(end, seen, verdict)
            case _:
                self.close(end, seen, verdict)

    def _finish_attempt(self, end: End, seen: Sighting) -> dict[str, object]:
        run_delay_ns = end.id.run_delay_ns if end.id else None
        fields = end.stopwatch.finish(seen.time_ns, run_delay_ns) | {"retries": end.retries}
        # The application may try again with the same id.
        timed = "setup_ns" in fields
        end.stopwatch = Stopwatch(seen.time_ns, run_delay_ns) if timed else Stopwatch()
        return fields

    def _open(self, end: End, seen: Sighting) -> None:
        end.stage, end.opened_ns, end.retries, end.evidence = Stage.OPEN, seen.time_ns, 0, None

    def _finish(self, end: End, seen: Sighting) -> None:
        end.stage, end.evidence = Stage.DONE, None
        if not end.id:
            self._ends.linger(end, seen.time_ns)
