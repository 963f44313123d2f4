"""What the other end did, or where to look for it."""

from cmtrace.model.text import duration, endpoint, plural, process
from cmtrace.session.owners import described
from cmtrace.tcp.case import LONG_SILENCE_NS, Case, Peer, who
from cmtrace.tcp.sentences import drops
from cmtrace.tcp.sentences.holders import other_holder

_FORGOT = "a NAT, firewall or balancer on the way forgot the connection"
_TUNNELS = ("vxlan", "geneve", "gre", "ip6gre", "ipip", "ip6tnl", "sit", "wireguard")
#: By its cause, what a peer did that makes its kernel send a reset.
_DEEDS = {
    "unread_data": "closed with {unread} unread",
    "linger_abort": "closed with SO_LINGER set to zero",
    "never_accepted": "closed its listener with this connection still in the queue",
    "data_after_close": "had closed, and data arrived after that",
    "accept_queue_full": "never took the connection, as its accept queue was full",
    "keepalive_timeout": "had given the connection up, as its keepalive probes went unanswered",
    "retransmit_timeout": "had given the connection up, as its data went unacknowledged",
    "process_died": "{death}",
    "packet_loss": "had closed while lost data was still being resent",
    "destroyed": "had its socket destroyed by another process",
    "local_abort": "cut the connection short",
}


def the_peer(c: Case, peer: Peer) -> str:
    if peer.owner.comm:
        return f"the peer{who(peer.owner)}"
    return f"the peer in {c.netns_name(peer.netns)}"


def named_in(sentence: str, c: Case) -> str:
    """The sentence, with the other end's process if it lacks that."""
    peer = c.peer
    if not (peer and peer.owner.comm) or process(peer.owner.comm, peer.owner.pid) in sentence:
        return sentence
    of_handshake = "listener" if c.event.event == "connect" else "client"
    end = "peer" if c.outcome.is_of_connection else of_handshake
    own_cause = f" ({peer.cause})" if peer.cause and peer.cause != c.event.cause else ""
    return f"{sentence}; the {end} is {described(peer.owner)}{own_cause}"


def _route(c: Case) -> str:
    if not (c.path and c.path.routes):
        return ""
    route = c.path.routes[-1]
    of_whom = "" if route.netns == c.event.netns else f" in {c.netns_name(route.netns)}"
    kind = " (a bridge)" if route.kind == "bridge" else ""
    next_hop = f" for {route.next_hop}" if route.next_hop else ""
    return f"the route{of_whom} leaves by {route.device}{kind}{next_hop}"


def _real_peer(c: Case) -> tuple[str | None, int | None]:
    """The other end's address after NAT, and the service's port there."""
    event = c.event
    if event.role == "client":
        return event.nat_addr or event.raddr, event.nat_port or event.port
    return event.snat_addr or event.raddr, event.nat_port or event.port


def lead(c: Case, to_see: str = "") -> str:
    """Where to look next. It sends nobody to this kernel, or to an address that no host has."""
    path, purpose = c.path, f" to see {to_see}" if to_see else ""
    address, port = _real_peer(c)
    command = f"run `cmtrace --port {port}`" if port else "run `cmtrace`"
    if c.peer:
        sentence = f"{address} is on this kernel, in {c.netns_name(c.peer.netns)}, and no drop was"
        xdp = f", but XDP on {path.xdp[0]} can drop unseen" if path and path.xdp else ""
        return f"{sentence} seen{xdp}"
    if c.nat_targets:
        targets = " or ".join(c.nat_targets[:3]) + (", ..." if c.nat_targets[3:] else "")
        return f"that address is virtual: NAT sends it to {targets}"
    if path and path.virtual and not c.event.nat_addr and c.event.role == "client":
        return "that address is virtual, and the real server is not known"
    advice = f"{command} on {address}{purpose}"
    route = _route(c) if c.event.event == "connect" else ""
    # A tunnel's far end may be on this kernel too.
    by_tunnel = bool(path and path.routes and path.routes[-1].kind in _TUNNELS)
    if path and path.leaves and not (by_tunnel and c.lookups.address_holders(address)):
        nat = f"NAT sent it to {endpoint(address, port)}" if route and c.event.nat_addr else ""
        return "; ".join(filter(None, (nat, route, advice)))
    if holder := other_holder(c, address, None):
        return f"{route}{holder}".removeprefix("; ")
    # Its way could not be followed. If we cannot look into its namespace, it may be anywhere.
    if not (path and c.lookups.can_enter(c.event.netns or 0)):
        advice = f"{command} where {address} is served, if that is another host"
    return f"{route}; {advice}".removeprefix("; ")


def _silence_before_write(c: Case) -> str:
    silence = c.sections.get("silence")
    if not silence or silence.before_write_ns < LONG_SILENCE_NS:
        return ""
    return f"the first write after {duration(silence.before_write_ns)} of silence"


def forgotten(c: Case) -> str:
    """The end of a sentence about a time-out."""
    if not (write := _silence_before_write(c)):
        return ""
    # A drop at either end is no middlebox's doing, unless a rule there tests conntrack's state.
    if c.outcome.drop and c.event.drop_hook != "forward":
        return f"; it was {write}"
    return f"; it was {write}, so probably {_FORGOT}"


def reset(c: Case) -> str:
    peer = c.peer
    if peer and peer.cause in _DEEDS:
        deed = _DEEDS[peer.cause].format(unread=plural(peer.unread_bytes, "byte"), death=peer.death)
        result = f"so its kernel reset the connection{c.silence}"
        return f"{the_peer(c, peer)} {deed}, {result} ({peer.cause})"

    write = _silence_before_write(c)
    happened = f"{write} was answered with a reset" if write else "the connection was reset"
    if c.outcome.drop:
        return f"{happened}{f': probably {_FORGOT}' if write else ''}{drops.of_its_packets(c)}"
    if peer and (peer.is_open or peer.cause == "peer_reset"):
        culprit = _FORGOT if write else "something on the way sent it"
        silence = "" if write else c.silence
        return f"{happened}{silence}, but not by {the_peer(c, peer)}: {culprit}"
    if write:
        return f"{happened}: probably {_FORGOT}, or the peer did"
    if peer:
        return f"{the_peer(c, peer)} reset the connection{c.silence}"
    return f"the peer reset the connection{c.silence}; {lead(c, 'why')}"
