"""The expressions and matches in nft's JSON, as `nft --json --numeric` prints them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from cmtrace.firewall import facts
from cmtrace.firewall.nft_sets import (
    NOT_UNDERSTOOD,
    Lookup,
    Parser,
    Pattern,
    Scope,
    fits,
    name,
    number,
    pattern,
)
from cmtrace.firewall.rules import Test
from cmtrace.firewall.view import ABSENT, ADDRESS_TYPES, Value, View

Getter = Callable[[View], Value]
MARK = {"meta": {"key": "mark"}}
_IP_VERSIONS = {"ip": 4, "ip6": 6}
_PROTOCOLS = {"icmp": 1, "igmp": 2, "tcp": 6, "udp": 17, "dccp": 33, "gre": 47, "esp": 50, "ah": 51}
_PROTOCOLS |= {"icmpv6": 58, "comp": 108, "sctp": 132, "udplite": 136}
#: Each field of a header, by the field of a View that has it.
HEADER_FIELDS = {
    **{each: each for each in ("saddr", "daddr", "sport", "dport", "ttl", "protocol")},
    **{"hoplimit": "ttl", "nexthdr": "protocol", "flags": "tcp_flags", "dscp": "tos", "ecn": "tos"},
    **{"length": "length", "version": "ip_version"},
}
_META_NUMBERS = {"l4proto": "protocol", "skuid": "uid", "pkttype": "packet_type"}
_META_NUMBERS |= {"iifgroup": "iifgroup", "oifgroup": "oifgroup"}
_CT_FIELDS = {"state": "ct_state", "status": "ct_status", "mark": "ct_mark"}
_CT_FIELDS |= {"direction": "ct_direction"}
_CT_ORIGINAL = {"saddr": "ct_saddr", "daddr": "ct_daddr"}
_CT_ORIGINAL |= {"proto-src": "ct_sport", "proto-dst": "ct_dport"}
_NFPROTO = {4: 2, 6: 10}
#: Some versions of nft print an EtherType with its bytes swapped.
_ETHER_TYPES = {0x0800: 4, 0x0008: 4, 0x86DD: 6, 0xDD86: 6}
_ARITHMETIC = {"&": operator.and_, "|": operator.or_, "^": operator.xor, ">>": operator.rshift}


class Expression(NamedTuple):
    get: Getter
    #: For the constants that it is compared with.
    parse: Parser = number
    is_flags: bool = False


_UNKNOWN = Expression(operator.itemgetter("unknown"))


def _computed(get: Getter, compute: Callable[[int], Value]) -> Getter:
    return lambda view: compute(value) if isinstance(value := get(view), int) else value


def _only_if(field: str, wanted: int, get: Getter) -> Getter:
    """nft does not print the test for a header's protocol, which it adds by itself."""
    return lambda view: get(view) if view[field] == wanted else ABSENT


def _ether_type(constant: Any) -> int:
    if not isinstance(constant, int):
        raise TypeError(constant)
    return _ETHER_TYPES.get(constant, 0)


@lru_cache(maxsize=256)
def _payload(header: str, field: str) -> Expression:
    known = header in ("ip", "ip6", "tcp") or field in ("sport", "dport")
    get: Getter = operator.itemgetter(HEADER_FIELDS.get(field, "unknown") if known else "unknown")
    if field in ("dscp", "ecn"):
        get = _computed(get, lambda tos: tos >> 2 if field == "dscp" else tos & 3)
    elif (header, field) == ("ip6", "length"):
        get = _computed(get, lambda length: length - 40)
    if header in _IP_VERSIONS:
        return Expression(_only_if("ip_version", _IP_VERSIONS[header], get))
    if header in _PROTOCOLS:
        return Expression(_only_if("protocol", _PROTOCOLS[header], get), is_flags=field == "flags")
    if (header, field) == ("ether", "type"):
        # A device without an Ethernet header fails any test of it, so only a bridge is sure.
        return Expression(
            lambda view: view["ip_version"] if view.chain.family == "bridge" else None, _ether_type
        )
    return Expression(lambda view: ABSENT) if header == "arp" else Expression(get)


def _meta(key: str, scope: Scope) -> Expression:
    if key == "mark":
        return Expression(View.mark)
    if key in ("iif", "oif"):
        return Expression(operator.itemgetter(key), scope.ifindex)
    if key in ("iifname", "oifname", "iifkind", "oifkind"):
        return Expression(operator.itemgetter(key), name)
    if key == "protocol":
        return Expression(operator.itemgetter("ip_version"), _ether_type)
    if scope.family in ("ip", "ip6", "inet"):
        if key == "nfproto":
            return Expression(lambda view: _NFPROTO[view.packet.ip_version])
        if key == "length":
            return Expression(operator.itemgetter("length"))
    return Expression(operator.itemgetter(_META_NUMBERS.get(key, "unknown")))


