"""One end of a connection, and the table that joins its hook records from three layers."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from cmtrace.events import NS_PER_S
from cmtrace.rdma.decode import CmId, HookRecord, Id
from cmtrace.rdma.mad import REQUESTS, Mad
from cmtrace.rdma.stopwatch import Stopwatch

K = TypeVar("K")
#: Linux resends a message for up to 98 s, so a finished end may be spoken of for that long.
LINGER_NS = 120 * NS_PER_S
_MAX_LINGERING = 1 << 14


class Stage(Enum):
    #: Nothing that has an outcome is known to have begun.
    NEW = auto()
    RESOLVING = auto()
    CONNECTING = auto()
    #: An inbound request waits for its answer.
    REQUESTED = auto()
    OPEN = auto()
    LISTENING = auto()
    DONE = auto()


class Failure(NamedTuple):
    """Why something failed."""

    cause: str | None
    detail: str
    errno: str | None = None
    #: The message that refused, if one did.
    refusal: Mad | None = None


@dataclass(slots=True, eq=False)
class End:
    conn: int
    stage: Stage = Stage.NEW
    role: str | None = None
    #: Its rdma_cm_id as last seen, or None if it is known only from the layers below.
    id: Id | None = None
    destroyed: bool = False
    #: The bytes of a struct owner, as first seen: by the end, the process may be gone.
    owner: bytes | None = None
    #: The kernel module that owns it.
    module: str | None = None
    #: Whether the kernel's filters could not judge the owner, so that Python must.
    unjudged: bool = False
    #: Whether nothing more will be learned of its owner.
    settled: bool = False

    netns: int | None = None
    laddr: str | None = None
    lport: int | None = None
    raddr: str | None = None
    rport: int | None = None
    device: str | None = None
    netdev: str | None = None
    lgid: str | None = None
    rgid: str | None = None
    service_id: int | None = None
    pkey: int | None = None
    qpn: int | None = None
    remote_qpn: int | None = None
    comm_id: int | None = None
    remote_comm_id: int | None = None

    cm_state: str | None = None
    cm_state_ns: int | None = None
    #: The callback to which ib_cm first gave its request.
    handler: int | None = None
    #: The rdma_cm call that began the step that it is at.
    call: str | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    requested_ns: int | None = None
    opened_ns: int | None = None
    closed_by: str | None = None

    request: Mad | None = None
    last_received: Mad | None = None
    repeats: int = 0
    retries: int = 0
    #: What a message, or the other end on this host, showed ahead of the outcome.
    evidence: Failure | None = None

    @property
    def port(self) -> int | None:
        """The server's port, whichever end this is."""
        return {"client": self.rport, "server": self.lport, None: None}[self.role]

    def learn_from_id(self, record: HookRecord, facts: Id) -> None:
        if not self.owner:
            self.owner, self.unjudged = facts.owner, record.site == "cm_id_destroy"
        self.id, self.settled, self.netns = facts, True, facts.netns
        self.laddr, self.lport = facts.local[0] or self.laddr, facts.local[1] or self.lport
        self.raddr, self.rport = facts.remote[0] or self.raddr, facts.remote[1] or self.rport
        self.netdev = facts.netdev or self.netdev
        self.lgid, self.rgid = facts.lgid or self.lgid, facts.rgid or self.rgid
        self.pkey = facts.pkey or self.pkey
        self.qpn, self.remote_qpn = facts.qpn or self.qpn, facts.remote_qpn or self.remote_qpn
        if not self.role and (facts.inbound or facts.state == "LISTEN"):
            self.role = "server"
        elif not self.role and self.raddr:
            self.role = "client"
        if port := self.port:
            self.service_id = facts.port_space << 16 | port

    def learn_from_message(self, mad: Mad, sent: bool) -> None:
        if sent:
            self.qpn = mad.sender_qpn or self.qpn
        else:
            self.remote_qpn = self.remote_qpn or mad.sender_qpn
        if mad.name not in REQUESTS or self.request:
            return
        self.request, self.role = mad, "client" if sent else "server"
        self.service_id, self.pkey = mad.service_id, mad.pkey
        if mad.sender_gid:
            gids = (mad.sender_gid, mad.receiver_gid)
            self.lgid, self.rgid = gids if sent else gids[::-1]
        if mad.addresses and not self.id:
            source, destination = mad.addresses[:2], mad.addresses[2:]
            local, remote = (source, destination) if sent else (destination, source)
            (self.laddr, self.lport), (self.raddr, self.rport) = local, remote


class Ends:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_id: dict[tuple[int, int], End] = {}
        self._by_comm_id: dict[int, End] = {}
        #: Inbound ones by the peer's communication id: they have none of their own at first.
        self._by_requester: dict[int, End] = {}
        self._lingering: deque[tuple[int, End]] = deque()
        #: How many were forgotten for lack of room.
        self.evicted = 0

    def __len__(self) -> int:
        return len(
            {*self._by_id.values(), *self._by_comm_id.values(), *self._by_requester.values()}
        )

    def of_id(self, record: HookRecord, facts: Id) -> End | None:
        """A return makes no end: its id may have been destroyed meanwhile."""
        # Listeners share one ib_cm_id.
        cm = record.cm if record.cm and record.cm.state != "LISTEN" else None
        end = self._by_id.get(facts.key)
        if not end:
            if record.returned:
                return None
            end = (cm and self._find(cm)) or End(record.number)
            self._store(self._by_id, facts.key, end)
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
        end = end or self._by_comm_id.get(local) or self._make(record)
        end.remote_comm_id = end.remote_comm_id or remote or None
        # Anyone can send us any id, so a received one names only an end that is new to us.
        if not end.comm_id and (sent or not end.request):
            self._name(end, local)
        return end

    def client_of(self, server: End) -> End | None:
        """The other end, if it is on this host."""
        client = self._by_comm_id.get(server.remote_comm_id or 0)
        return client if client and client.request and client.request == server.request else None

    def sharing_port(self, end: End, port_space: int) -> Iterator[End]:
        """The other ids that were seen to bind its local port."""
        for other in self._by_id.values():
            if (
                other.lport == end.lport
                and other is not end
                and other.id
                and not other.id.inbound
                and other.id.state != "IDLE"
                and other.id.port_space == port_space
                and end.netns in (None, other.netns)
            ):
                yield other

    def destroy(self, end: End, time_ns: int) -> None:
        end.destroyed = True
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

    def _store(self, table: dict[K, End], key: K, end: End) -> None:
        table[key] = end
        if len(table) > self._capacity:
            self.evicted += table.pop(next(iter(table))).stage is not Stage.DONE


def _discard(table: dict[int, End], key: int | None, end: End) -> None:
    if key is not None and table.get(key) is end:
        del table[key]
