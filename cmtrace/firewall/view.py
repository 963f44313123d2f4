"""A packet as the rules of one base chain saw it."""

import enum
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cmtrace.firewall import facts
from cmtrace.firewall.facts import Facts
from cmtrace.firewall.packet import Addresses, Packet, Tracking
from cmtrace.firewall.rules import ALL_BITS, BaseChain, SetMark
from cmtrace.host import netlink

CT_STATES = {"invalid": 1, "established": 2, "related": 4, "new": 8, "untracked": 64}
#: The kernel's IPS_ bits.
CONFIRMED, SRC_NAT, DST_NAT, SRC_NAT_DONE, DST_NAT_DONE = 0x8, 0x10, 0x20, 0x80, 0x100
CONNTRACK_PRIORITY = -200
LOOPBACK = 1
#: The kernel's RTN_ numbers.
ADDRESS_TYPES = {"unicast": 1, "local": 2, "broadcast": 3, "anycast": 4, "multicast": 5}


class Absent(enum.Enum):
    """A field that the packet does not have, such as a TCP port in UDP."""

    ABSENT = enum.auto()


ABSENT = Absent.ABSENT
#: An address is a number too. None is a value that is not known.
Value = int | str | Absent | None


def address_number(address: str) -> int:
    return int.from_bytes(netlink.packed(address), "big")


def is_first(tracking: Tracking) -> bool:
    """Whether this packet made the entry, and is still on its way through the hooks."""
    return tracking.state == "new" and not tracking.status & CONFIRMED


class Mark(NamedTuple):
    value: int = 0
    known: int = 0

    def after(self, change: SetMark) -> Mark:
        known = (self.known | ~change.keep) & ~change.unknown & ALL_BITS
        return Mark((self.value & change.keep ^ change.flip) & known, known)

    def merged(self, other: Mark | None) -> Mark:
        """What is known, whichever of two ways the packet came."""
        if other is None or other is self:
            return self
        known = self.known & other.known & ~(self.value ^ other.value)
        return Mark(self.value & known, known)


@dataclass
class Case:
    """One dropped packet, and what judging it has turned out to depend on."""

    packet: Packet
    facts: Facts
    #: From the reading of the ruleset to the drop. It is negative if the drop came first.
    age_s: float
    #: Whether the rules may have changed the route since the output hook began.
    rerouted: bool = False
    #: Whether it may have got its conntrack entry on an earlier round of the same hooks.
    may_be_back: bool = True
    has_templates: bool = True
    used_source_port: bool = False
    used_age: bool = False
    #: Counters or sets would tell more if they were read now.
    wants_reading: bool = False

    @property
    def read_after_drop(self) -> bool:
        return self.age_s <= 0


class View(dict[str, Value]):
    """Each field is worked out when a rule first asks for it."""

    def __init__(self, case: Case, chain: BaseChain, unsettled: set[str], mark_bits: int) -> None:
        self.case, self.packet, self.facts, self.chain = case, case.packet, case.facts, chain
        #: What a later rule may have changed, so that its value at the drop says nothing here.
        self.unsettled, self.unsettled_bits = unsettled, mark_bits
        self.met_unsettled = False
        #: What the rules so far have made of the mark.
        self.tracked = Mark()

    def __missing__(self, name: str) -> Value:
        self.case.used_source_port |= name.endswith("sport")
        if name in self.unsettled:
            self.met_unsettled = True
            return None
        value = self[name] = _FIELDS[name](self)
        return value

    def mark(self, mask: int = ALL_BITS) -> int | None:
        self.met_unsettled |= bool(mask & self.unsettled_bits)
        settled = 0 if self.packet.mark is None else ~self.unsettled_bits
        if mask & ~settled & ~self.tracked.known:
            return None
        return ((self.packet.mark or 0) & settled | self.tracked.value & ~settled) & mask

    def address(self, name: str) -> str | None:
        address: str | None = getattr(self.packet.addresses, name)
        return None if self[name] is None else address

    def address_type(self, name: str) -> int | None:
        """One of ADDRESS_TYPES, if it is certain."""
        link = self.facts.link(self.packet.arrived_by or self.packet.device)
        if not (address := self.address(name)) or (link and "vrf" in (link.kind, link.master_kind)):
            return None
        # IPv4 looks only in the local table, and calls all else unicast.
        otherwise = ADDRESS_TYPES["unicast"] if self.packet.ip_version == 4 else None
        return ADDRESS_TYPES.get(self.facts.ask(facts.route, address).type, otherwise)

    def has_reverse_path(self, strict: bool, with_mark: bool) -> bool | None:
        """Whether a reply has a route, and if `strict` one by the device that this came in by."""
        saddr, daddr, iif = self.address("saddr"), self.address("daddr"), self["iif"]
        mark = self.mark() if with_mark else 0
        if iif == LOOPBACK:
            return True
        if not (saddr and daddr and iif) or mark is None:
            return None
        # IPv4 refuses to route from an address that is not this host's.
        usable = self.packet.ip_version == 6 or self.address_type("daddr") == ADDRESS_TYPES["local"]
        back = self.facts.ask(facts.route, saddr, daddr if usable else None, mark)
        if back.type == "unicast":
            # A route by another device may be only one of several.
            return True if not strict or back.ifindex == iif else None
        return False if back.type == "unreachable" and usable else None


def _bridge_of(view: View, ifindex: int | None) -> int | None:
    link = view.facts.link(ifindex)
    return link and (link.master if link.master_kind == "bridge" else link.ifindex)