@lru_cache(maxsize=256)
def _ct(key: str, direction: str | None) -> Expression:
    family, _, key = key.rpartition(" ")
    fields = _CT_ORIGINAL if direction == "original" else {} if direction else _CT_FIELDS
    get: Getter = operator.itemgetter(fields.get(key, "ct_unknown"))
    if family:
        # The kernel does not check this family against the packet's.
        return Expression(
            lambda view: get(view) if view["ip_version"] == _IP_VERSIONS[family] else None
        )
    return Expression(get, is_flags=key in ("state", "status"))


def _fib_type(flags: list[str]) -> Expression:
    which = "saddr" if "saddr" in flags else "daddr"
    device = next((flag for flag in flags if flag in ("iif", "oif")), None)

    def get(view: View) -> Value:
        kind = None if "mark" in flags else view.address_type(which)
        if not device or (kind == ADDRESS_TYPES["unicast"] and view["ip_version"] == 4):
            return kind
        if kind == ADDRESS_TYPES["local"] and isinstance(ifindex := view[device], int):
            own = view.facts.ask(facts.addresses_of, ifindex)
            return kind if view.address(which) in own else None
        return None

    return Expression(get)


def expression(source: Any, scope: Scope) -> Expression:
    ((kind, content),) = source.items()
    if kind == "payload" and "protocol" in content and "tunnel" not in content:
        return _payload(content["protocol"], content["field"])
    if kind == "meta":
        return _meta(content["key"], scope)
    if kind == "ct":
        return _ct(content["key"], content.get("dir"))
    if kind == "fib" and content["result"] == "type":
        return _fib_type(content["flags"])
    if kind in _ARITHMETIC:
        left, operand = expression(content[0], scope), number(content[1:])
        if kind == "&" and content[0] == MARK:
            return Expression(lambda view: view.mark(operand))
        if left.parse is number and (kind == "|" or len(content) == 2):
            return Expression(_computed(left.get, lambda value: _ARITHMETIC[kind](value, operand)))
    return _UNKNOWN


def lookup(key: Any, reference: Any, scope: Scope) -> Callable[[View], Lookup | None]:
    """None if the packet lacks a part of the key."""
    parts = [expression(each, scope) for each in key.get("concat", [key])]
    members = scope.set(reference, tuple(part.parse for part in parts))

    def look_up(view: View) -> Lookup | None:
        values = tuple(part.get(view) for part in parts)
        return None if ABSENT in values else members().look_up(values, view.case)

    return look_up


def _membership(look_up: Callable[[View], Lookup | None], wanted: bool) -> Test:
    def test(view: View) -> bool | None:
        if not (result := look_up(view)):
            return False
        return None if result.truth is None else result.truth == wanted

    return test


def _reverse_path(flags: list[str], wanted: bool) -> Test:
    def test(view: View) -> bool | None:
        exists = view.has_reverse_path(strict="iif" in flags, with_mark="mark" in flags)
        return None if exists is None else exists == wanted

    return test


def _as_its_type_has_it(value: int, wanted: int) -> bool | None:
    """Without an operator, it depends on the type whether all bits must be equal or any be set."""
    return value == wanted if (value == wanted) == bool(value & wanted) else None


_COMPARISONS: dict[str, Callable[[Any, Any], bool | None]] = {
    "==": fits,
    "!=": lambda value, wanted: not fits(value, wanted),
    "in": lambda value, wanted: bool(value & wanted),
    "!": lambda value, wanted: not value & wanted,
    **{"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
}


@dataclass(slots=True)
class _Comparison:
    """A closure would be five objects, and the garbage collector stops all threads for each."""

    get: Getter
    compare: Callable[[Any, Any], bool | None]
    wanted: Pattern

    def __call__(self, view: View) -> bool | None:
        value = self.get(view)
        return None if value is None else value is not ABSENT and self.compare(value, self.wanted)


def _comparison(op: str, left: Expression, right: Any) -> Test:
    wanted, compare = pattern(right, left.parse), _COMPARISONS[op]
    if op not in ("==", "!=") and not isinstance(wanted, int):
        raise ValueError(op)
    if op == "in" and not left.is_flags:
        compare = _as_its_type_has_it
    return _Comparison(left.get, compare, wanted)


def match(op: str, left: Any, right: Any, scope: Scope) -> Test:
    is_set = right.startswith("@") if isinstance(right, str) else False
    if is_set or (isinstance(right, dict) and "set" in right):
        return _membership(lookup(left, right, scope), {"==": True, "in": True, "!=": False}[op])
    if "concat" in left:
        return match(op, left, {"set": [right]}, scope)
    if (fib := left.get("fib")) and fib["result"] in ("oif", "check"):
        if "saddr" not in fib["flags"] or "oif" in fib["flags"]:
            raise ValueError(fib)
        exists = right if isinstance(right, bool) else {"0": False, 0: False}[right]
        return _reverse_path(fib["flags"], exists == {"==": True, "!=": False}[op])

    subject = expression(left, scope)
    try:
        return _comparison(op, subject, right)
    except NOT_UNDERSTOOD:
        # It still cannot match a packet that lacks the header.
        return lambda view: False if subject.get(view) is ABSENT else None
