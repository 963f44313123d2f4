"""Finds the ends that are held up: attempts with no answer, and connections with no way out."""

from collections.abc import Iterable

from cmtrace.events import Stall
from cmtrace.rdma import causes
from cmtrace.rdma.decode import HookRecord
from cmtrace.rdma.end import CONNECTED, End, Hindrance, Stage
from cmtrace.rdma.host import Host
from cmtrace.rdma.outages import Outages
from cmtrace.rdma.outcomes import Emit, failure_fields

_USUAL_STATES = {Stage.CONNECTING: "REQ_SENT", Stage.REQUESTED: "REQ_RCVD"}
_RESOLVING_STATES = {"resolve_addr": "ADDR_QUERY", "resolve_route": "ROUTE_QUERY"}
_RECOVERED = "its way out is back; if it sent meanwhile, its queue pair may have failed"


def state_of(end: End) -> str | None:
    if end.via == "verbs":
        return end.state
    if end.stage is Stage.RESOLVING:
        return _RESOLVING_STATES.get(end.stopwatch.running or "")
    if end.stage is Stage.OPEN:
        return "REP_SENT" if end.unconfirmed else "ESTABLISHED"
    return end.cm_state if end.cm_state not in (None, "IDLE") else _USUAL_STATES.get(end.stage)


def waiting_since(end: End) -> int | None:
    """For a set-up that is at a step which another must take."""
    if end.via == "verbs":
        return None
    match end.stage:
        case Stage.CONNECTING if end.cm_state in CONNECTED:
            return None
        case Stage.CONNECTING if end.has_reply:
            return end.received_ns
        case Stage.RESOLVING | Stage.CONNECTING:
            return end.stopwatch.since_ns if end.stopwatch.running else end.listed_ns
        # A request that no callback has had may be the repeat of an old one.
        case Stage.REQUESTED if end.id or end.handler or end.listed_ns:
            return end.requested_ns or end.listed_ns
        case Stage.OPEN if end.unconfirmed and not end.closed_by and end.cm_state not in CONNECTED:
            return end.opened_ns
    return None


class Stalls:
    def __init__(self, outages: Outages, emit: Emit, host: Host, stall_ns: int) -> None:
        self._outages, self._emit, self._host, self._stall_ns = outages, emit, host, stall_ns
        #: Those that were held up when last seen. The rest cost nothing.
        self._watched: dict[End, None] = {}
        #: When records were last lost. The outcome of an earlier attempt may be among them.
        self.lost_ns = 0

    def follow(self, ends: Iterable[End], record: HookRecord) -> None:
        """Call it for those that a record may have changed."""
        for end in ends:
            since_ns = self._since(end, record.time_ns)
            if end.stalled_ns and since_ns != end.stalled_ns and not self._is_still(end, since_ns):
                fields = self._fields(end, record.time_ns - end.stalled_ns)
                was_open = end.cause in ("port_down", "address_removed") and end.stage is Stage.OPEN
                self._emit(
                    Stall, end, record, fields | {"detail": _RECOVERED if was_open else None}
                )
                end.stalled_ns = end.cause = None
            if since_ns:
                self._watched[end] = None
            else:
                self._watched.pop(end, None)

    def look(self, now_ns: int, at_least_ns: int | None = None) -> None:
        """Reports each that has been held up for the stall's time, or for a shorter one."""
        before_ns = now_ns - min(self._stall_ns, at_least_ns or self._stall_ns)
        for end in [end for end in self._watched if not end.stalled_ns]:
            if not (since_ns := self._since(end, now_ns)):
                del self._watched[end]
            elif since_ns <= before_ns and (found := self.hindrance(end, now_ns)):
                end.stalled_ns, end.cause = since_ns, found.failure.cause
                fields = self._fields(end, now_ns - since_ns) | failure_fields(found.failure)
                self._emit(Stall, end, HookRecord("stall", now_ns, 0), fields)

    def attempts(self, now_ns: int) -> list[tuple[End, dict[str, object]]]:
        """Each set-up that is under way, with the fields of the stall that it would be."""
        return [
            (end, self._fields(end, now_ns - found.since_ns) | failure_fields(found.failure))
            for end in self._watched
            if self._waiting_since(end) and (found := self.hindrance(end, now_ns))
            if found.since_ns < now_ns
        ]

    def hindrance(self, end: End, now_ns: int) -> Hindrance | None:
        if not (since_ns := self._since(end, now_ns)):
            return None
        found = self._outages.hindrance(end, now_ns) or end.broken
        failure = found.failure if found else causes.of_wait(end, now_ns)
        if failure.cause == "no_reply" and self._host.cannot_send(end):
            failure = causes.of_failed_manager(end)
        return Hindrance(since_ns, failure)

    def _waiting_since(self, end: End) -> int | None:
        since_ns = waiting_since(end)
        return since_ns if since_ns and since_ns > self.lost_ns else None

    def _since(self, end: End, now_ns: int) -> int | None:
        since_ns = self._waiting_since(end)
        if since_ns or end.stage is not Stage.OPEN:
            return since_ns
        # Its own disconnect puts a queue pair in the error state too.
        found = self._outages.hindrance(end, now_ns) or (None if end.closed_by else end.broken)
        return found and max(found.since_ns, end.opened_ns or 0)

    def _is_still(self, end: End, since_ns: int | None) -> bool:
        """Whether it is no better off, though the time from which it waits has changed."""
        if end.stage is Stage.DONE or end.closed_by or (end.stalled_ns or 0) <= self.lost_ns:
            return True
        was_listed = end.stalled_ns == end.listed_ns and end.stage is not Stage.OPEN
        return was_listed or bool(since_ns and not waiting_since(end))

    @staticmethod
    def _fields(end: End, stalled_ns: int) -> dict[str, object]:
        resends = end.retries if end.via == "cm" else None
        return {"state": state_of(end), "stalled_ns": stalled_ns, "retransmits": resends}
