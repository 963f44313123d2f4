"""The connection manager's words, with the kernel's names and numbers, and what each one means."""

from typing import NamedTuple


class Reason(NamedTuple):
    name: str
    meaning: str
    check: str


_PATH = "Compare the path that the subnet manager gives with the peer's port: `saquery -p`."
_ALTERNATE = "The request named a second path for failover. Try without one."
_DATAGRAM = "It concerns reliable datagrams, which Linux does not use. Read the peer's log."

# fmt: off
REJECT_REASONS = {number: Reason(*rest) for number, *rest in [
    (1, "NO_QP", "the peer has no queue pair for the connection",
     "IPoIB sends it when it has too many connections. Run `rdma resource` on the peer."),
    (2, "NO_EEC", "the peer has no end-to-end context free", _DATAGRAM),
    (3, "NO_RESOURCES", "the peer is short of resources",
     "Look at its memory and its number of connections."),
    (4, "TIMEOUT", "the sender gave up waiting",
     "Linux sends it when an application closes or dies while its request is unanswered."),
    (5, "UNSUPPORTED", "the peer does not support the request", "Read the peer's log."),
    (6, "INVALID_COMM_ID", "the peer does not know this communication id",
     "It may have restarted, or given the connection up."),
    (7, "INVALID_COMM_INSTANCE", "the ids and QP number name no connection of the peer's",
     "It may have restarted, or given the connection up."),
    (8, "INVALID_SERVICE_ID", "nothing listens for this service on the peer's device",
     "Run `rdma resource show cm_id` on the peer. A TCP listener on that port does not count."),
    (9, "INVALID_TRANSPORT_TYPE", "the peer does not accept this type of queue pair",
     "Compare the QP types of the two ends."),
    (10, "STALE_CONN", "the peer still has a connection with this QP number or communication id",
     "It follows a crash or a quick restart. The reject clears the old connection, so try again."),
    (11, "RDC_NOT_EXIST", "the reliable datagram channel does not exist", _DATAGRAM),
    (12, "INVALID_GID", "the peer does not have the GID that the request names, or no path back",
     "Compare with /sys/class/infiniband/*/ports/*/gids there, and check its route back."),
    (13, "INVALID_LID", "the peer refuses the path's LID", _PATH),
    (14, "INVALID_SL", "the peer refuses the path's service level", _PATH),
    (15, "INVALID_TRAFFIC_CLASS", "the peer refuses the path's traffic class", _PATH),
    (16, "INVALID_HOP_LIMIT", "the peer refuses the path's hop limit", _PATH),
    (17, "INVALID_PACKET_RATE", "the peer refuses the path's packet rate", _PATH),
    (18, "INVALID_ALT_GID", "the peer refuses the alternate path's GID", _ALTERNATE),
    (19, "INVALID_ALT_LID", "the peer refuses the alternate path's LID", _ALTERNATE),
    (20, "INVALID_ALT_SL", "the peer refuses the alternate path's service level", _ALTERNATE),
    (21, "INVALID_ALT_TRAFFIC_CLASS", "the peer refuses the alternate path's traffic class",
     _ALTERNATE),
    (22, "INVALID_ALT_HOP_LIMIT", "the peer refuses the alternate path's hop limit", _ALTERNATE),
    (23, "INVALID_ALT_PACKET_RATE", "the peer refuses the alternate path's packet rate",
     _ALTERNATE),
    (24, "PORT_CM_REDIRECT", "another connection manager, on another port, has this service",
     "The ARI says where. SRP follows it; most applications do not."),
    (25, "PORT_REDIRECT", "another port has this service",
     "The ARI is its GID. SRP follows it; most applications do not."),
    (26, "INVALID_MTU", "the peer cannot use the path's MTU",
     "Compare active_mtu in `ibv_devinfo` on both ends. For RoCE it follows the interface's MTU."),
    (27, "INSUFFICIENT_RESP_RESOURCES", "the peer cannot serve that many RDMA reads at once",
     "Lower the initiator depth to the peer's max_qp_rd_atom, from `ibv_devinfo -v`."),
    (28, "CONSUMER_DEFINED", "the application refused, or Linux did so in its name",
     "Trace the peer: consumer_reject is the application, and listener_mismatch a listener for "
     "another address. The private data may hold a reason."),
    (29, "INVALID_RNR_RETRY", "the peer refuses the receiver-not-ready retry count",
     "Try another rnr_retry_count."),
    (30, "DUPLICATE_LOCAL_COMM_ID", "the peer has seen this communication id in another request",
     "Try again, which takes a new id."),
    (31, "INVALID_CLASS_VERSION", "the peer does not speak this version of the protocol",
     "Compare the drivers and firmware of the two ends."),
    (32, "INVALID_FLOW_LABEL", "the peer refuses the path's flow label", _PATH),
    (33, "INVALID_ALT_FLOW_LABEL", "the peer refuses the alternate path's flow label", _ALTERNATE),
    (35, "VENDOR_OPTION_NOT_SUPPORTED", "the application refuses the vendor's options (ECE)",
     "Compare the adapters and firmware of the two ends, or turn ECE off."),
]}

