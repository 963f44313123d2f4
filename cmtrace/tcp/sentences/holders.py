"""Who has the port, the address or the tuple that was wanted."""

from collections import Counter
from collections.abc import Iterator
from ipaddress import ip_address

from cmtrace.model.text import duration, endpoint, process
from cmtrace.tcp.case import Case, killing, who
from cmtrace.tcp.listeners import Listener
from cmtrace.tcp.lookups import Holder

_NAMED_AT_MOST = 3
#: A port such as 80 may have a listener in each of a thousand pods.
_NAMESPACES_SEARCHED = 64


def _in_state(holder: Holder) -> str:
    return f"{'only bound' if holder.state == 'CLOSE' else f'in {holder.state}'}{who(holder.owner)}"


def _census(holders: Counter[Holder]) -> str:
    parts = [f"{count:,} {_in_state(each)}" for each, count in holders.most_common(_NAMED_AT_MOST)]
    return ", ".join(parts) + (", ..." if len(holders) > _NAMED_AT_MOST else "")


def no_free_port(c: Case) -> str:
    event, ports = c.event, c.sections.get("port_range")
    towards = f" towards {c.there}" if event.raddr else ""
    if not (ports and ports.lowest):
        return f"no port of it (net.ipv4.ip_local_port_range) is free{towards}"
    span = range(ports.lowest, ports.highest + 1)
    holders = c.lookups.port_holders(event.netns or 0, span, event.raddr, event.rport)
    held = f"; of the sockets that hold them: {_census(holders)}" if holders else ""
    return f"no port of {span[0]}-{span[-1]} (net.ipv4.ip_local_port_range) is free{towards}{held}"


def held_port(c: Case) -> str:
    event, port = c.event, c.event.lport
    if c.call == "connect":
        connection = f"a connection from {c.here} to {c.there} exists"
        holder = c.lookups.tuple_holder(event.netns or 0, *c.ends)
        return f"{connection}, {_in_state(holder) if holder else 'or is in TIME_WAIT'}"
    for listener in c.open_listeners():
        if listener.overlaps(event.laddr):
            return f"{endpoint(listener.address, port)} is held by a listener{who(listener.owner)}"
    if (binder := c.sections.get("port_holder")) and binder.owner.comm:
        return f"{endpoint(binder.address, port)} is held by a bound socket{who(binder.owner)}"
    if port and (holders := c.lookups.port_holders(event.netns or 0, range(port, port + 1))):
        return f"port {port} is held by no listener, but by other sockets: {_census(holders)}"
    return (
        f"port {port} is held by no known listener; look for a connection, perhaps in "
        f"TIME_WAIT, with `ss -tanp sport = :{port}`"
    )


def old_socket(c: Case) -> str:
    met, to = c.sections["old_socket"], c.sections["destination"]
    if c.outcome.drop.endswith("TW_PAWS"):
        holder: Holder | None = Holder("TIME_WAIT")
    elif testimony := c.lookups.testimony(met.key):
        holder = Holder(testimony.outcome.old_state or "", testimony.owner)
    elif c.event.ok or c.event.count > 1:
        holder = None  # the tuple is the new connection's by now
    else:
        holder = c.lookups.tuple_holder(to.netns, (to.address, to.port), (met.raddr, met.rport))
    state = f", {_in_state(holder)}" if holder else ""
    return f"{c.packet} met an old socket with the same addresses and ports{state}"


def other_holder(c: Case, address: str | None, apart_from: int | None) -> str:
    """The end of a sentence, if another namespace has the address."""
    others = [each for each in c.lookups.address_holders(address) if each[0] != apart_from]
    if not others:
        return ""
    named = [f"{c.netns_name(netns)} (on {device})" for netns, device in others[:_NAMED_AT_MOST]]
    more = ", ..." if others[_NAMED_AT_MOST:] else ""
    return f"; {address} is an address of {', '.join(named)}{more}"


def foreign_address(c: Case) -> str:
    event = c.event
    if c.call == "connect":
        return f"no local address can reach {event.raddr}"
    elsewhere = other_holder(c, event.laddr, event.netns)
    return f"{event.laddr} is not an address of this namespace{elsewhere}"


def _listeners_elsewhere(c: Case) -> Iterator[Listener]:
    to, listeners = c.sections["destination"], c.lookups.listeners
    for count, netns in enumerate(listeners.namespaces_with(to.port)):
        if count == _NAMESPACES_SEARCHED:
            return
        if netns != to.netns:
            yield from (e for e in listeners.on_port(netns, to.port) if e.open_at(c.time_ns))


def _listener_elsewhere(c: Case) -> str:
    if not (found := list(_listeners_elsewhere(c))):
        return ""
    to = c.sections["destination"]
    twins = {netns for netns, _ in c.lookups.address_holders(to.address)}
    best = max(found, key=lambda each: (each.netns in twins, each.opened_ns))
    name, owner = c.netns_name(best.netns), process(best.owner.comm, best.owner.pid)
    twin = f", which has {to.address} too" if best.netns in twins else ""
    others = len({each.netns for each in found}) - 1
    more = f", and in {others} more" if others else ""
    return f"; {endpoint(best.address, to.port)} has a listener ({owner}) in {name}{twin}{more}"


def _end_of(c: Case, listener: Listener) -> str:
    if not ((entry := listener.entry) and entry.signal):
        return "closed"
    return killing(c.outcome.given(oom_killed=entry.oom_killed), entry.signal)


def missing_listener(c: Case) -> str:
    to, present = c.sections["destination"], c.open_listeners()
    if c.event.port is None:
        return "nothing listens on these ports"
    if elsewhere := [each for each in present if not each.takes(to.address)]:
        scopes = list(dict.fromkeys(each.scope for each in elsewhere))
        listed = ", ".join(scopes[:3]) + (", ..." if scopes[3:] else "")
        return f"port {to.port} is open on {listed} only{who(elsewhere[0].owner)}"
    sentence = f"nothing listens on {c.target}"
    gone = [e for e in c.listeners() if 0 < e.closed_ns <= c.time_ns and e.takes(to.address)]
    if gone and not present:
        last = max(gone, key=lambda each: each.closed_ns)
        ago = duration(c.time_ns - last.closed_ns)
        return f"{sentence}; its listener{who(last.owner)} {_end_of(c, last)} {ago} earlier"
    if not present and (owner := c.lookups.rdma_listener(to.netns, to.port)):
        return f"port {to.port} is open for RDMA only{who(owner)}"
    other = _listener_elsewhere(c)
    if other and ip_address(to.address).is_loopback:
        return f"{sentence}, which is {c.netns_name(to.netns)}'s own loopback{other}"
    if other and to.netns != c.event.netns:
        return f"{sentence} in {c.netns_name(to.netns)}{other}"
    return sentence + other
