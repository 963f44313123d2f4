"""The targets of iptables, as the steps of a rule."""

import re
from collections.abc import Mapping, Sequence

from cmtrace.firewall.nat import destination, redirection
from cmtrace.firewall.rules import ALL_BITS, ANYTHING, Nat, Rewrite, SetMark, Step, Verdict

#: The fields of a View that each may change.
REWRITES = {
    **dict.fromkeys(("TTL", "HL"), ("ttl",)),
    **dict.fromkeys(("TOS", "DSCP"), ("tos",)),
    **dict.fromkeys(("SNPT", "DNPT"), ("saddr", "daddr")),
    "ECN": ("tos", "tcp_flags"),
    "CONNMARK": ("ct_mark",),
}
_WITHOUT_EFFECT = (
    *("AUDIT", "CHECKSUM", "CLASSIFY", "CONNSECMARK", "CT", "IDLETIMER", "LED", "LOG", "NFLOG"),
    *("NOTRACK", "RATEEST", "SECMARK", "SET", "TCPMSS", "TCPOPTSTRIP", "TEE", "TRACE"),
)
_ANY_MARK = SetMark(unknown=ALL_BITS)
_STEPS: dict[str, tuple[Step, ...]] = {
    **{name: (Verdict(name.lower()),) for name in ("ACCEPT", "DROP", "REJECT", "RETURN")},
    **{name: (Rewrite(fields),) for name, fields in REWRITES.items()},
    **dict.fromkeys(_WITHOUT_EFFECT, ()),
    **dict.fromkeys(("MARK", "HMARK"), (_ANY_MARK,)),
    **dict.fromkeys(("SNAT", "DNAT", "NETMAP"), (Nat(),)),
    **dict.fromkeys(("MASQUERADE", "REDIRECT"), (Nat(takes_address=True),)),
    "CONNMARK": (_ANY_MARK, Rewrite(("ct_mark",))),
}
_DESTINATION = re.compile(r"(?:\[(.*)\]|([^:]*)|(.*:.*:.*))(?::([\d/-]+))?")


def by_name(target: str) -> tuple[Step, ...]:
    """All that it may do, whatever its options."""
    return _STEPS.get(target, ANYTHING)


def masked(text: str) -> tuple[int, int]:
    """A value and its mask, from such as `0x4000/0x4000`."""
    value, _, mask = text.partition("/")
    return int(value, 0), int(mask, 0) if mask else ALL_BITS


def steps(target: str, options: Mapping[str, Sequence[str]]) -> tuple[Step, ...]:
    values = {name: arguments[0] for name, arguments in options.items() if arguments}
    if target == "MARK" and "--set-xmark" in values:
        value, mask = masked(values["--set-xmark"])
        return (SetMark(keep=~mask & ALL_BITS, flip=value),)
    if target == "CONNMARK" and "--restore-mark" not in options:
        return (Rewrite(("ct_mark",)),)
    if target == "CONNMARK" and options.keys() == {"--restore-mark", "--nfmask", "--ctmask"}:
        return (SetMark(unknown=int(values["--nfmask"], 0) | int(values["--ctmask"], 0)),)
    if target == "DNAT" and (to := _DESTINATION.fullmatch(values.get("--to-destination", ""))):
        return (Nat(lambda view: [destination(view, to[1] or to[2] or to[3], to[4])]),)
    if target == "NETMAP":
        return (Nat(lambda view: [destination(view, values.get("--to"), None)]),)
    if target == "REDIRECT":
        return (redirection(values.get("--to-ports")),)
    return by_name(target)
