"""From the evidence to a cause, and a sentence with the case's facts."""

import errno
import os
from collections.abc import Sequence

from cmtrace.model.addresses import is_loopback
from cmtrace.model.text import duration, plural
from cmtrace.rdma import consumers
from cmtrace.rdma.completions import STATUSES
from cmtrace.rdma.end import End, Failure, Stage
from cmtrace.rdma.mad import Mad
from cmtrace.rdma.vocabulary import REJECT_REASONS

_REJECT_CAUSES = {4: "abandoned", 8: "no_listener", 10: "stale_connection"}
_REJECT_CAUSES |= {28: "consumer_reject", 35: "consumer_reject"}
_SIDR_CAUSES = {1: "no_listener", 2: "consumer_reject"}
_VENDOR_OPTION = 35
_ERRNO_CAUSES = {
    "EADDRNOTAVAIL": "address_unavailable",
    "EACCES": "not_permitted",
    "ENODEV": "no_rdma_device",
    "ENETUNREACH": "no_route",
    "EHOSTUNREACH": "no_route",
}
#: Two members of enum ib_wc_status. The kernel cancels a message once it has had its answer.
CANCELLED, TIMED_OUT = 5, 20

DEVICE_REMOVED = Failure("device_removed", "the RDMA device was removed")


def errno_name(status: int) -> str | None:
    return errno.errorcode.get(-status, str(-status)) if status < 0 else None


def _service(end: End) -> str:
    if end.port:
        return f"port {end.port}"
    return "the service" if end.service_id is None else f"service {end.service_id:#018x}"


def of_no_listener(end: End) -> Failure:
    return Failure("no_listener", f"nothing listens on {_service(end)} for RDMA")


def of_refusal(end: End, mad: Mad, sent: bool) -> Failure:
    """A REJ, or a SIDR_REP that refuses."""
    by_status = _REJECT_CAUSES if mad.name == "REJ" else _SIDR_CAUSES
    cause, who = by_status.get(mad.status, "rejected"), "this end" if sent else "the peer"
    if cause == "no_listener":
        # Each device has its own listeners.
        device = end.device if sent else "the peer's device"
        detail = f"{of_no_listener(end).detail} on {device}"
    elif cause == "abandoned":
        detail = f"{who} gave up before the connection was complete"
    elif cause == "consumer_reject":
        detail = _consumer_detail(end, mad, sent)
    elif mad.name != "REJ":
        detail = f"the datagram service answered with status {mad.status}: {mad.summary}"
    elif reason := REJECT_REASONS.get(mad.status):
        meaning = reason.meaning.replace("the peer", "this host") if sent else reason.meaning
        detail = f"{reason.name}: {meaning}" + (f"; {mad.ari}" if mad.ari else "")
    else:
        detail = f"{who} refused with the unknown reason {mad.status}"
    return Failure(cause, detail, refusal=mad)


def _consumer_detail(end: End, mad: Mad, sent: bool) -> str:
    if mad.status == _VENDOR_OPTION:
        return REJECT_REASONS[_VENDOR_OPTION].meaning
    request = end.request.private_data if end.request else b""
    if known := consumers.refusal(end.port, end.module, request, mad.private_data):
        return known
    who = "the application" if sent else "the peer's application"
    if any(mad.private_data):
        return f"{who} refused, with data that --private-data shows"
    if sent or end.role != "client":
        return f"{who} refused or closed, and gave no reason"
    return "the peer gave no reason: its application refused, or listens on another address"


def of_unoffered_request(end: End, status: int, listeners: Sequence[str]) -> Failure:
    """rdma_cm turned a request away before any application saw it."""
    match errno_name(status):
        case "EINVAL" if listeners:
            places = ", ".join(listeners)
            detail = f"{_service(end)} has a listener on {places}, not for this address and QP type"
            return Failure("listener_mismatch", detail)
        case "EINVAL":
            detail = f"the listener on {_service(end)} has another address, family or QP type"
            return Failure("listener_mismatch", detail)
        case "EHOSTUNREACH":
            detail = f"the server's interface is down, or is not on its route back to {end.raddr}"
            return Failure("no_route", detail)
        case "ENODEV":
            return Failure("no_rdma_device", "the server has no interface for the request's GID")
        case "ECONNABORTED":
            return Failure("no_listener", f"the listener on {_service(end)} was closing")
    why = f" ({errno_name(status)})" if status else ""
    return Failure("rejected", f"the server's kernel refused{why} before any application saw it")


def of_full_queue(end: End, backlog: int | None) -> Failure:
    limit = f" of {backlog}" if backlog else ""
    detail = (
        f"the backlog{limit} on {_service(end)} was full, so the request was dropped unanswered"
    )
    return Failure("accept_queue_full", detail)


def of_silence(end: End, message: str, retries: int, error: str | None) -> Failure:
    sent = f"{plural(retries + 1, message)}" if retries else f"the {message}"
    if end.acknowledged and message != "DREQ":
        return Failure(
            "slow_accept",
            f"the peer has the {message}, and its application has not answered",
            error,
        )
    cause = "disconnect_timeout" if message == "DREQ" else "no_reply"
    return Failure(cause, f"no answer to {sent}", error)


def of_failed_send(end: End, message: str, error: str | None) -> Failure:
    """The kernel calls it a time-out, also when it could not send. Where no hook gives the status,
    a real time-out is known by the resends before it."""
    if end.send_status == TIMED_OUT or (end.send_status is None and end.retries):
        return of_silence(end, message, end.retries, error)
    status = STATUSES.get(end.send_status or -1)
    why = f": status {end.send_status} ({status.text})" if status else ""
    return Failure("local_error", f"{end.device} could not send the {message}{why}", error)