def _iif(view: View) -> int | None:
    packet, chain = view.packet, view.chain
    if chain.hook == "output":
        return 0
    if chain.hook == "ingress":
        return packet.device
    if packet.bridged and chain.hook in ("postrouting", "egress"):
        return None
    if packet.bridged and chain.family == "ip":
        return _bridge_of(view, packet.device)
    if chain.family == "ip" and chain.hook == "input" and packet.device != packet.arrived_by:
        return None  # ipvlan, for one, hands it to another device
    return packet.arrived_by


def _oif(view: View) -> int | None:
    packet, chain = view.packet, view.chain
    if chain.hook in ("ingress", "prerouting", "input"):
        return 0
    if chain.family != "ip":
        return packet.device
    if packet.bridged:
        return _bridge_of(view, packet.device)
    # The output hook goes on showing its chains the device of the first route.
    return None if chain.hook == "output" and view.case.rerouted else packet.route_device


def _of_device(which: str, attribute: str, without_device: Value) -> Callable[[View], Value]:
    def get(view: View) -> Value:
        if not isinstance(ifindex := view[which], int):
            return None
        if not ifindex:
            return without_device
        if not (link := view.facts.link(ifindex)):
            return None
        value: Value = getattr(link, attribute)
        return ABSENT if value is None else value

    return get


def _endpoint(addresses: Addresses | None, name: str) -> Value:
    value: Value = addresses and getattr(addresses, name)
    return address_number(value) if isinstance(value, str) else value


def _ct_state(view: View) -> int | None:
    chain, tracking = view.chain, view.packet.tracking
    early = chain.hook in ("prerouting", "output") and chain.priority <= CONNTRACK_PRIORITY
    # Until conntrack has seen a packet it is "invalid", unless a rule has made it something else.
    if chain.family != "ip" or (early and (tracking or view.case.has_templates)):
        return None
    return CT_STATES[tracking.state if tracking else "invalid"]


def _tracked(get: Callable[[Tracking], Value]) -> Callable[[View], Value]:
    def field(view: View) -> Value:
        if view["ct_state"] is None:
            return None
        tracking = view.packet.tracking
        return get(tracking) if tracking and tracking.state != "untracked" else ABSENT

    return field


def _ct_status(view: View) -> Value:
    """The answer to a rejected packet may have gone through NAT that the packet had yet to meet."""
    status, tracking = view["ct_status_at_drop"], view.packet.tracking
    if not (isinstance(status, int) and tracking and is_first(tracking)):
        return status
    hook, priority = view.chain.hook, view.chain.priority
    is_nat = view.chain.type == "nat"
    if view.case.may_be_back:
        return status
    if hook in ("prerouting", "output") and (is_nat or priority < -100):
        status &= ~(DST_NAT | DST_NAT_DONE)
    if hook not in ("input", "postrouting") or is_nat or priority < 100:
        status &= ~(SRC_NAT | SRC_NAT_DONE)
    return status


def _port(name: str) -> Callable[[View], Value]:
    with_ports = (socket.IPPROTO_TCP, socket.IPPROTO_UDP)
    return lambda view: (
        _endpoint(view.packet.addresses, name) if view.packet.protocol in with_ports else None
    )


def _packet_type(view: View) -> int | None:
    """PACKET_HOST, for what IP has accepted for a unicast address."""
    accepted = view.chain.family == "ip" and view.chain.hook in ("input", "forward")
    unicast = (ADDRESS_TYPES["local"], ADDRESS_TYPES["unicast"])
    if accepted and not view.packet.bridged and view.address_type("daddr") in unicast:
        return socket.PACKET_HOST
    return None


_FIELDS: dict[str, Callable[[View], Value]] = {
    "unknown": lambda view: None,
    "ip_version": lambda view: view.packet.ip_version,
    "protocol": lambda view: view.packet.protocol,
    "saddr": lambda view: _endpoint(view.packet.addresses, "saddr"),
    "daddr": lambda view: _endpoint(view.packet.addresses, "daddr"),
    "sport": _port("sport"),
    "dport": _port("dport"),
    "tcp_flags": lambda view: view.packet.tcp_flags,
    "ttl": lambda view: view.packet.ttl,
    "tos": lambda view: view.packet.tos,
    "length": lambda view: view.packet.length,
    "packet_type": _packet_type,
    "uid": lambda view: view.packet.uid if view.chain.hook in ("output", "postrouting") else None,
    "iif": _iif,
    "oif": _oif,
    "iifname": _of_device("iif", "name", ""),
    "oifname": _of_device("oif", "name", ""),
    "iifgroup": _of_device("iif", "group", ABSENT),
    "oifgroup": _of_device("oif", "group", ABSENT),
    "iifkind": _of_device("iif", "kind", ABSENT),
    "oifkind": _of_device("oif", "kind", ABSENT),
    "ct_state": _ct_state,
    "ct_status": _ct_status,
    "ct_status_at_drop": _tracked(lambda entry: entry.status),
    "ct_mark": _tracked(lambda entry: entry.mark),
    "ct_direction": _tracked(lambda entry: int(entry.reply)),
    "ct_unknown": _tracked(lambda entry: None),
    "ct_saddr": _tracked(lambda entry: _endpoint(entry.original, "saddr")),
    "ct_daddr": _tracked(lambda entry: _endpoint(entry.original, "daddr")),
    "ct_sport": _tracked(lambda entry: _endpoint(entry.original, "sport")),
    "ct_dport": _tracked(lambda entry: _endpoint(entry.original, "dport")),
}
