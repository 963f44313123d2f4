"""The matches of iptables, as iptables-save prints them."""

import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from cmtrace.firewall import ipsets
from cmtrace.firewall.rules import Test, maybe
from cmtrace.firewall.view import (
    ABSENT,
    ADDRESS_TYPES,
    CT_STATES,
    DST_NAT,
    SRC_NAT,
    View,
    address_number,
)
from cmtrace.firewall.xt_targets import masked

#: For a host without /etc/protocols.
_PROTOCOLS = {"icmp": 1, "tcp": 6, "udp": 17, "esp": 50, "ah": 51, "ipv6-icmp": 58, "sctp": 132}
_TCP_FLAGS = {"NONE": 0, "FIN": 1, "SYN": 2, "RST": 4, "PSH": 8, "ACK": 16, "URG": 32, "ALL": 63}
_STATUSES = {"NONE": 0, "EXPECTED": 1, "SEEN_REPLY": 2, "ASSURED": 4, "CONFIRMED": 8}
_NAT_STATES = {"SNAT": SRC_NAT, "DNAT": DST_NAT}
_PACKET_TYPES = {"unicast": 0, "broadcast": 1, "multicast": 2, "otherhost": 3}


class Option(NamedTuple):
    name: str
    negated: bool
    arguments: list[str]


def _field(name: str, holds: Callable[[int], bool]) -> Test:
    return lambda view: holds(value) if isinstance(value := view[name], int) else None


def _any(*tests: Test) -> Test:
    def test(view: View) -> bool | None:
        results = [each(view) for each in tests]
        return True if True in results else None if None in results else False

    return test


def _negated(test: Test) -> Test:
    return lambda view: None if (result := test(view)) is None else not result


@dataclass(slots=True)
class _Masked:
    """A closure would be five objects, and the garbage collector stops all threads for each."""

    field: str
    mask: int
    wanted: int

    def __call__(self, view: View) -> bool | None:
        value = view[self.field]
        return value & self.mask == self.wanted if isinstance(value, int) else None


def _network(field: str, text: str) -> Test:
    address, _, mask = text.partition("/")
    width = 128 if ":" in address else 32
    is_length = mask.isdigit() or not mask
    bits = -1 << width - int(mask or width) if is_length else address_number(mask)
    return _Masked(field, bits, address_number(address) & bits)


def _ranges(field: str, text: str, dash: str = ":", parse: Callable[[str], int] = int) -> Test:
    ends = [each.split(dash) for each in text.split(",")]
    ranges = [(parse(each[0]), parse(each[-1])) for each in ends]
    return _field(field, lambda value: any(low <= value <= high for low, high in ranges))


def _bits(field: str, text: str) -> Test:
    wanted, mask = masked(text)
    return _Masked(field, mask, wanted)


def _mark(text: str) -> Test:
    wanted, mask = masked(text)
    return lambda view: None if (value := view.mark(mask)) is None else value == wanted


def _is_device(name: str, wanted: str) -> bool:
    return name.startswith(wanted[:-1]) if wanted.endswith("+") else name == wanted


def _device(field: str, wanted: str) -> Test:
    return lambda view: _is_device(name, wanted) if isinstance(name := view[field], str) else None


def _protocol(field: str, text: str) -> Test:
    wanted = int(text) if text.isdigit() else _PROTOCOLS.get(text) or socket.getprotobyname(text)
    return _field(field, lambda value: wanted in (0, value))


def _flags(names: str, known: Mapping[str, int]) -> int:
    return sum({known[name] for name in names.split(",")})


def _tcp_flags(examined: str, set_ones: str) -> Test:
    return _Masked("tcp_flags", _flags(examined, _TCP_FLAGS), _flags(set_ones, _TCP_FLAGS))


def _state(text: str) -> Test:
    names = set(text.split(","))
    states = sum(CT_STATES[name.lower()] for name in names - _NAT_STATES.keys())
    translations = sum(_NAT_STATES[name] for name in names & _NAT_STATES.keys())
    by_state = _field("ct_state", lambda state: bool(state & states))
    by_status = _field("ct_status", lambda status: bool(status & translations))
    if not translations:
        return by_state
    return _any(by_state, lambda view: view["ct_status"] is not ABSENT and by_status(view))


def _status(text: str) -> Test:
    wanted = _flags(text, _STATUSES)
    return _field("ct_status", lambda status: bool(status & wanted))


def _address_type(field: str, text: str) -> Test:
    names = text.lower().split(",")
    wanted = {ADDRESS_TYPES.get(name) for name in names}

    def test(view: View) -> bool | None:
        # For IPv6 the types overlap, and a list of them means all, not any.
        if view.packet.ip_version == 6 and names not in (["local"], ["multicast"]):
            return None
        return None if (kind := view.address_type(field)) is None else kind in wanted

    return test


def _leaves_by_port(view: View) -> bool:
    return view.packet.bridged and view.chain.hook in ("forward", "postrouting")


def _came_by_port(view: View) -> bool | None:
    """A packet that is routed on from a bridge keeps its port, which is not reported."""
    if view.packet.bridged:
        return True
    return None if view["iifkind"] in ("bridge", "vlan", None) else False


def _bridge_port(leaving: bool, wanted: str) -> Test:
    def test(view: View) -> bool | None:
        if _came_by_port(view) is False:
            return False
        if not (_leaves_by_port(view) if leaving else view.packet.bridged):
            return None
        link = view.facts.link(view.packet.device if leaving else view.packet.arrived_by)
        return _is_device(link.name, wanted) if link and link.master_kind == "bridge" else None

    return test


