"""One thing that is wrong: its cause, its ends, and how many connections it has hit."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from cmtrace.diagnosis.problem import OF_EVENTS
from cmtrace.diagnosis.troubles import Trouble, is_of_handshake, real_addresses
from cmtrace.events import Event
from cmtrace.model.addresses import is_loopback
from cmtrace.model.paths import Endpoint, beyond_nat, own_addresses
from cmtrace.views.words import place

#: A fault with one of these lies in a namespace or on a path, whichever port it shows on.
_OF_NAMESPACES = ("conntrack_full", "conntrack_drop", "rp_filter")
_OF_PATHS = ("no_route", "no_neighbor", "mtu_black_hole", "packet_loss", "no_ack")
#: What each takes from all the RDMA connections of a device.
OUTAGES = {"port_down": "port", "address_removed": "address"}
_OF_DEVICES = (*OUTAGES, "local_error", "bad_gid")
#: After these the client sends no further SYN, so a server's count is one of connects.
_ANSWERED = ("no_listener", "firewall_reject")
#: A fault remembers no more of its ends than this.
MOST_NAMED = 100
#: Strangers who try more services than this are scanning.
_FEW = 3


class Party(NamedTuple):
    """One end, as far as it is known."""

    host: str | None
    netns: int | None
    address: str | None
    comm: str | None = None
    pid: int | None = None
    #: Its pod, container or namespace.
    place: str | None = None

    @property
    def program(self) -> Hashable:
        """Its workers have other pids, but the same name."""
        return self.host, self.netns, self.comm


def _party(own: Event | None, others: Event, address: str | None) -> Party:
    """From its own event, or else from what the other end knew of it."""
    if own and own.comm:
        return Party(own.host, own.netns, address, own.comm, own.pid, place(own))
    if others is not own and others.peer_netns:
        return Party(others.host, others.peer_netns, address, others.peer_comm, others.peer_pid)
    return Party(own.host, own.netns, address) if own else Party(None, None, address)


def _fields_of(event: Event) -> dict[str, Any]:
    return {name: getattr(event, name) for name in OF_EVENTS}


def _gather[T](known: set[T], more: Iterable[T]) -> None:
    if len(known) < MOST_NAMED:
        known.update(more)


class Fault:
    def __init__(self, cause: str | None, example: Event) -> None:
        self.cause = cause
        #: The event whose sentence stands for all.
        self.example = example
        self.fields: dict[str, Any] = _fields_of(example)
        self.clients: set[Party] = set()
        self.servers: set[Party] = set()
        #: The ends that have the cause, and their other ends.
        self.owners: set[Party] = set()
        self.peers: set[Party] = set()
        #: The servers' own addresses, and those that the clients asked for.
        self.services: set[Endpoint] = set()
        self.dialled: set[Endpoint] = set()
        self.first_time = self.last_time = example.time
        self.has_failed = False
        #: Whether a server only counted some requests, which so have no other end.
        self.has_counts = _is_count(example) and example.event in ("reject", "socket")
        self.longest_stall_ns = 0
        self._tally: Counter[str] = Counter()

    @classmethod
    def of(cls, trouble: Trouble) -> Fault:
        fault = cls(*trouble.verdict())
        fault._describe_ends(trouble)
        events = trouble.events
        if fault.example.event == "reject" and (client := trouble.end("client")):
            fault.fields = _fields_of(client) | {"rule": fault.example.rule}
        fault.first_time = min(event.time for event in events)
        fault.last_time = max(event.time for event in events)
        fault.has_failed = fault._has_failed(events)
        fault.longest_stall_ns = max(getattr(e, "stalled_ns", 0) or 0 for e in events)
        if getattr(fault.example, "state", None) != "LISTEN":
            count = fault.example.count
            fault._tally["by_clients"] = count * bool(trouble.end("client"))
            fault._tally["by_servers"] = count * bool(trouble.end("server"))
            fault._tally["joined"] = int(count == 1 and bool(fault.example.raddr))
        return fault

    @property
    def count(self) -> int:
        """A flood's rejects are folded, so they cannot be matched with their connects. Where the
        clients resend, their own count is the true one."""
        tally = self._tally
        resent = is_of_handshake(self.example) and self.cause not in _ANSWERED
        if tally["by_clients"] and resent:
            return max(tally["joined"], tally["by_clients"])
        return max(1, *tally.values()) if tally else 1

    @property
    def has_known_client(self) -> bool:
        return any(client.comm for client in self.clients)

    @property
    def is_scan(self) -> bool:
        """A folded flood has lost its ports if they differed."""
        many = len(self.services) > _FEW or any(port is None for _, port in self.services)
        return many and self.example.event == "reject" and not self.has_known_client

    def culprit(self) -> Hashable:
        """What is to be mended. Faults that have the same are one."""
        event, (service,) = self.example, self.services
        if self.cause in ("process_died", "fd_limit", "resource_limit"):
            return next(iter(self.owners)).program
        if self.cause in _OF_DEVICES:
            gid = event.lgid if self.cause == "address_removed" else None
            return event.host, event.device or event.netdev, event.device_port, gid
        if event.rule or self.cause in _OF_NAMESPACES:
            return event.host, event.drop_netns, event.rule
        address, port = service
        scope = (event.host, event.netns) if is_loopback(address) else None
        return scope, address, None if self.cause in _OF_PATHS else port

    def absorb(self, other: Fault) -> None:
        for name, value in other.fields.items():
            self._compare(name, value, other)
        if _fullness(other.example) >= _fullness(self.example):
            self.example = other.example
        self.has_counts |= other.has_counts
        for name in ("servers", "owners", "services"):
            _gather(getattr(self, name), getattr(other, name))
        self.take_clients(other)

    def take_clients(self, other: Fault) -> None:
        for name in ("clients", "peers", "dialled"):
            _gather(getattr(self, name), getattr(other, name))
        self.first_time = min(self.first_time, other.first_time)
        self.last_time = max(self.last_time, other.last_time)
        self.has_failed |= other.has_failed
        self.longest_stall_ns = max(self.longest_stall_ns, other.longest_stall_ns)
        self._tally += other._tally

    def _compare(self, name: str, value: object, other: Fault) -> None:
        """What a server only counted says nothing against what is known of single connections."""
        if _is_count(self.example) > _is_count(other.example):
            self.fields[name] = value
        elif _is_count(self.example) == _is_count(other.example) and self.fields[name] != value:
            self.fields[name] = None

    def _describe_ends(self, trouble: Trouble) -> None:
        event, client, server = self.example, trouble.end("client"), trouble.end("server")
        service = real_addresses(server or event).server
        source = real_addresses(client or event).client[0]
        of_client = _party(client, server or event, source)
        of_server = _party(server, client or event, service[0])
        self.clients, self.servers, self.services = {of_client}, {of_server}, {service}
        asker = client or event
        own = own_addresses(asker, asker.role == "client")
        self.dialled = {(own if asker.role == "client" else beyond_nat(asker, own)).server}
        is_clients = (event.role == "client") == (event.cause == self.cause)
        self.owners = {of_client if is_clients else of_server}
        self.peers = {of_server if is_clients else of_client}

    @staticmethod
    def _has_failed(events: list[Event]) -> bool:
        """A dropped SYN has only delayed a connect that then succeeded."""
        opened = any(event.ok and event.event in ("connect", "accept") for event in events)
        return not opened and not all(event.ok for event in events)


def _is_count(event: Event) -> bool:
    return event.role == "server" and (event.count > 1 or not event.raddr)


def _fullness(event: Event) -> tuple[bool, bool, bool, str]:
    """The later event has seen more, as of a leak that grows."""
    return not _is_count(event), not event.ok, event.event != "message", event.time
