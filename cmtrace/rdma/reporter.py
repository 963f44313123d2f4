"""Makes the events, and filters them."""

from operator import attrgetter
from typing import NamedTuple

from cmtrace.events import Event, make
from cmtrace.model import matching
from cmtrace.model.addresses import WILDCARDS
from cmtrace.rdma.decode import HookRecord
from cmtrace.rdma.ends import End
from cmtrace.rdma.host import LiveHost
from cmtrace.rdma.mad import Mad
from cmtrace.rdma.vocabulary import REJECT_REASONS
from cmtrace.session.session import Session

#: A message arrives before the kernel has found whose it is, so its event waits for that long.
HOLD_NS = 500_000_000
_OF_END = ["conn", "laddr", "lport", "raddr", "rport", "role", "port", "device", "netdev"]
_OF_END += ["lgid", "rgid", "service_id", "pkey", "qpn", "remote_qpn", "comm_id", "remote_comm_id"]
_values_of = attrgetter(*_OF_END)


class _Draft(NamedTuple):
    kind: type[Event]
    time_ns: int
    fields: dict[str, object]


class Reporter:
    def __init__(self, session: Session, host: LiveHost, holds: bool) -> None:
        self._session, self._host, self.holds = session, host, holds
        self._held: dict[End, list[_Draft]] = {}
        self._events: list[Event] = []
        filters = session.filters
        self._kinds = frozenset(filters.events)
        self._tests = filters.tests("outcome") + session.selection.address_tests
        # A process that is killed leaves the kernel's filter before its ids are destroyed. An id
        # that is first seen then is older than the trace, so its owner is one of these.
        followed = tuple(pid for pid, _ in session.maps["followed"].items())
        at_start = filters.but(pid=filters.pid and followed, children=False)
        self._owner_tests = at_start.tests("owner")

    def emit(
        self, kind: type[Event], end: End, record: HookRecord, fields: dict[str, object]
    ) -> None:
        if not record.enabled or kind.event not in self._kinds:
            return
        draft = _Draft(kind, record.time_ns, fields | {"cm_state": end.cm_state})
        self._held.setdefault(end, []).append(draft)
        if end.settled or not self.holds:
            self._release(end)

    def take(self, now_ns: int | None) -> list[Event]:
        """The events that are ready. All records up to `now_ns` are in; None ends all waits."""
        for end, drafts in list(self._held.items()):
            if end.settled or now_ns is None or drafts[0].time_ns + HOLD_NS < now_ns:
                self._release(end)
        events, self._events = self._events, []
        return matching.select(events, self._tests)

    def _release(self, end: End) -> None:
        for draft in self._held.pop(end):
            self._add(end, draft)

    def _add(self, end: End, draft: _Draft) -> None:
        kind, time_ns, fields = draft
        known = {"time": self._session.clock.text(time_ns), "proto": "rdma", "ok": True}
        known |= self._session.owners.fields(end.owner) if end.owner else {"comm": end.module}
        known |= dict(zip(_OF_END, _values_of(end), strict=True))
        known |= self._session.netns_fields(end.netns)
        if isinstance(mad := fields.pop("mad", None), Mad):
            known |= self._of_message(mad)
        event = make(kind, **known | fields)
        if event.role == "client" and event.laddr in WILDCARDS:
            event.laddr = None
        if self._session.selection.wants_netns(end.netns or 0) and self._owner_wanted(end, event):
            self._events.append(event)

    def _of_message(self, mad: Mad) -> dict[str, object]:
        fields: dict[str, object] = {}
        if mad.name == "REJ":
            reason = REJECT_REASONS.get(mad.status)
            fields = {"reject_reason": mad.status, "reject_name": reason and reason.name}
        if self._session.options.private_data:
            fields["private_data"] = mad.private_data.rstrip(b"\0").hex() or None
        return fields

    def _owner_wanted(self, end: End, event: Event) -> bool:
        if not self._owner_tests or (end.owner and self._session.owners.wanted(end.owner)):
            return True
        if not self._session.selection.chooses_owners:
            return all(test(event) for test in self._owner_tests)
        return end.unjudged and all(test(event) for test in self._owner_tests)
