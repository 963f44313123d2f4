"""Decides whether two sets of events are of one connection.

A connection that opened has a flow of 48 bits, which is proof by itself. An attempt's flow has only
the 32 bits of the client's sequence number, and shares just its stem, 24 bits, with the flow of the
connection that it becomes. Those repeat by chance in a flood, and a scanner uses one for all its
probes, so they need other evidence.
"""

from cmtrace.events import NS_PER_S, Event
from cmtrace.model.addresses import is_loopback
from cmtrace.model.paths import Addresses, beyond_nat, own_addresses

_STEM = 6
#: Among this many attempts, the chance that another has the flow of a given one is 1 in 4 million.
CROWD = 1_000
#: Ends whose flows differ must have begun within this of each other, by their own clocks.
_SAME_START_NS = 10 * NS_PER_S
#: A real connection has a few flows, addresses and places. A damaged recording may have any number.
_MAX_FACTS = 32
#: What both ends know of their connection, apart from its flow.
Link = tuple[object, ...]
#: A GID and a number. One that is unknown is empty or 0, so that these can be sorted.
QueuePair = tuple[str, int]


def stem_of(flow: str) -> str:
    return flow[:_STEM]


def queue_pairs(event: Event) -> tuple[QueuePair, QueuePair]:
    """Its own and its peer's. One GID is of no use, as the peer then lacks the other."""
    lgid, rgid = (event.lgid, event.rgid) if event.lgid and event.rgid else ("", "")
    return (lgid, event.qpn or 0), (rgid, event.remote_qpn or 0)


def link_of(event: Event, addresses: Addresses, is_client: bool) -> Link | None:
    if event.via == "verbs":
        return (event.via, *sorted(queue_pairs(event))) if event.qpn and event.remote_qpn else None
    (client, client_port), (server, server_port) = addresses
    if not (client and client_port and server and server_port):
        comm_id = event.comm_id if is_client else event.remote_comm_id
        return (event.proto, comm_id) if comm_id else None
    return event.proto, (event.host, event.netns) if is_loopback(server) else None, addresses


class Identity:
    """What the events of a ladder say of which connection it is."""

    __slots__ = ("addresses", "conns", "first", "flows", "links", "opened", "places")

    def __init__(self, first: Event) -> None:
        self.first = first
        self.conns: dict[str, int] = {}
        self.flows: set[str] = set()
        #: The flow, once it is known to be that of a connection and not of an attempt.
        self.opened: str | None = None
        self.links: set[Link] = set()
        #: Those on each side of any NAT.
        self.addresses: set[Addresses] = set()
        #: The side, host and namespace in which each event was seen.
        self.places: set[tuple[str, str | None, int | None]] = set()

    def learn(self, event: Event, side: str) -> bool:
        """Says whether there may be anything new."""
        flow, kind = event.flow, event.event
        opens = flow and (kind == "close" or (event.ok and kind in ("connect", "accept")))
        # A client may learn of NAT only with its outcome.
        is_news = kind == "connect" or (opens and not self.opened) or flow not in self.flows
        if self.links and (not (flow and is_news) or self._is_full()):
            return False
        if flow and len(self.flows) < _MAX_FACTS:
            self.flows.add(flow)
        if opens:
            self.opened = self.opened or flow
        own = own_addresses(event, side == "client")
        for addresses in {own, beyond_nat(event, own)}:
            if link := link_of(event, addresses, side == "client"):
                self.links.add(link)
                self.addresses.add(addresses)
                self.places.add((side, event.host, event.netns))
        return True

    def absorb(self, other: Identity) -> None:
        self.conns |= other.conns
        self.opened = self.opened or other.opened
        if not self._is_full():
            self.flows |= other.flows
            self.links |= other.links
            self.addresses |= other.addresses
            self.places |= other.places

    def stems(self) -> set[str]:
        return set(map(stem_of, self.flows))

    def began_ns(self) -> int:
        waited = getattr(self.first, "handshake_ns", 0) or getattr(self.first, "queue_ns", 0)
        return self.first.time_ns - (waited or 0)

    def clashes_with(self, other: Identity) -> bool:
        """Whether each has a socket of its own at the same end."""
        return not self.conns.keys().isdisjoint(other.conns)

    def shares_netns(self, other: Identity) -> bool:
        return any(ours[1:] == theirs[1:] for ours in self.places for theirs in other.places)

    def is_surely(self, other: Identity) -> bool:
        if self.clashes_with(other):
            return False
        if self.opened and other.opened:
            return self.opened == other.opened
        if self.opened in other.flows or other.opened in self.flows:
            return True
        if self.links.isdisjoint(other.links):
            return False
        return not (self.flows and other.flows and self.stems().isdisjoint(other.stems()))

    def is_translated(self, other: Identity, crowded: bool) -> bool:
        """Whether they are one attempt, on the two sides of a NAT that neither knows of."""
        if self.clashes_with(other) or (self.opened and other.opened):
            return False
        # In one place, one connection would have had the same addresses.
        if self.places & other.places or self.stems().isdisjoint(other.stems()):
            return False
        same_attempt = bool(self.flows & other.flows) and not (self.opened or other.opened)
        same_port = bool(self._client_ports() & other._client_ports())
        if self.conns or other.conns:
            return same_port or (same_attempt and not crowded)
        # With no socket at either end, they may be two probes of one scan.
        same_server = bool(self._servers() & other._servers())
        return same_attempt and same_server and (same_port or not crowded)

    def is_renumbered(self, other: Identity, several_hosts: bool) -> bool:
        """Whether they are two lone ends, with a middlebox that rewrites sequence numbers between
        them. On one host, equal addresses are more likely to be those of unrelated namespaces,
        unless the client's number is the same, as it is through a SYN proxy."""
        if self.clashes_with(other):
            return False
        sides = sorted([*{side for side, *_ in each.places} - {"path"}] for each in (self, other))
        if sides != [["client"], ["server"]] or self.links.isdisjoint(other.links):
            return False
        if not (self.flows and other.flows) or bool(self.opened) != bool(other.opened):
            return False
        host = self.first.host
        elsewhere = host != other.first.host or (host is None and several_hosts)
        related = elsewhere or bool(self.stems() & other.stems())
        return related and abs(self.began_ns() - other.began_ns()) <= _SAME_START_NS

    def _is_full(self) -> bool:
        return len(self.flows) + len(self.links) + len(self.places) > _MAX_FACTS

    def _client_ports(self) -> set[int | None]:
        return {each.client[1] for each in self.addresses} - {None}

    def _servers(self) -> set[object]:
        return {each.server for each in self.addresses}
