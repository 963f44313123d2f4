"""One end of a connection: all that is known of it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from cmtrace.host.rdma_ports import Gid
from cmtrace.model.addresses import address_of_gid
from cmtrace.rdma.decode import Caller, HookRecord, Id
from cmtrace.rdma.mad import REQUESTS, Mad
from cmtrace.rdma.stopwatch import Stopwatch

#: The states of an ib_cm_id whose handshake has succeeded.
CONNECTED = ("ESTABLISHED", "DREQ_SENT", "DREQ_RCVD", "TIMEWAIT")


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


class Hindrance(NamedTuple):
    """What holds an end up. It is a stall once it has lasted."""

    since_ns: int
    failure: Failure


@dataclass(slots=True, eq=False)
class End:
    #: None for one that is older than the tracer, until a hook sees it.
    conn: int | None
    via: str = "cm"
    stage: Stage = Stage.NEW
    role: str | None = None
    #: Its rdma_cm_id as last seen, or None if it is known only from the layers below.
    id: Id | None = None
    destroyed: bool = False
    #: The bytes of a struct owner, as first seen: by the end, the process may be gone.
    owner: bytes | None = None
    pid: int | None = None
    #: The owner, for a sentence.
    named: str | None = None
    #: The kernel module that owns it, and the process that asked the module for it.
    module: str | None = None
    caller: Caller | None = None
    #: Whether the kernel's filters could not judge the owner, so that Python must.
    unjudged: bool = False
    #: Whether nothing more will be learned of its owner.
    settled: bool = False

    netns: int | None = None
    laddr: str | None = None
    lport: int | None = None
    raddr: str | None = None
    rport: int | None = None
    port_space: int | None = None
    device: str | None = None
    device_port: int | None = None
    netdev: str | None = None
    gid_index: int | None = None
    gid_type: str | None = None
    lgid: str | None = None
    rgid: str | None = None
    service_id: int | None = None
    pkey: int | None = None
    qpn: int | None = None
    remote_qpn: int | None = None
    remote_lid: int | None = None
    comm_id: int | None = None
    remote_comm_id: int | None = None
    qp_type: str | None = None
    #: The other end, if it is on this host.
    peer: End | None = None

    #: The state of its id, or of its queue pair if it has no id.
    state: str | None = None
    cm_state: str | None = None
    cm_state_ns: int | None = None
    #: The callback to which ib_cm first gave its request.
    handler: int | None = None
    #: The rdma_cm call that began the step that it is at.
    call: str | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    create_qp_ns: int | None = None
    modify_qp_ns: int | None = None
    #: When it was listed, if it is older than the tracer.
    listed_ns: int | None = None
    #: When its application could first connect or accept.
    ready_ns: int | None = None
    requested_ns: int | None = None
    opened_ns: int | None = None
    closing_ns: int | None = None
    closed_by: str | None = None
    #: Whether it has sent a reply, and waits for the client to confirm that.
    unconfirmed: bool = False

    request: Mad | None = None
    last_received: Mad | None = None
    received_ns: int = 0
    #: Whether an MRA has said that the peer has its message, and will take longer to answer.
    acknowledged: bool = False
    #: The completion status of the last message that waited for an answer, once it has one.
    send_status: int | None = None
    repeats: int = 0
    retries: int = 0
    #: What a message, or the other end on this host, showed ahead of the outcome.
    evidence: Failure | None = None
    #: Why its close will be no healthy one.
    ending: Failure | None = None
    #: Since when its queue pair is known to be in the error state.
    broken: Hindrance | None = None
    #: Since when it has been held up, if that has been reported.
    stalled_ns: int | None = None
    #: That of its latest failure or stall.
    cause: str | None = None

    @property
    def port(self) -> int | None:
        """The server's port, whichever end this is."""
        return {"client": self.rport, "server": self.lport, None: None}[self.role]

    @property
    def has_reply(self) -> bool:
        """Whether it is a client that has been accepted, and has yet to confirm that."""
        received = self.last_received
        return self.stage is Stage.CONNECTING and bool(received and received.name == "REP")

    def learn_from_id(self, record: HookRecord, facts: Id) -> None:
        if not self.owner:
            self.owner, self.unjudged = facts.owner, record.site == "cm_id_destroy"
        self.id, self.settled, self.netns = facts, True, facts.netns
        self.laddr, self.lport = facts.local[0] or self.laddr, facts.local[1] or self.lport
        self.raddr, self.rport = facts.remote[0] or self.raddr, facts.remote[1] or self.rport
        self.state, self.port_space, self.qp_type = facts.state, facts.port_space, facts.qp_type
        self.device_port = record.port_number or self.device_port
        if facts.source:
            self.learn_from_gid(facts.source)
        self.lgid, self.rgid = facts.lgid or self.lgid, facts.rgid or self.rgid
        self.pkey = facts.pkey or self.pkey
        self.qpn, self.remote_qpn = facts.qpn or self.qpn, facts.remote_qpn or self.remote_qpn
        if not self.role and (facts.inbound or facts.state == "LISTEN"):
            self.role = "server"
        elif not self.role and self.raddr:
            self.role = "client"
        if port := self.port:
            self.service_id = facts.port_space << 16 | port

    def learn_from_gid(self, source: Gid) -> None:
        self.gid_index, self.gid_type = source.place, source.type
        self.lgid, self.netdev = source.gid, source.netdev or self.netdev
        if self.via == "verbs" and source.type != "IB":
            self.laddr = address_of_gid(source.gid)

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
