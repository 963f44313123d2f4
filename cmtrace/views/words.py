"""An event's outcome in words, for the stream and the timeline."""

from collections.abc import Callable
from typing import Any

from cmtrace.events import (
    TYPES,
    Accept,
    Call,
    Close,
    Connect,
    Event,
    Listen,
    Message,
    Socket,
    Stall,
    State,
)
from cmtrace.model.memo import Memo
from cmtrace.model.text import amount, duration, endpoint, plural, printable, process, shortened

PHASE_ORDER = ["socket", "bind", "resolve_addr", "resolve_route", "app", "route", "handshake"]
PHASE_ORDER += [
    "wakeup",
    "setup",
    "runqueue",
    "accept_queue",
    "create_qp",
    "modify_qp",
    "disconnect",
]
#: What place() reads.
PLACE_FIELDS = ("pod", "container_name", "container", "netns_name")
#: The kinds of event that are steps on the way to an outcome.
STEP_KINDS = ("state", "message", "call")


def phase_rank(phase: str) -> int:
    return PHASE_ORDER.index(phase) if phase in PHASE_ORDER else len(PHASE_ORDER)


_AMOUNTS = Memo(amount)


def failure(event: Event) -> str:
    code = event.errno if event.reject_reason is None else f"REJ {event.reject_reason}"
    return " ".join(filter(None, (code, event.cause))) or "failed"


def _listen(event: Listen) -> str:
    return "ok" if event.backlog is None else f"ok backlog {event.backlog}"


def _connect(event: Connect) -> str:
    words = "ok" if event.handshake_ns is None else f"ok {duration(event.handshake_ns)}"
    if event.cause:
        return f"{words} {event.cause}"
    return f"{words}, {plural(event.retries, 'retry')}" if event.retries else words


def _accept(event: Accept) -> str:
    words = "ok" if event.queue_ns is None else f"ok queued {duration(event.queue_ns)}"
    if event.retries:
        words = f"{words}, {plural(event.retries, 'retry')}"
    return f"{words} {event.cause}" if event.cause else words


def _close(event: Close) -> str:
    words, sent, received = event.closed_by or "closed", event.bytes_sent, event.bytes_received
    if event.duration_ns is not None:
        words = f"{words} {duration(event.duration_ns)}"
    if sent is not None and received is not None:
        words = f"{words} tx {_AMOUNTS[sent]} rx {_AMOUNTS[received]}"
    if event.retransmits:
        words = f"{words}, {plural(event.retransmits, 'retransmit')}"
    return f"{words} {event.cause}" if event.cause else words


def _failed_close(event: Close) -> str:
    words = failure(event)
    return f"{words}, {plural(event.retransmits, 'retransmit')}" if event.retransmits else words


def queues(event: Stall | Socket) -> list[str]:
    sizes = {"unacked": event.unacked_bytes, "unsent": event.unsent_bytes}
    sizes["unread"] = event.unread_bytes
    return [f"{_AMOUNTS[size]} {name}" for name, size in sizes.items() if size]


def _stall(event: Stall) -> str:
    lasted = "" if event.stalled_ns is None else duration(event.stalled_ns)
    if event.ok:
        return f"ok, recovered after {lasted}" if lasted else "ok, recovered"
    return ", ".join(
        [f"{failure(event)} for {lasted}" if lasted else failure(event), *queues(event)]
    )


def _state(event: State) -> str:
    if event.elapsed_ns is None:
        return f"{event.old_state or '?'} > {event.new_state}"
    return f"{event.old_state} > {event.new_state} {duration(event.elapsed_ns)}"


def _message(event: Message) -> str:
    reason = "" if event.reject_reason is None else f" {event.reject_reason}"
    words = f"{event.message}{reason} {event.direction}"
    if event.retries:
        words = f"{words}, retry {event.retries}"
    return f"{words} {event.cause}" if event.cause else words


def _call(event: Call) -> str:
    return f"{event.function}" + ("" if event.status is None else f" = {event.status}")


Wordings = dict[type[Event], Callable[[Any], str]]
_STEPS: Wordings = {State: _state, Message: _message, Call: _call}
SUCCESSES: Wordings = dict.fromkeys(TYPES.values(), failure) | _STEPS
SUCCESSES |= {Listen: _listen, Connect: _connect, Accept: _accept, Close: _close, Stall: _stall}
_FAILURES: Wordings = _STEPS | {Close: _failed_close, Stall: _stall}