#: In the order of their attribute ids, from FIRST_MESSAGE.
MESSAGES = {
    "REQ": "the client asks for a connection",
    "MRA": "the message arrived, and its answer will take longer",
    "REJ": "the sender refuses the connection, or gives it up; the reason's number says why",
    "REP": "the server accepts",
    "RTU": "ready to use: the client confirms the reply",
    "DREQ": "the sender asks to disconnect",
    "DREP": "the sender confirms the disconnection",
    "SIDR_REQ": "the client asks for the QP number of a datagram service",
    "SIDR_REP": "the answer for a datagram service: a QP number, or a status that refuses",
    "LAP": "the sender proposes an alternate path",
    "APR": "the answer to a proposed alternate path",
}
FIRST_MESSAGE = 0x10

#: In the order of enum ib_cm_state.
CM_STATES = {
    "IDLE": "no connection: an id's first and last state",
    "LISTEN": "waiting for requests",
    "REQ_SENT": "the client has sent its request and waits for the answer",
    "REQ_RCVD": "the server has a request that it has not answered",
    "MRA_REQ_SENT": "the request waits for the server's application, which may take its time",
    "MRA_REQ_RCVD": "the client has been told that the server's application is slow to answer",
    "REP_SENT": "the server has accepted, and waits for the client to confirm",
    "REP_RCVD": "the client has the reply, and has not confirmed it",
    "MRA_REP_SENT": "the reply waits for the client's application, which may take its time",
    "MRA_REP_RCVD": "the server has been told that the client is slow to confirm",
    "ESTABLISHED": "connected; the manager sends no keepalives, so the peer may be gone",
    "DREQ_SENT": "this end has asked to disconnect, and waits for the answer",
    "DREQ_RCVD": "the peer has asked to disconnect, and this application has not yet done so",
    "TIMEWAIT": "disconnected; the QP number is held until stray packets have died out",
    "SIDR_REQ_SENT": "the client has asked for a datagram service, and waits for the answer",
    "SIDR_REQ_RCVD": "the server has a request for a datagram service that it has not answered",
}

#: What rdma_cm tells its consumers.
EVENTS = {
    "ADDR_RESOLVED": "the peer's address leads to an RDMA device and a next hop",
    "ADDR_ERROR": "the peer's address cannot be used: no_route, no_neighbor or no_rdma_device",
    "ROUTE_RESOLVED": "the path is known, so the application can connect",
    "ROUTE_ERROR": "no path was found; on InfiniBand the subnet manager gave none",
    "CONNECT_REQUEST": "a request waits for the listener to accept or reject it",
    "CONNECT_RESPONSE": "the server has accepted, and the client's library must confirm",
    "CONNECT_ERROR": "the connection failed at its last step, often in setting up the queue pair",
    "UNREACHABLE": "with status -110, no_reply or neighbor_changed; with a positive status, a "
                   "datagram service refused: 1 is no_listener, and 2 consumer_reject",
    "REJECTED": "the peer refused; the status is a reject reason, or on iWARP an errno",
    "ESTABLISHED": "the connection is ready",
    "DISCONNECTED": "the connection has ended; with status -110 the peer never confirmed that",
    "DEVICE_REMOVAL": "the device is going away, and the application must destroy its id",
    "MULTICAST_JOIN": "the id has joined a multicast group",
    "MULTICAST_ERROR": "the id could not join a multicast group, or was dropped from it",
    "ADDR_CHANGE": "the interface under the id changed, as in a bond's failover",
    "TIMEWAIT_EXIT": "the QP number of a closed connection may be used again",
    "ADDRINFO_RESOLVED": "the subnet manager has said where an InfiniBand service is",
    "ADDRINFO_ERROR": "the subnet manager knows no such InfiniBand service, or did not answer",
    "USER": "the application wrote this event to its own channel",
    "INTERNAL": "the application's library wrote this event to its own channel",
}

#: What a SIDR_REP or an APR can say, in the order of their numbers.
SIDR_STATUSES = (
    "found", "no such service", "rejected", "no queue pair free", "redirected",
    "unsupported version",
)
APR_STATUSES = (
    "path loaded", "invalid communication id", "not supported", "rejected", "redirected",
    "already the path in use", "invalid QP number", "invalid LID", "invalid GID",
    "invalid flow label", "invalid traffic class", "invalid hop limit", "invalid packet rate",
    "invalid service level",
)
# fmt: on
