"""Makes the events, and filters them."""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from cmtrace.events import PHASE_FIELDS, Close, Event, make
from cmtrace.host.clock import kernel_ns
from cmtrace.model import matching
from cmtrace.model.addresses import WILDCARDS
from cmtrace.model.batch import Batch
from cmtrace.rdma.decode import Caller, HookRecord
from cmtrace.rdma.end import End
from cmtrace.rdma.mad import Mad
from cmtrace.rdma.outcomes import HOLD_NS
from cmtrace.rdma.vocabulary import REJECT_REASONS
from cmtrace.session.session import Session

_OF_END = ["conn", "laddr", "lport", "raddr", "rport", "role", "port", "via"]
_OF_END += ["device", "device_port", "netdev", "lgid", "rgid", "gid_index", "gid_type", "pkey"]
_OF_END += ["service_id", "qpn", "remote_qpn", "remote_lid", "qp_type", "comm_id", "remote_comm_id"]
_values_of = attrgetter(*_OF_END)
#: What a recording's filters read of a process's descent.
_LINEAGE = ("ancestors", "pid_lives")


class _Draft(NamedTuple):
    kind: type[Event]
    time_ns: int
    fields: dict[str, object]


class Reporter:
    def __init__(self, session: Session, holds: bool) -> None:
        """A message arrives before the kernel has found whose it is. With `holds`, it waits."""
        self._session, self.holds = session, holds
        self._held: dict[End, list[_Draft]] = {}
        self._events: list[Event] = []
        filters, counting = session.filters, session.options.counting
        self._kinds = frozenset(filters.events)
        #: A table of times wants that of a disconnect, though it wants no closes.
        self._times_closes = bool(counting and counting.timing and "close" not in self._kinds)
        self._outcome_tests = filters.tests("outcome")
        # A process that is killed leaves the kernel's filter before its ids are destroyed. An id
        # that is first seen then is older than the trace, so its owner is one of these.
        followed = tuple(pid for pid, _ in session.maps["followed"].items())
        at_start = filters.but(pid=filters.pid and followed, children=False)
        self._owner_tests = at_start.tests("owner")
        self._tests_but_pid = filters.but(pid=()).tests("owner")

    def emit(
        self, kind: type[Event], end: End, record: HookRecord, fields: dict[str, object]
    ) -> None:
        is_timed = self._times_closes and fields.get("disconnect_ns")
        if not record.enabled or not (kind.event in self._kinds or is_timed):
            return
        draft = _Draft(kind, record.time_ns, fields | {"cm_state": end.cm_state})
        self._held.setdefault(end, []).append(draft)
        if end.settled or not self.holds:
            self._release(end)

    def take(self, batch: Batch, now_ns: int | None) -> None:
        """Adds what is ready. All records up to `now_ns` are in; None ends all waits."""
        for end, drafts in list(self._held.items()):
            if end.settled or now_ns is None or drafts[0].time_ns + HOLD_NS < now_ns:
                self._release(end)
        events, self._events = matching.select(self._events, self._outcome_tests), []
        if self._times_closes:
            batch.counted_timings += Batch([e for e in events if type(e) is Close]).timings()
            events = [event for event in events if type(event) is not Close]
        batch.events += events

    def wanted(
        self, kind: type[Event], ends: Iterable[tuple[End, dict[str, object]]]
    ) -> list[Event]:
        """An event of now for each, as far as the filters on owners and addresses want it."""
        now_ns = kernel_ns()
        made = (self._make(end, _Draft(kind, now_ns, fields)) for end, fields in ends)
        return [event for event in made if event]

    def _release(self, end: End) -> None:
        made = (self._make(end, draft) for draft in self._held.pop(end))
        self._events += [event for event in made if event]

    def _make(self, end: End, draft: _Draft) -> Event | None:
        kind, time_ns, fields = draft
        session = self._session
        known = {"time": session.clock.text(time_ns), "proto": "rdma", "ok": True}
        known |= session.owners.fields(end.owner) if end.owner else {"comm": end.module}
        known |= dict(zip(_OF_END, _values_of(end), strict=True))
        known |= session.netns_fields(end.netns)
        if end.caller:
            known |= self._of_caller(end.caller)
        if end.peer and (fields.get("cause") or kind.event == "socket"):
            known |= self._of_peer(end.peer)
        if isinstance(mad := fields.pop("mad", None), Mad):
            known |= self._of_message(mad)
        if session.options.phases is False:  # a module's id is seen being made all the same
            fields |= dict.fromkeys(PHASE_FIELDS)
        event = make(kind, **known | fields)
        if event.role == "client" and event.laddr in WILDCARDS:
            event.laddr = None
        selection = session.selection
        if selection.wants_netns(end.netns or 0) and self._owner_wanted(end, event):
            return event if all(test(event) for test in selection.address_tests) else None
        return None

    def _of_caller(self, caller: Caller) -> dict[str, object]:
        own = self._session.owners.fields(caller.owner)
        lineage = {name: own[name] for name in _LINEAGE if name in own}
        return {"caller_pid": own["pid"], "caller_comm": own["comm"], **lineage}

    def _of_peer(self, peer: End) -> dict[str, object]:
        comm = self._session.owners.named[peer.owner].comm if peer.owner else peer.module
        fields = {"peer_pid": peer.pid, "peer_comm": comm, "peer_netns": peer.netns}
        return fields | {"peer_cause": peer.cause}

    def _of_message(self, mad: Mad) -> dict[str, object]:
        fields: dict[str, object] = {}
        if mad.name == "REJ":
            reason = REJECT_REASONS.get(mad.status)
            fields = {"reject_reason": mad.status, "reject_name": reason and reason.name}
        if self._session.options.private_data:
            fields["private_data"] = mad.private_data.rstrip(b"\0").hex() or None
        return fields

    def _owner_wanted(self, end: End, event: Event) -> bool:
        if end.caller and (end.caller.followed or not self._session.filters.pid):
            return all(test(event) for test in self._tests_but_pid)
        if not self._owner_tests or (end.owner and self._session.owners.wanted(end.owner)):
            return True
        if not self._session.selection.chooses_owners:
            return all(test(event) for test in self._owner_tests)
        return end.unjudged and all(test(event) for test in self._owner_tests)
