"""A fault in words: what befell whom, and what to do."""

from collections.abc import Collection

from cmtrace.causes import CAUSES
from cmtrace.diagnosis.faults import MOST_NAMED, OUTAGES, Fault, Party
from cmtrace.diagnosis.problem import Problem
from cmtrace.diagnosis.troubles import has_replied, is_of_handshake
from cmtrace.events import NS_PER_S
from cmtrace.model.paths import Endpoint
from cmtrace.model.text import duration, endpoint, plural

#: What befell one connection. For several, "was" becomes "were".
_FATES = {
    "was refused": "no_listener refused firewall_reject consumer_reject listener_mismatch rejected "
    "login_refused",
    "got no answer": "no_reply abandoned unanswered slow_accept",
    "was reset": "peer_reset unread_data linger_abort never_accepted data_after_close",
    "timed out": "keepalive_timeout retransmit_timeout disconnect_timeout",
    "was cut off": "process_died destroyed local_abort transport_error device_removed",
    "was turned away": "accept_queue_full syn_queue_full",
    "stalled": "zero_window not_reading no_ack mtu_black_hole",
    "was never closed": "close_wait",
    "lost packets": "packet_loss",
}
_FATE_OF = {cause: fate for fate, causes in _FATES.items() for cause in causes.split()}
#: Where the detail has these words, there is better advice than the cause's own.
_ADVICE = {
    "killed by the OOM killer": "Compare its cgroup's memory.max with its use; `dmesg` has both.",
    "was killed by": "See why it died in its log, or with `coredumpctl`, and start it again.",
    "own loopback": "Loopback is each container's own. Dial the listener's address instead.",
    " is open for ": "Have the client and the service use the same transport: TCP or RDMA.",
    " is open on ": "Have the service listen on the address that its clients dial, or on all.",
    " earlier": "See in its log why it stopped. To restart without a gap, keep its socket open.",
    "nothing listens": "Start the service, or correct the address and port that are dialled.",
    "hairpin mode is off": "Run `bridge link set dev DEVICE hairpin on` in that namespace.",
    " is held by a ": "Stop that process, or give one of the two another port.",
    "forgot the connection": "Send keepalives sooner than its idle time-out, or raise that.",
}
_ADVISED = {"no_listener", "process_died", "kernel_drop", "peer_reset", "retransmit_timeout"}
_ADVISED |= {"address_in_use"}
#: Where the cause's own advice is in TCP's terms.
_FOR_RDMA = {
    "address_in_use": "Stop the holder, or give one of the two another port.",
    "accept_queue_full": "See why the server is slow to accept. For bursts, raise its backlog.",
    "ports_exhausted": "Count ids with `rdma resource`, or widen net.ipv4.ip_local_port_range.",
    "no_reply": "Unless a trace on the peer has the request, check UDP port 4791 and the VLAN for "
    "RoCE, or the P_Key for InfiniBand.",
}
_FOR_A_LOST_REPLY = "The request arrived, so check the way back: the route, VLAN and firewall."
_FOR_A_RULE = "If this traffic is wanted, allow it ahead of that rule."
_FOR_RETRIES = "Something on the way loses packets. Run `cmtrace why` at the other end too."
_FOR_THE_UNKNOWN = "Run `cmtrace --problems` with the same filters to see each one."


def roughly(ns: int) -> str:
    return f"{ns / NS_PER_S:.0f} s" if 2 <= ns / NS_PER_S < 120 else duration(ns)


def _number(items: Collection[object], nouns: str) -> str:
    return f"{MOST_NAMED} or more {nouns}" if len(items) >= MOST_NAMED else f"{len(items)} {nouns}"


def _some(names: list[str], nouns: str) -> str:
    return " and ".join(names) if len(names) <= 2 else _number(names, nouns)


def _processes(parties: Collection[Party], hosts: bool) -> str:
    """Empty if none is known."""
    known = [party for party in parties if party.comm]
    if len(comms := sorted({party.comm or "" for party in known})) != 1:
        return _some(comms, "programs")
    places, pids = {party.place for party in known}, {party.pid for party in known}
    which = places.pop() if len(places) == 1 else None
    if not which and len(pids) == 1 and (pid := pids.pop()):
        which = f"pid {pid}"
    on = _some(sorted({party.host for party in known if party.host}), "hosts") if hosts else ""
    return comms[0] + (f" ({which})" if which else "") + (f" on {on}" if on else "")


def _endpoints(ends: Collection[Endpoint]) -> str:
    addresses, ports = {address for address, _ in ends}, {port for _, port in ends}
    if len(ends) == 1 and None not in addresses | ports:
        return endpoint(*next(iter(ends)))
    if None in addresses or len(addresses) > 1:
        where = "several addresses" if None in addresses else _number(addresses, "addresses")
    else:
        where = str(next(iter(addresses)))
    if None in ports:
        return f"several ports of {where}"
    named = _some([str(port) for port in sorted(filter(None, ports))], "ports")
    if len(ports) > 2:
        return f"{named} of {where}"
    return f"port{'s' * (len(ports) > 1)} {named} of {where}"


