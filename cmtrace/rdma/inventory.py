"""The ids and the queue pairs without the CM that exist now, as rows of `sockets`."""

import time
from collections.abc import Hashable

from cmtrace.events import NS_PER_S, Event, Socket
from cmtrace.host.clock import kernel_ns
from cmtrace.loader.objects import open_object
from cmtrace.model.matching import select
from cmtrace.model.options import USUAL_CONNECTIONS
from cmtrace.rdma.end import End, Stage
from cmtrace.rdma.follower import Follower
from cmtrace.rdma.host import LiveHost
from cmtrace.rdma.preexisting import Listed, Listing
from cmtrace.rdma.reporter import Reporter
from cmtrace.rdma.stalls import state_of, waiting_since
from cmtrace.rdma.tracer import RdmaTracer
from cmtrace.session.session import Plan, Session
from cmtrace.session.tracer import Tracer

_FIRST_PAUSE_NS = NS_PER_S // 20


def _key(end: End) -> Hashable:
    if end.via == "verbs":
        return end.device, end.qpn
    return end.laddr, end.lport, end.raddr, end.rport, end.pid


def _counted(end: End) -> dict[str, object]:
    cause = end.cause if end.stalled_ns else None
    return {"state": end.state, "conn": None, "ok": not cause, "cause": cause}


class Lister(Tracer):
    def __init__(self, session: Session, tracer: RdmaTracer | None) -> None:
        """A tracer knows what a listing does not: for how long each end has been as it is."""
        self._session, self._tracer = session, tracer
        if not session.probes:  # the filters on owners and namespaces are kept in maps
            sizes = {"rdma_ring": session.options.buffer_size}
            session.load(Plan(open_object("rdma"), [], sizes, {}))
        self._host = LiveHost(session.owners)

    def sockets(self) -> list[Event]:
        follower, (listing, found) = self._follower(), self._look()
        if self._tracer:
            self._tracer.catch_up()
        else:
            found = self._watch(follower, listing, found)
        now_ns = kernel_ns()
        for end, qp_state in found if self._tracer else ():
            if qp_state == "ERR":
                follower.queue_pairs.found_in_error((end.device, end.qpn or 0), now_ns)
        known = {_key(end): end for end in follower.all() if end.stage is not Stage.DONE}
        rows = [self._row(follower, each, known.get(_key(each.end)), now_ns) for each in found]
        return Reporter(self._session, holds=False).wanted(Socket, rows)

    def open_counts(self) -> list[Event]:
        """It is asked again and again, so it leaves the adapters alone."""
        self._host.refresh()
        listed = Listing(self._host, kernel_ns(), queue_pairs=False).ids()
        ends = {_key(end): end for end, _ in listed if end.state == "CONNECT"}
        for end in self._tracer.follower.all() if self._tracer else ():
            if end.stage is not Stage.DONE and (end.via == "verbs" or _key(end) in ends):
                ends[_key(end)] = end
        rows = ((end, _counted(end)) for end in ends.values())
        wanted = Reporter(self._session, holds=False).wanted(Socket, rows)
        return select(wanted, self._session.filters.tests("outcome"))

    def _follower(self) -> Follower:
        if self._tracer:
            return self._tracer.follower
        options = self._session.options
        sizes = options.max_connections or USUAL_CONNECTIONS, options.stall_ns
        return Follower(self._host, lambda *_: None, *sizes, sees_ids=True, sees_mad_layer=True)

    def _look(self) -> tuple[Listing, list[Listed]]:
        self._host.refresh()
        listing = Listing(self._host, kernel_ns())
        return listing, [*listing.ids(), *listing.queue_pairs()]

    def _watch(self, follower: Follower, listing: Listing, found: list[Listed]) -> list[Listed]:
        """One look cannot tell a set-up from a stall, so it looks again while any such remains."""
        began_ns, pause_ns = kernel_ns(), _FIRST_PAUSE_NS
        first = {_key(end): end for end, _ in found}
        while True:
            doubtful = [end for end, _ in found if waiting_since(end) or end.broken]
            same = [
                end for end in doubtful if (old := first.get(_key(end))) and old.stage is end.stage
            ]
            left_ns = began_ns + self._session.options.stall_ns - kernel_ns()
            if not same or left_ns <= 0:
                break
            time.sleep(min(pause_ns, left_ns) / NS_PER_S)
            (listing, found), pause_ns = self._look(), 2 * pause_ns
        for end in same:
            end.listed_ns = began_ns
            end.broken = end.broken and end.broken._replace(since_ns=began_ns)
        ends = [end for end, _ in found]
        listing.note_outages(follower.outages, ends)
        follower.add_listed(ends)
        return found

    def _row(
        self, follower: Follower, listed: Listed, known: End | None, now_ns: int
    ) -> tuple[End, dict[str, object]]:
        # A listener's row has its device, which its end may not have.
        end = known if known and listed.end.stage is not Stage.LISTENING else listed.end
        end.peer = end.peer or listed.end.peer
        fields: dict[str, object] = {"state": listed.end.state, "conn": None}
        fields["age_ns"] = end.opened_ns and now_ns - end.opened_ns
        if not (found := follower.stalls.hindrance(end, now_ns)):
            return end, fields
        since_ns, failure = found
        is_certain = failure.cause in ("port_down", "address_removed") or failure == end.ending
        has_lasted = now_ns - since_ns >= self._session.options.stall_ns
        if is_certain or has_lasted:
            end.cause = failure.cause
            fields |= {"ok": False, "cause": failure.cause, "detail": failure.detail}
            fields["stalled_ns"] = now_ns - since_ns if has_lasted else None
            fields["cm_state"] = state_of(end) if end.via == "cm" else None
        return end, fields