def of_failed_manager(end: End) -> Failure:
    """QP 1 carries all of a port's CM messages, and the kernel does not always revive it."""
    detail = f"{end.device} can send no CM message, as its queue pair for those (QP 1) has failed"
    return Failure("local_error", detail)


def of_slow_server(client: End, time_ns: int, slow_ns: int) -> Failure | None:
    """If the request is known to have waited that long for the server's application."""
    if (server := client.peer) and (since_ns := server.requested_ns or server.listed_ns):
        has_it = server.stage is not Stage.DONE and (server.id or server.listed_ns)
        waited_ns = (server.opened_ns or time_ns) - since_ns
        if has_it and waited_ns >= slow_ns:
            who = server.named or "its application"
            verb = "took" if server.opened_ns else "has left it unanswered for"
            detail = f"the request arrived, and the server ({who}) {verb} {duration(waited_ns)}"
            return Failure("slow_accept", detail + " to accept it" * bool(server.opened_ns))
    if client.acknowledged and (client.retries or time_ns - client.stopwatch.since_ns >= slow_ns):
        verb = "was slow to accept" if client.has_reply else "has not answered"
        detail = f"the request arrived, as an MRA shows, and the server's application {verb} it"
        return Failure("slow_accept", detail)
    return None


def of_wait(end: End, time_ns: int) -> Failure:
    """Why a set-up is at a standstill."""
    if end.stopwatch.running == "resolve_addr":
        return of_address_error(end, "resolving", -errno.ETIMEDOUT)._replace(errno=None)
    if end.stopwatch.running == "resolve_route":
        return Failure("no_route", f"the subnet manager has given no path to {end.raddr}")
    if end.stage is Stage.REQUESTED:
        return Failure(
            "slow_accept", "the application has neither accepted nor refused the request"
        )
    if end.has_reply or (end.peer and end.peer.has_reply):
        detail = "the server has accepted, and the client's application has not confirmed that"
        return Failure("slow_accept", detail)
    message = "REP" if end.unconfirmed else end.request.name if end.request else "request"
    # Nothing is resent after a cancel, and here no answer was the reason for one.
    if end.send_status == CANCELLED and not end.last_received:
        return of_failed_manager(end)
    is_waiting = end.peer and end.peer.stage is Stage.REQUESTED
    known = end.evidence or (of_slow_server(end, time_ns, 0) if is_waiting else None)
    return known or of_silence(end, message, end.retries, None)


def of_neighbor_change(end: End) -> Failure:
    detail = f"the MAC address of {end.raddr} changed or was dropped; nothing timed out"
    return Failure("neighbor_changed", detail, "ETIMEDOUT")


def of_abandonment(end: End) -> Failure:
    """An id was destroyed in the middle of an attempt."""
    if end.cm_state == "IDLE":
        return end.evidence or Failure(None, "the attempt failed, and the reason was not seen")
    match end.stopwatch.running:
        case "resolve_addr":
            waited = "its address was resolved"
        case "resolve_route":
            waited = "its route was resolved"
        case _ if end.has_reply:
            waited = "it confirmed the server's reply"
        case _:
            waited = "the peer answered"
    return Failure("abandoned", f"the application closed before {waited}")


def of_taken_port(end: End, status: int, holders: Sequence[str]) -> Failure:
    """The kernel says EADDRNOTAVAIL if either address is a wildcard, or if no port is free."""
    if not end.lport:
        detail = "every port of net.ipv4.ip_local_port_range is held for RDMA"
        return Failure("ports_exhausted", detail, errno_name(status))
    detail = f"port {end.lport} is held" + (f" on {', '.join(holders)}" if holders else "")
    return Failure("address_in_use", detail, errno_name(status))


def of_address_error(end: End, step: str, status: int, way: str | None = None) -> Failure:
    """Binding or resolving failed. `way` is the interface of the usual route to the peer."""
    error = errno_name(status)
    cause = "no_neighbor" if error == "ETIMEDOUT" else _ERRNO_CAUSES.get(error or "")
    on = f" on {end.netdev}" if end.netdev else ""
    match cause:
        case "no_neighbor":
            detail = f"the next hop to {end.raddr} did not answer{on}"
        case "address_unavailable" if end.laddr:
            detail = f"this host does not have {end.laddr}"
        case "no_rdma_device" if is_loopback(end.raddr):
            detail = (
                f"RoCE has no loopback: dial an address of the device's interface, not {end.raddr}"
            )
        case "no_rdma_device":
            interface = f"{end.netdev}, " if end.netdev else ""
            detail = f"no RDMA device serves {interface}the interface for {end.raddr or end.laddr}"
        case "no_route":
            detail = f"there is no route to {end.raddr}{on}"
        case "not_permitted":
            detail = f"the process may not bind port {end.lport}"
        case _:
            return of_error(step, status)
    if cause in ("no_neighbor", "no_route") and end.netdev and way not in (None, end.netdev):
        detail += f", which has the source address {end.laddr}; the route to it is on {way}"
    return Failure(cause, detail, error)


def of_error(step: str, status: int, cause: str | None = None) -> Failure:
    why = os.strerror(-status).lower() if status < 0 else f"status {status}"
    return Failure(cause, f"{step} failed: {why}", errno_name(status))