def _compared(field: str, sign: int, text: str) -> Test:
    bound = int(text)
    return _field(field, lambda value: (value - bound) * sign > 0)


def _hop_limit(name: str) -> dict[str, Callable[..., Test]]:
    return {
        f"--{name}-eq": partial(_ranges, "ttl"),
        f"--{name}-lt": partial(_compared, "ttl", -1),
        f"--{name}-gt": partial(_compared, "ttl", 1),
    }


_PORTS: dict[str, Callable[..., Test]] = {
    "--sport": partial(_ranges, "sport"),
    "--dport": partial(_ranges, "dport"),
}
#: For each match, what makes the test of each option from its arguments. "" is the rule's own.
_OPTIONS: dict[str, dict[str, Callable[..., Test]]] = {
    "": {
        "-s": partial(_network, "saddr"),
        "-d": partial(_network, "daddr"),
        "-i": partial(_device, "iifname"),
        "-o": partial(_device, "oifname"),
        "-p": partial(_protocol, "protocol"),
        "-f": lambda: _field("tcp_flags", lambda _: False),  # a later fragment has no TCP header
    },
    "tcp": {**_PORTS, "--tcp-flags": _tcp_flags},
    "udp": {**_PORTS},
    "multiport": {
        "--sports": partial(_ranges, "sport"),
        "--dports": partial(_ranges, "dport"),
        "--ports": lambda text: _any(_ranges("sport", text), _ranges("dport", text)),
    },
    "iprange": {
        "--src-range": lambda text: _ranges("saddr", text, "-", address_number),
        "--dst-range": lambda text: _ranges("daddr", text, "-", address_number),
    },
    "state": {"--state": _state},
    "conntrack": {
        "--ctstate": _state,
        "--ctstatus": _status,
        "--ctproto": partial(_protocol, "protocol"),
        "--ctorigsrc": partial(_network, "ct_saddr"),
        "--ctorigdst": partial(_network, "ct_daddr"),
        "--ctorigsrcport": partial(_ranges, "ct_sport"),
        "--ctorigdstport": partial(_ranges, "ct_dport"),
        "--ctdir": lambda text: _field("ct_direction", lambda reply: reply == (text == "REPLY")),
    },
    "addrtype": {
        "--src-type": partial(_address_type, "saddr"),
        "--dst-type": partial(_address_type, "daddr"),
    },
    "mark": {"--mark": _mark},
    "connmark": {"--mark": partial(_bits, "ct_mark")},
    "owner": {"--uid-owner": lambda text: _ranges("uid", text, "-")},
    "physdev": {
        "--physdev-in": partial(_bridge_port, False),
        "--physdev-out": partial(_bridge_port, True),
        "--physdev-is-in": lambda: _came_by_port,
        "--physdev-is-out": lambda: _leaves_by_port,
        "--physdev-is-bridged": lambda: _leaves_by_port,
    },
    "length": {"--length": partial(_ranges, "length")},
    "tos": {"--tos": partial(_bits, "tos")},
    "dscp": {"--dscp": lambda text: _bits("tos", f"{int(text, 0) << 2}/0xfc")},
    "pkttype": {"--pkt-type": lambda text: _ranges("packet_type", str(_PACKET_TYPES[text]))},
    "ttl": _hop_limit("ttl"),
    "hl": _hop_limit("hl"),
}


@lru_cache(maxsize=4096)
def _option(match: str, name: str, negated: bool, *arguments: str) -> Test:
    """Large rulesets repeat most of their tests."""
    try:
        test = _OPTIONS[match][name](*arguments)
    except KeyError, TypeError, ValueError, OSError:
        return maybe
    return _negated(test) if negated else test


def _with_entry(test: Test, without: bool) -> Test:
    """A packet with no conntrack entry gets a fixed result, whether or not the test is negated."""
    return lambda view: without if view["ct_direction"] is ABSENT else test(view)


def _ipset(option: Option, changed: Mapping[str, set[str]]) -> Test:
    name, directions = option.arguments

    def test(view: View) -> bool | None:
        found = ipsets.contains(view, name, directions.split(","))
        # This very packet may have been added or deleted, after the rule had looked.
        return None if ("--add-set" if found else "--del-set") in changed.get(name, ()) else found

    return _negated(test) if option.negated else test


def _reverse_path(names: set[str]) -> Test:
    def test(view: View) -> bool | None:
        return view.has_reverse_path("--loose" not in names, "--validmark" in names)

    return _negated(test) if "--invert" in names else test


def tests(
    match: str, options: Sequence[Option], changed_sets: Mapping[str, set[str]]
) -> Iterator[Test]:
    names = {option.name for option in options}
    if match == "comment" or (match == "recent" and options[0] == ("--set", False, [])):
        return
    if match == "set" and names <= {"--match-set", "--update-counters", "--update-subcounters"}:
        yield _ipset(options[0], changed_sets)
    elif match == "rpfilter":
        yield _reverse_path(names)
    elif match not in _OPTIONS or any(name.startswith("--limit-iface") for name in names):
        yield maybe
    else:
        for option in options:
            test = _option(match, option.name, option.negated, *option.arguments)
            if match in ("conntrack", "connmark") and option.name != "--ctstate":
                test = _with_entry(test, without="--ctstate" in names)
            yield test