def _client(fault: Fault, hosts: bool) -> str:
    addresses = sorted({party.address for party in fault.clients if party.address})
    return _processes(fault.clients, hosts) or _some(addresses, "addresses")


def _server(fault: Fault, hosts: bool) -> str:
    """Empty for a queue pair that never had a peer."""
    where = _endpoints(fault.services)
    if all(port is None for _, port in fault.services) and fault.example.proto == "rdma":
        where = _some(sorted(address for address, _ in fault.services if address), "addresses")
        return " at ".join(filter(None, (_processes(fault.servers, hosts), where)))
    if len(fault.services) == 1 == len(dialled := fault.dialled - fault.services):
        where = f"{where} (via {_endpoints(dialled)})"
    process = _processes(fault.servers, hosts)
    return f"{process} at {where}" if process else where


def _fate(fault: Fault) -> str:
    event = fault.example
    if is_of_handshake(event) and not fault.has_failed:
        return "had to wait" if fault.cause == "slow_accept" else "had to retry"
    if (
        event.event in ("stall", "socket")
        and fault.longest_stall_ns
        and fault.cause != "close_wait"
    ):
        return f"stalled for {roughly(fault.longest_stall_ns)}"
    if fate := _FATE_OF.get(fault.cause or ""):
        return fate
    return (
        "was dropped"
        if event.drop_reason or event.drop_netns or event.event == "reject"
        else "failed"
    )


def _summary(fault: Fault, hosts: bool) -> str:
    event, count = fault.example, fault.count
    if event.event == "listen" or (event.event == "accept" and not event.ok):
        who, times = _processes(fault.servers, hosts) or "a process", f", {count:,} times"
        ends = endpoint(event.laddr, event.lport)
        return f"{who} could not {event.event} on {ends}{times * (count > 1)}"
    if getattr(event, "state", None) == "LISTEN":
        return f"{_server(fault, hosts)} has a full accept queue"
    if lost := OUTAGES.get(fault.cause or ""):
        whose = _processes(fault.clients | fault.servers, hosts)
        parts = [plural(count, "RDMA connection"), whose and f"of {whose}"]
        parts += [
            f"on {event.device or event.netdev}",
            f"lost {'their' if count > 1 else 'its'} {lost}",
        ]
        return " ".join(filter(None, parts))
    noun = "connect" if is_of_handshake(event) else "connection"
    if event.proto == "rdma":
        noun = f"RDMA {noun}"
    client, server, fate = _client(fault, hosts), _server(fault, hosts), _fate(fault)
    if count > 1:
        fate = fate.replace("was ", "were ")
    parts = [plural(count, noun), client and f"from {client}", server and f"to {server}", fate]
    return " ".join(filter(None, parts))


def _detail(fault: Fault) -> str | None:
    event = fault.example
    if not event.detail:
        return CAUSES[fault.cause].meaning if fault.cause in CAUSES else None
    if event.comm or not event.netns:
        return event.detail
    # With no owner, nothing else says which namespace that is.
    return event.detail.replace("this namespace", f"netns {event.netns_name or event.netns}")


def check_for(cause: str, pid: int | None, address: str | None) -> str:
    """With the facts in place of the table's words in capitals."""
    check = CAUSES[cause].check.replace("/PID/", f"/{pid or 'PID'}/")
    return check.replace("ADDRESS", address or "ADDRESS")


def _advice(fault: Fault) -> str:
    detail = fault.example.detail or ""
    if fault.example.rule and fault.cause in ("firewall_drop", "firewall_reject"):
        return _FOR_A_RULE
    for words, advice in _ADVICE.items() if fault.cause in _ADVISED else ():
        if words in detail:
            return advice.replace("DEVICE", fault.example.drop_device or "DEVICE")
    if fault.cause == "no_reply" and has_replied(fault.example):
        return _FOR_A_LOST_REPLY
    if fault.example.proto == "rdma" and fault.cause in _FOR_RDMA:
        return _FOR_RDMA[fault.cause]
    if fault.cause in CAUSES:
        return check_for(fault.cause, fault.fields["pid"], fault.fields["raddr"])
    return _FOR_THE_UNKNOWN if fault.has_failed else _FOR_RETRIES


def problem_of(fault: Fault, follows: int | None, hosts: bool) -> Problem:
    """`hosts` says whether the events are of several."""
    return Problem(
        cause=fault.cause,
        count=fault.count,
        **fault.fields,
        summary=_summary(fault, hosts),
        detail=_detail(fault),
        advice=_advice(fault),
        follows=follows,
        first_time=fault.first_time,
        last_time=fault.last_time,
    )
