"""The statuses of a work completion, with libibverbs' names and numbers, and what each means."""

from typing import NamedTuple


class Status(NamedTuple):
    name: str
    #: As ibv_wc_status_str() gives it.
    text: str
    meaning: str
    check: str


_DATAGRAM = "It concerns reliable datagrams, which Linux does not use. Suspect the driver."
_DEVICE = "Look in `dmesg` for the driver's errors, or a reset of the firmware."

# fmt: off
#: The kernel's enum ib_wc_status has the same numbers, and ends at 21.
STATUSES: dict[int, Status] = {number: Status(*rest) for number, *rest in [
    (0, "SUCCESS", "success", "the work request completed", "Nothing needs doing."),
    (1, "LOC_LEN_ERR", "local length error",
     "a message did not fit the receive buffer, or was longer than the port allows",
     "Compare the message sizes that the two ends were started with."),
    (2, "LOC_QP_OP_ERR", "local QP operation error",
     "the work request does not suit this queue pair",
     "Compare its opcode and its number of buffers with the queue pair's type and limits."),
    (3, "LOC_EEC_OP_ERR", "local EE context operation error",
     "the work request does not suit its end-to-end context", _DATAGRAM),
    (4, "LOC_PROT_ERR", "local protection error",
     "a local buffer is not in a memory region that allows the operation",
     "Check its address, length and lkey, and that it is still registered. For GPU memory, check "
     "GPUDirect, the IOMMU and PCI ACS."),
    (5, "WR_FLUSH_ERR", "Work Request Flushed Error",
     "the queue pair was in the error state, so the request was discarded",
     "It follows another error or a disconnect. Find the first status that is not 5, at either "
     "end."),
    (6, "MW_BIND_ERR", "memory management operation error",
     "a memory window could not be bound, or a region registered or invalidated",
     "Check the region's key, bounds and access flags."),
    (7, "BAD_RESP_ERR", "bad response error",
     "the peer answered with an opcode that does not fit the request",
     "Compare the drivers and firmware of the two ends."),
    (8, "LOC_ACCESS_ERR", "local access error",
     "the peer's write with immediate data was for memory that it may not write here",
     "Check the rkey, address and length that the peer was given."),
    (9, "REM_INV_REQ_ERR", "remote invalid request error",
     "the peer found the request invalid: too long, not enabled, or one read too many",
     "Compare message sizes and path MTUs, the peer's qp_access_flags, and max_rd_atomic with its "
     "max_dest_rd_atomic."),
    (10, "REM_ACCESS_ERR", "remote access error",
     "the peer refused access to its memory",
     "Check the rkey, address, length and access flags. The peer may have freed the region, as "
     "when it exits."),
    (11, "REM_OP_ERR", "remote operation error",
     "the peer could not carry out a valid request, often because of a bad receive buffer",
     "Read the peer's log: its own completion has the reason."),
    (12, "RETRY_EXC_ERR", "transport retry counter exceeded",
     "the peer's queue pair acknowledged nothing, through every resend",
     "If it comes at the first message, compare the two ends' GID index and type, QP numbers and "
     "MTU, and try the path with `ib_write_bw`. If later, the peer died (read its log first), a "
     "link went down, or the fabric drops packets: check PFC and ECN, then raise NCCL_IB_TIMEOUT "
     "or UCX_RC_TIMEOUT."),
    (13, "RNR_RETRY_EXC_ERR", "RNR retry counter exceeded",
     "receiver not ready: the peer answered, through every resend, that it had no receive posted",
     "The network is fine. The peer must post receives sooner, or more of them. An rnr_retry of 7 "
     "resends without end, and the peer's min_rnr_timer sets the pause."),
    (14, "LOC_RDD_VIOL_ERR", "local RDD violation error",
     "the queue pair and its end-to-end context are in different domains", _DATAGRAM),
    (15, "REM_INV_RD_REQ_ERR", "remote invalid RD request",
     "the peer found a reliable datagram invalid", _DATAGRAM),
    (16, "REM_ABORT_ERR", "aborted error", "the peer aborted the operation",
     "Read the peer's log."),
    (17, "INV_EECN_ERR", "invalid EE context number",
     "no end-to-end context has that number", _DATAGRAM),
    (18, "INV_EEC_STATE_ERR", "invalid EE context state",
     "the end-to-end context's state does not allow the operation", _DATAGRAM),
    (19, "FATAL_ERR", "fatal error", "the device failed", _DEVICE),
    (20, "RESP_TIMEOUT_ERR", "response timeout error",
     "a management datagram, such as a message of the connection manager, got no answer",
     "Check the peer's port and the path to it, and on InfiniBand the subnet manager."),
    (21, "GENERAL_ERR", "general error", "an error that the driver has no other status for",
     _DEVICE),
    (22, "TM_ERR", "TM error", "an operation on the adapter's tag matching list failed",
     "Try without tag matching in hardware."),
    (23, "TM_RNDV_INCOMPLETE", "TM software rendezvous",
     "the adapter matched a tag, and left the rendezvous to software",
     "The library must fetch the data itself. Check that the receive buffer is long enough."),
]}
# fmt: on
