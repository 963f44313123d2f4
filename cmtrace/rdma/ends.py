"""The table that joins an end's hook records from three layers."""

from collections import deque
from collections.abc import Iterator

from cmtrace.events import NS_PER_S
from cmtrace.model.paths import Endpoint
from cmtrace.rdma.decode import CmId, HookRecord, Id, Peer
from cmtrace.rdma.end import End, Stage
from cmtrace.rdma.mad import REQUESTS, Mad

#: Linux resends a message for up to 98 s, so a finished end may be spoken of for that long.
LINGER_NS = 120 * NS_PER_S
_MAX_LINGERING = 1 << 14
#: An id's port space, and its own address and its peer's, where it has one.
Place = tuple[int, Endpoint, Endpoint | None]


def place_of(port_space: int, local: Endpoint, remote: Endpoint) -> Place:
    return port_space, local, remote if remote[1] else None


class Ends:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_id: dict[tuple[int, int], End] = {}
        self._by_comm_id: dict[int, End] = {}
        #: Inbound ones by the peer's communication id: they have none of their own at first.
        self._by_requester: dict[int, End] = {}
        #: By device and the peer's QP number, until a queue pair is connected to that.
        self._by_peers_qp: dict[tuple[str | None, int | None], list[End]] = {}
        #: Those that are older than the tracer, until a hook sees them.
        self._listed: dict[Place, list[End]] = {}
        self._listed_requests: list[End] = []
        #: Those that have bound each port.
        self._holders: dict[int | None, dict[End, None]] = {}
        self._lingering: deque[tuple[int, End]] = deque()
        #: How many were forgotten for lack of room.
        self.evicted = 0

    def __len__(self) -> int:
        return len(self.all())

    def all(self) -> set[End]:
        listed = (end for ends in self._listed.values() for end in ends)
        return {
            *self._by_id.values(),
            *self._by_comm_id.values(),
            *self._by_requester.values(),
            *listed,
        }

    def add_listed(self, place: Place, end: End) -> None:
        self._listed.setdefault(place, []).append(end)
        if end.stage is Stage.REQUESTED:
            self._listed_requests.append(end)
        if not (end.role == "server" and end.rport):
            self.hold_port(end)

    def hold_port(self, end: End) -> None:
        self._holders.setdefault(end.lport, {})[end] = None

    def with_key(self, key: tuple[int, int]) -> End | None:
        return self._by_id.get(key)

    def of_id(self, record: HookRecord, facts: Id, pid: int | None) -> End | None:
        """A return makes no end: its id may have been destroyed meanwhile."""
        # Listeners share one ib_cm_id.
        cm = record.cm if record.cm and record.cm.state != "LISTEN" else None
        end = self._by_id.get(facts.key)
        listed = None
        if self._listed and facts.state != "IDLE" and not (end and end.listed_ns):
            listed = self._unlist(
                place_of(facts.port_space, facts.local, facts.remote), record, pid
            )
        if not end:
            if record.returned and not listed:
                return None
            end = (cm and self._find(cm)) or listed or End(record.number)
            self._store(self._by_id, facts.key, end)
        if listed and listed is not end:
            listed.stage, end.stalled_ns = Stage.DONE, end.stalled_ns or listed.stalled_ns
        if cm:
            self._name(end, cm.comm_id, cm.remote_comm_id)
        return end

    def of_cm_id(self, record: HookRecord, cm: CmId) -> End:
        end = self._find(cm) or self._make(record)
        self._name(end, cm.comm_id, cm.remote_comm_id)
        return end

    def of_message(self, record: HookRecord, mad: Mad, sent: bool, fresh: bool) -> End:
        ids = (mad.sender_id, mad.receiver_id)
        local, remote = ids if sent else ids[::-1]
        end = self._by_requester.get(remote) if remote else None
        if end and end.request and end.request.transaction != mad.transaction:
            end = None
        if mad.name in REQUESTS and fresh and not sent:
            # The kernel takes the repeat of a request that it turned away as a new one.
            if not end or end.stage is Stage.DONE:
                earlier, end = end, self._make(record)
                if earlier:
                    end.last_received, end.repeats = earlier.last_received, earlier.repeats
                if remote:
                    self._store(self._by_requester, remote, end)
        elif end and mad.name == "REJ":
            local = 0  # the kernel's own rejects echo whatever the request had in that place
        end = end or self._by_comm_id.get(local)
        end = end or self._listed_sender(record, mad, sent) or self._make(record)
        end.remote_comm_id = end.remote_comm_id or remote or None
        # Anyone can send us any id, so a received one names only an end that is new to us.
        if not end.comm_id and (sent or not end.request):
            self._name(end, local)
        return end

    def client_of(self, server: End) -> End | None:
        """The other end, if it is on this host."""
        client = self._by_comm_id.get(server.remote_comm_id or 0)
        return client if client and client.request and client.request == server.request else None

    def await_queue_pair(self, end: End) -> None:
        """Call it once the peer's QP number is known."""
        waiting = self._by_peers_qp.setdefault((end.device, end.remote_qpn), [])
        if end not in waiting:
            waiting.append(end)

    def of_queue_pair(self, device: str | None, peer: Peer, pid: int | None) -> End | None:
        """The end for which a queue pair is being connected, if the CM negotiated that."""
        for end in self._by_peers_qp.get((device, peer.qpn), ()):
            is_same = peer.gid in (None, end.rgid) and end.pid in (None, pid)
            if is_same and end.stage is not Stage.DONE:
                self._stop_awaiting(end)
                return end
        # No hook has seen the request that such an end is about to accept.
        waiting = (each for each in self._listed_requests if each.stage is Stage.REQUESTED)
        return next((each for each in waiting if each.pid == pid), None)

    def holding(self, port: int | None, netns: int | None) -> Iterator[End]:
        """The ids that have bound a local port, in any port space."""
        for other in self._holders.get(port, ()):
            if not (netns and other.netns) or netns == other.netns:
                yield other

    def destroy(self, end: End, time_ns: int) -> None:
        end.destroyed = True
        self._free_port(end)
        if end.id:
            self._by_id.pop(end.id.key, None)
        self.linger(end, time_ns)

    def linger(self, end: End, time_ns: int) -> None:
        """It is forgotten in a while, unless it is in use by then."""
        self._lingering.append((time_ns + LINGER_NS, end))
        self.expire(time_ns)

    def expire(self, time_ns: int) -> None:
        queue = self._lingering
        while queue and (queue[0][0] <= time_ns or len(queue) > _MAX_LINGERING):
            _, end = queue.popleft()
            if end.destroyed or not (end.id or end.stage in (Stage.CONNECTING, Stage.OPEN)):
                _discard(self._by_comm_id, end.comm_id, end)
                _discard(self._by_requester, end.remote_comm_id, end)
                self._stop_awaiting(end)

    def _free_port(self, end: End) -> None:
        if end in (holders := self._holders.get(end.lport, {})):
            del holders[end]
            if not holders:
                del self._holders[end.lport]

    def _stop_awaiting(self, end: End) -> None:
        if end in (waiting := self._by_peers_qp.get(key := (end.device, end.remote_qpn), [])):
            waiting.remove(end)
            if not waiting:
                del self._by_peers_qp[key]

    def _unlist(self, place: Place, record: HookRecord, pid: int | None = None) -> End | None:
        """Several namespaces may each have an id in one place."""
        if not (ends := self._listed.get(place)):
            return None
        if not (
            end := next((each for each in ends if pid in (None, each.pid) or not each.pid), None)
        ):
            return None
        ends.remove(end)
        if not ends:
            del self._listed[place]
        # The hooks' own account replaces what the listing could only infer.
        end.conn, end.stage, end.role = record.number, Stage.NEW, None
        self._free_port(end)
        return end

    def _listed_sender(self, record: HookRecord, mad: Mad, sent: bool) -> End | None:
        """An attempt that is older than the tracer shows itself by resending its request."""
        if not (sent and mad.addresses and mad.service_id):
            return None
        source, destination = mad.addresses[:2], mad.addresses[2:]
        return self._unlist(place_of(mad.service_id >> 16, source, destination), record)

    def _find(self, cm: CmId) -> End | None:
        if end := self._by_comm_id.get(cm.comm_id):
            return end
        requested = self._by_requester.get(cm.remote_comm_id)
        return requested if cm.remote_comm_id and requested and not requested.comm_id else None

    def _make(self, record: HookRecord) -> End:
        end = End(record.number)
        self.linger(end, record.time_ns)
        return end

    def _name(self, end: End, comm_id: int, remote_comm_id: int = 0) -> None:
        end.remote_comm_id = remote_comm_id or end.remote_comm_id
        if comm_id and comm_id != end.comm_id:
            _discard(self._by_comm_id, end.comm_id, end)
            end.comm_id = comm_id
            self._store(self._by_comm_id, comm_id, end)

    def _store[K](self, table: dict[K, End], key: K, end: End) -> None:
        table[key] = end
        if len(table) > self._capacity:
            self.evicted += table.pop(next(iter(table))).stage is not Stage.DONE


def _discard(table: dict[int, End], key: int | None, end: End) -> None:
    if key is not None and table.get(key) is end:
        del table[key]