def result(event: Event) -> str:
    words = (SUCCESSES if event.ok else _FAILURES).get(type(event), failure)(event)
    if event.count != 1:
        words = f"{words} x{event.count:,}"
    return f"{words} (harmless: {event.harmless})" if event.harmless else words


def loss(event: Event) -> str:
    remedy = "" if event.detail else ": raise --buffer-size, or filter more"
    return f"{plural(event.count, 'event')} lost{remedy}"


def colour(event: Event) -> str:
    """Of its result. A healthy one has none."""
    if event.harmless:
        return "dim"
    return "red" if not event.ok else "yellow" if event.cause else ""


def place(event: Event) -> str | None:
    """The pod, container or network namespace that it is in, safe to print."""
    return place_among(event.pod, event.container_name, event.container, event.netns_name)


def place_among(
    pod: str | None, container_name: str | None, container: str | None, netns_name: str | None
) -> str | None:
    """For the values of PLACE_FIELDS."""
    name = pod or container_name or (container and container[:12]) or netns_name
    return shortened(printable(name)) if name else None


def arrow(role: str | None) -> str:
    return "->" if role == "client" else "<-" if role == "server" else "--"


def notes(event: Event, with_phases: bool) -> list[str]:
    """What goes under an event's line."""
    said = [event.detail, phases(event) if with_phases else None]
    if event.event in ("message", "call") or event.private_data:
        said.append(rdma_facts(event))
    elif event.via == "verbs":
        said.append(queue_pair(event))
    elif event.caller_pid and event.event in ("connect", "listen"):
        said.append(f"for {process(event.caller_comm, event.caller_pid)}")
    return [printable(note) for note in said if note]


def translation(event: Event) -> str:
    """For an event that has a `nat_addr` or an `snat_addr`."""
    server = event.nat_addr and endpoint(event.nat_addr, event.nat_port)
    client = event.snat_addr and endpoint(event.snat_addr, event.snat_port)
    if event.role == "client":
        parts = ["via NAT", server and f"to {server}", client and f"as {client}"]
        return " ".join(filter(None, parts))
    parts = [server and f"asked for {server}", client and f"really from {client}"]
    return ", ".join(filter(None, parts))


def namespace(event: Event) -> str:
    """That of the event's drop."""
    netns = event.drop_netns or event.netns
    return f"netns {netns or '?'}" + (f" on {event.host}" if event.host else "")


def drop_place(event: Event) -> str:
    return "in " + ", ".join(filter(None, (namespace(event), event.drop_hook, event.drop_device)))


def phases(event: Event) -> str | None:
    apart = {"create_qp": event.create_qp_ns, "modify_qp": event.modify_qp_ns}
    apart["disconnect"] = event.disconnect_ns
    beside = ", ".join(f"{name} {duration(ns)}" for name, ns in apart.items() if ns is not None)
    if event.setup_ns is None or not event.phases_ns:
        return beside or None
    names = sorted(event.phases_ns, key=phase_rank)
    parts = " + ".join(f"{name} {duration(event.phases_ns[name])}" for name in names)
    waited = f"; waited {duration(event.runqueue_ns)} for a CPU" if event.runqueue_ns else ""
    return (
        f"set-up {duration(event.setup_ns)} = {parts}{waited}"
        + f"; within the set-up, {beside}" * bool(beside)
    )


def queue_pair(event: Event) -> str | None:
    """What the two ends of a connection without the CM must agree on."""
    if not event.qpn:
        return None
    parts = [f"{event.qp_type} qp {event.qpn}" + f" to {event.remote_qpn}" * bool(event.remote_qpn)]
    parts.append(f"{event.device}" + f" port {event.device_port}" * bool(event.device_port))
    if event.gid_index is not None:
        parts.append(f"GID index {event.gid_index}" + f" ({event.gid_type})" * bool(event.gid_type))
    if event.rgid and not event.raddr:
        parts.append(f"GID {event.lgid or '?'} to {event.rgid}")
    if event.remote_lid:
        parts.append(f"to LID {event.remote_lid}")
    return ", ".join(parts)


def rdma_facts(event: Event) -> str | None:
    """What a reader of the connection manager's steps looks for."""
    facts = {
        "device": event.device,
        "state": event.cm_state,
        "id": event.comm_id and hex(event.comm_id),
        "remote id": event.remote_comm_id and hex(event.remote_comm_id),
        "qp": event.qpn,
        "remote qp": event.remote_qpn,
        "reason": event.reject_name,
        "private data": event.private_data,
    }
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value) or None
