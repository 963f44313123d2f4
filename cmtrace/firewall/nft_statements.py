"""The statements in nft's JSON, as the steps of a rule."""

from collections.abc import Iterator, Sequence
from socket import IPPROTO_TCP
from typing import Any

from cmtrace.firewall import nft_matches, xt_targets
from cmtrace.firewall.nat import destination, redirection
from cmtrace.firewall.nft_matches import HEADER_FIELDS, MARK
from cmtrace.firewall.nft_sets import NOT_UNDERSTOOD, Scope, number
from cmtrace.firewall.rules import (
    ALL_BITS,
    ANYTHING,
    CONTINUE,
    Counter,
    Nat,
    Rewrite,
    SetMark,
    Step,
    Verdict,
    VerdictMap,
    maybe,
)
from cmtrace.firewall.view import View

_VERDICTS = {"accept", "drop", "continue", "return", "jump", "goto"}
_WITHOUT_EFFECT = {"log", "notrack", "dup", "last", "ct helper", "ct timeout", "secmark", "reset"}
#: These depend on earlier packets or on sockets, and may end the rule.
_UNJUDGED = {"limit", "quota", "ct count", "meter", "set", "map", "flow", "tproxy"}
_IP_VERSIONS = {"ip": 4, "icmp": 4, "ip6": 6, "icmpv6": 6}


def _verdict(source: Any) -> Verdict:
    """None is an element that packets have added, or may have deleted."""
    ((kind, content),) = (source or {"unknown": None}).items()
    if kind not in _VERDICTS:
        return Verdict("unknown")
    return Verdict(kind, content["target"] if content else "")


def _verdict_map(key: Any, data: Any, scope: Scope) -> VerdictMap:
    look_up = nft_matches.lookup(key, data, scope)

    def choose(view: View) -> Sequence[Verdict]:
        if not (result := look_up(view)):
            return [CONTINUE]
        return [*dict.fromkeys(map(_verdict, result.found)), *[CONTINUE] * result.may_miss]

    return VerdictMap(choose)


def _new_mark(value: Any) -> SetMark:
    if value == MARK:
        return SetMark()
    if isinstance(value, int):
        return SetMark(keep=0, flip=value)
    ((op, (inner, operand)),) = value.items()
    keep, flip, _ = _new_mark(inner)
    bits = number(operand)
    return {
        "&": SetMark(keep & bits, flip & bits),
        "|": SetMark(keep & ~bits, flip | bits),
        "^": SetMark(keep, flip ^ bits),
    }[op]


def rewritten_fields(key: Any) -> tuple[str, ...]:
    """Of a View, by a statement that sets this."""
    if key == {"ct": {"key": "mark"}}:
        return ("ct_mark",)
    if not (part := key.get("payload")):
        return ()
    if "field" not in part:  # raw bits
        return tuple(set(HEADER_FIELDS.values()) - {"ip_version", "protocol"})
    known = part["field"] in HEADER_FIELDS and part["protocol"] != "ether"
    return (HEADER_FIELDS[part["field"]],) if known else ()


def _mangle(key: Any, value: Any) -> Iterator[Step]:
    if isinstance(value, dict) and value.keys() & {"map", "ct"}:
        yield maybe  # the rule ends if there is no such value
    if key == MARK:
        try:
            yield _new_mark(value)
        except NOT_UNDERSTOOD:
            yield SetMark(unknown=ALL_BITS)
    elif fields := rewritten_fields(key):
        yield Rewrite(fields)


def _constant(value: Any) -> str | None:
    if isinstance(value, dict) and "range" in value:
        return "-".join(map(str, value["range"]))
    if isinstance(value, dict) and "prefix" in value:
        return "{addr}/{len}".format(**value["prefix"])
    return str(value) if isinstance(value, str | int) else None


def _dnat(content: Any, scope: Scope) -> Iterator[Step]:
    address, port = content.get("addr"), content.get("port")
    look_up = None
    if isinstance(address, dict) and "map" in address:
        look_up = nft_matches.lookup(address["map"]["key"], address["map"]["data"], scope)
        yield lambda view: result.truth if (result := look_up(view)) else False

    def targets(view: View) -> Iterator[str]:
        result = look_up and look_up(view)
        for each in result.found if result else [address]:
            parts = each["concat"] if isinstance(each, dict) and "concat" in each else (each, port)
            yield destination(view, _constant(parts[0]), _constant(parts[1]))

    yield Nat(lambda view: [*targets(view)])


def _nat(kind: str, content: Any, scope: Scope) -> Iterator[Step]:
    if version := _IP_VERSIONS.get(content.get("family")):
        yield lambda view: view["ip_version"] == version
    if isinstance(port := content.get("port"), dict) and "map" in port:
        yield maybe
    if kind == "dnat":
        yield from _dnat(content, scope)
    elif kind == "redirect":
        yield redirection(_constant(port))
    else:
        if isinstance(content.get("addr"), dict):
            yield maybe
        yield Nat(takes_address=kind == "masquerade")


def _reject(answer: str | None) -> Iterator[Step]:
    """nft does not print the tests that the kind of answer implies."""
    if answer == "tcp reset":
        yield lambda view: view["protocol"] == IPPROTO_TCP
    elif version := _IP_VERSIONS.get(answer or ""):
        yield lambda view: view["ip_version"] == version
    yield Verdict("reject")


def _statement(kind: str, content: Any, scope: Scope) -> Iterator[Step]:
    if kind == "match":
        try:
            yield nft_matches.match(content["op"], content["left"], content["right"], scope)
        except NOT_UNDERSTOOD:
            yield maybe
    elif kind in _VERDICTS:
        yield _verdict({kind: content})
    elif kind == "counter":
        if isinstance(content, str):
            yield Counter(scope.counters[content])
        elif content and "packets" in content:
            yield Counter(content["packets"])
        else:
            yield maybe  # chosen by a map
    elif kind == "vmap":
        yield _verdict_map(content["key"], content["data"], scope)
    elif kind == "reject":
        yield from _reject(content and content.get("type"))
    elif kind == "mangle":
        yield from _mangle(content["key"], content["value"])
    elif kind in ("dnat", "redirect", "snat", "masquerade"):
        yield from _nat(kind, content or {}, scope)
    elif kind == "xt" and content["type"] == "target":
        yield from xt_targets.by_name(content["name"])
    elif kind == "xt":
        if content["type"] == "match" and content["name"] != "comment":
            yield maybe
    elif kind in _UNJUDGED:
        yield maybe
    elif kind not in _WITHOUT_EFFECT:
        yield from ANYTHING


def steps(statements: Sequence[Any], scope: Scope) -> tuple[Step, ...]:
    found: list[Step] = []
    for statement in statements:
        try:
            ((kind, content),) = statement.items()
            found += [*_statement(kind, content, scope)]
        except NOT_UNDERSTOOD:
            # It may be a match, with the verdict yet to come.
            if statement is not statements[-1]:
                found += [maybe, SetMark(unknown=ALL_BITS)]
            else:
                found += ANYTHING
    return tuple(found)
