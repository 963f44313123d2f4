"""Why a queue pair could not be connected, or has failed."""

import errno
from collections.abc import Callable, Sequence

from cmtrace.host.rdma_ports import Gid
from cmtrace.model.addresses import address_of_gid
from cmtrace.rdma import causes
from cmtrace.rdma.decode import Qp
from cmtrace.rdma.end import End, Failure

_NAMED_AT_MOST = 3
#: By enum ib_event_type.
_EVENTS = {
    1: "the adapter had a fatal error on it",
    2: "the peer sent an invalid request",
    3: "the peer asked for memory that it has no right to",
}
_IN_ERROR = "its queue pair is in the error state"
FAILED_REQUEST = Failure(
    "transport_error",
    f"{_IN_ERROR}, as a work request failed; only the application has that completion's status",
)
OLDER_ERROR = Failure(
    "transport_error", f"{_IN_ERROR}: a work request failed, or the application put it there"
)


def of_event(kind: int) -> Failure:
    return Failure("transport_error", f"{_IN_ERROR}: {_EVENTS[kind]}")


def _family(gid: str | None) -> str:
    return "IPv6" if ":" in (address_of_gid(gid) or ":") else "IPv4"


def _is_link_local(gid: str | None) -> bool:
    return (gid or "").startswith("fe80:")


def _named(entry: Gid) -> str:
    return (
        f"{entry.place} ({address_of_gid(entry.gid) if entry.netdev else entry.gid}, {entry.type})"
    )


def _better(end: End, table: Sequence[Gid]) -> str:
    """The entries that suit the peer's GID, with the routable type first."""
    kind = _family(end.rgid), _is_link_local(end.rgid)
    suiting = [each for each in table if (_family(each.gid), _is_link_local(each.gid)) == kind]
    suiting.sort(key=lambda entry: entry.type != "RoCE v2")
    if not end.rgid:
        return f"has {', '.join(map(_named, table[-_NAMED_AT_MOST:]))}"
    if not suiting:
        return f"has no {kind[0]} GID for this peer"
    return f"has {', '.join(map(_named, suiting[:_NAMED_AT_MOST]))} for this peer"


def of_change(
    end: End, status: int, qp: Qp, table: Sequence[Gid], way_to: Callable[[End], str | None]
) -> Failure:
    """A move to another state failed. `table` is the port's GIDs, if the move named a peer."""
    error, step = causes.errno_name(status), f"moving the queue pair to {qp.state}"
    if not qp.peer or not table:
        return causes.of_error(step, status)
    port, index = f"port {end.device_port} of {end.device}", qp.peer.source_index
    if index is None:
        if status == -errno.EINVAL and table[0].netdev:
            detail = f"it names no GID, which RoCE needs; {port} has {_named(table[-1])}"
            return Failure("bad_gid", detail, error)
        return causes.of_error(step, status)
    if entry := next((each for each in table if each.place == index), None):
        end.learn_from_gid(entry)
    is_refused = status in (-errno.ENODATA, -errno.EINVAL)
    if is_refused and not entry:
        return Failure(
            "bad_gid", f"{port} has no GID at index {index}; it {_better(end, table)}", error
        )
    if entry and entry.netdev:
        if is_refused and not end.rgid:
            return Failure(
                "bad_gid", "the peer's GID is all zeroes: check the GID index there", error
            )
        ours, theirs = _family(entry.gid), _family(end.rgid)
        if is_refused and ours != theirs:
            detail = f"GID {_named(entry)} is {ours}, and the peer's is {theirs}"
            return Failure("bad_gid", f"{detail}; {port} {_better(end, table)}", error)
        if error in ("ETIMEDOUT", "ENETUNREACH", "EHOSTUNREACH"):
            failure = causes.of_address_error(end, step, status, way_to(end))
            return failure._replace(detail=f"{failure.detail}; it used GID {_named(entry)}")
    return causes.of_error(step, status)
