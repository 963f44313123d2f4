"""Follows queue pairs. One that the CM negotiated only lends its times to its end; any other, once
it is given a peer, is a connection of its own."""

from dataclasses import dataclass

from cmtrace.events import Connect
from cmtrace.model.addresses import address_of_gid
from cmtrace.rdma import qp_causes
from cmtrace.rdma.decode import HookRecord, Peer, Qp
from cmtrace.rdma.end import End, Failure, Hindrance, Stage
from cmtrace.rdma.ends import Ends
from cmtrace.rdma.host import Host
from cmtrace.rdma.outcomes import Emit, Outcomes, queue_pair_times

_STOPPED = ("ERR", "RESET")
Key = tuple[str | None, int]


@dataclass(slots=True)
class _QueuePair:
    create_ns: int | None = None
    modify_ns: int = 0
    end: End | None = None
    #: The move to RTR, while its connect waits for the one to RTS.
    ready: HookRecord | None = None
    #: Whether its owner has put it in the error state, or reset it.
    stopped: bool = False


class QueuePairs:
    def __init__(
        self, ends: Ends, outcomes: Outcomes, emit: Emit, host: Host, capacity: int
    ) -> None:
        self._ends, self._outcomes, self._emit, self._host = ends, outcomes, emit, host
        self._capacity = capacity
        self._known: dict[Key, _QueuePair] = {}
        #: The connected ones by their own GID and number, for a peer on this host to find.
        self._by_gid: dict[Key, End] = {}

    def all(self) -> list[End]:
        """Those that are connected without the CM."""
        ends = (each.end for each in self._known.values())
        return [end for end in ends if end and end.via == "verbs"]

    def add_listed(self, end: End) -> None:
        self._store((end.device, end.qpn or 0), _QueuePair(end=end))

    def found_in_error(self, key: Key, time_ns: int) -> None:
        """A listing shows it so. Unless its owner moved it there, a work request has failed."""
        known = self._known.get(key)
        if known and (end := known.end) and not (known.stopped or end.closed_by or end.broken):
            self._break(end, time_ns, qp_causes.FAILED_REQUEST)

    def follow(self, record: HookRecord, qp: Qp) -> End | None:
        """Gives the end that the record is about, if any."""
        key = record.device, qp.qpn
        if record.site == "qp_created":
            self._store(key, _QueuePair(qp.elapsed_ns))
            return None
        if not (known := self._known.get(key)):
            if record.site != "qp_modified":
                return None
            self._store(key, known := _QueuePair())
        end = known.end
        if end and end.via == "verbs":
            end.conn = end.conn or record.number
            if qp.source and not end.lgid:
                end.learn_from_gid(qp.source)
        if record.site == "ib_destroy_qp_user":
            self._stop(known, record)
            del self._known[key]
        elif record.site == "qp_modified":
            self._modified(known, record, qp)
        elif end:
            self._break(end, record.time_ns, qp_causes.of_event(record.status))
        return known.end or end

    def _modified(self, known: _QueuePair, record: HookRecord, qp: Qp) -> None:
        if qp.state in _STOPPED:
            if not record.status:
                self._stop(known, record)
            return
        known.modify_ns, known.stopped = known.modify_ns + qp.elapsed_ns, False
        if qp.peer and qp.state == "RTR":
            pid, module = self._host.identify(qp.owner)
            known.end = self._ends.of_queue_pair(record.device, qp.peer, pid)
            if not known.end and module != "rdma_cm":
                known.end = self._make(record, qp, qp.peer)
        elif record.status and not known.end and qp.state in ("INIT", "RTR"):
            known.end = self._make(record, qp, None)
        if not (end := known.end):
            return
        end.create_qp_ns, end.modify_qp_ns = known.create_ns, known.modify_ns
        if record.status:
            self._fail(known, end, record, qp)
        elif end.via == "verbs":
            end.state = qp.state
            if end.stage is Stage.CONNECTING and qp.state == "RTR":
                # One that only receives stays there.
                known.ready = record
                self._outcomes.hold(record, lambda: self._connect(known, record, record))
            elif known.ready:
                self._connect(known, known.ready, record)

    def _fail(self, known: _QueuePair, end: End, record: HookRecord, qp: Qp) -> None:
        table = self._host.gids(record.device, record.port_number) if qp.peer else []
        failure = qp_causes.of_change(end, record.status, qp, table, self._host.way_to)
        if end.stage is Stage.OPEN:
            end.ending = failure if end.state == "RTR" else end.ending
        elif end.via == "cm":
            end.evidence = failure
        else:
            known.end = known.ready = None
            self._outcomes.fail(end, record, failure)

    def _connect(self, known: _QueuePair, ready: HookRecord, record: HookRecord) -> None:
        if known.ready is not ready or not (end := known.end):
            return
        known.ready, end.stage, end.opened_ns = None, Stage.OPEN, record.time_ns
        if end.lgid:
            self._by_gid[end.lgid, end.qpn or 0] = end
        peer = self._by_gid.get((end.rgid, end.remote_qpn or 0))
        if peer and (peer.rgid, peer.remote_qpn) == (end.lgid, end.qpn):
            end.peer, peer.peer = peer, end
        self._emit(Connect, end, record, queue_pair_times(end))

    def _stop(self, known: _QueuePair, record: HookRecord) -> None:
        known.stopped, known.create_ns, known.modify_ns = True, None, 0
        if known.ready:
            self._connect(known, known.ready, known.ready)
        if (end := known.end) and end.via == "verbs":
            self._outcomes.close(end, record)
            self._by_gid.pop((end.lgid, end.qpn or 0), None)
        known.end = None

    def _break(self, end: End, time_ns: int, failure: Failure) -> None:
        end.broken, end.ending = Hindrance(time_ns, failure), end.ending or failure
        end.state = "ERR" if end.via == "verbs" else end.state

    def _make(self, record: HookRecord, qp: Qp, peer: Peer | None) -> End:
        end = End(record.number, "verbs", Stage.CONNECTING, "client", settled=True)
        end.owner, end.netns = qp.owner, qp.netns or None
        end.pid, end.module = self._host.identify(qp.owner)
        end.device, end.device_port = record.device, record.port_number or None
        end.qpn, end.qp_type = qp.qpn, qp.type
        if peer:
            end.remote_qpn, end.rgid, end.gid_index = peer.qpn, peer.gid, peer.source_index
            # Only RoCE has no LID, and there a GID is an IP address.
            end.raddr = None if peer.lid else address_of_gid(peer.gid)
            end.remote_lid = peer.lid or None
        if qp.source and not record.status:
            end.learn_from_gid(qp.source)
        return end

    def _store(self, key: Key, known: _QueuePair) -> None:
        self._known[key] = known
        if len(self._known) > self._capacity:
            self._ends.evicted += bool(self._known.pop(next(iter(self._known))).end)
