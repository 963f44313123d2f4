"""From the evidence to a cause, and a sentence with the case's facts."""

import errno
import os
from collections.abc import Sequence

from cmtrace.model.addresses import WILDCARDS
from cmtrace.model.text import plural
from cmtrace.rdma import consumers
from cmtrace.rdma.ends import End, Failure
from cmtrace.rdma.mad import Mad
from cmtrace.rdma.vocabulary import REJECT_REASONS

_REJECT_CAUSES = {4: "abandoned", 8: "no_listener", 10: "stale_connection"}
_REJECT_CAUSES |= {28: "consumer_reject", 35: "consumer_reject"}
_SIDR_CAUSES = {1: "no_listener", 2: "consumer_reject"}
_VENDOR_OPTION = 35
_ERRNO_CAUSES = {
    "EADDRINUSE": "address_in_use",
    "EADDRNOTAVAIL": "address_unavailable",
    "EACCES": "not_permitted",
    "ENODEV": "no_rdma_device",
    "ENETUNREACH": "no_route",
    "EHOSTUNREACH": "no_route",
}

DEVICE_REMOVED = Failure("device_removed", "the RDMA device was removed")


def errno_name(status: int) -> str | None:
    return errno.errorcode.get(-status, str(-status)) if status < 0 else None


def _service(end: End) -> str:
    if end.port:
        return f"port {end.port}"
    return "the service" if end.service_id is None else f"service {end.service_id:#018x}"


def of_refusal(end: End, mad: Mad, sent: bool) -> Failure:
    """A REJ, or a SIDR_REP that refuses."""
    by_status = _REJECT_CAUSES if mad.name == "REJ" else _SIDR_CAUSES
    cause, who = by_status.get(mad.status, "rejected"), "this end" if sent else "the peer"
    if cause == "no_listener":
        detail = f"nothing listens on {_service(end)} for RDMA"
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
    cause = "disconnect_timeout" if message == "DREQ" else "no_reply"
    if end.last_received and end.last_received.name == "MRA" and cause == "no_reply":
        return Failure(cause, f"the peer had {sent}, but its application never answered", error)
    return Failure(cause, f"no answer to {sent}", error)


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
        case _ if end.last_received and end.last_received.name == "REP":
            waited = "it confirmed the server's reply"
        case _:
            waited = "the peer answered"
    return Failure("abandoned", f"the application closed before {waited}")


def of_address_error(end: End, step: str, status: int, holders: Sequence[str] = ()) -> Failure:
    """Binding, listening or resolving the peer's address failed."""
    error = errno_name(status)
    cause = _ERRNO_CAUSES.get(error or "")
    if error == "ETIMEDOUT":
        return Failure("no_neighbor", f"the next hop to {end.raddr} did not answer", error)
    match cause:
        case "address_in_use":
            detail = f"port {end.lport} is held" + (f" on {', '.join(holders)}" if holders else "")
        case "address_unavailable" if end.laddr not in (None, *WILDCARDS) and end.lport:
            detail = f"this host does not have {end.laddr}"
        case "no_rdma_device":
            detail = f"no RDMA device serves the interface for {end.raddr or end.laddr}"
        case "no_route":
            detail = f"there is no route to {end.raddr}"
        case "not_permitted":
            detail = f"the process may not bind port {end.lport}"
        case _:
            return of_error(step, status)
    return Failure(cause, detail, error)


def of_error(step: str, status: int, cause: str | None = None) -> Failure:
    why = os.strerror(-status).lower() if status < 0 else f"status {status}"
    return Failure(cause, f"{step} failed: {why}", errno_name(status))
