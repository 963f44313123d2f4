"""The outline of nftables' ruleset, from the kernel: what is in use, and whether it has changed.

Some versions of nft leave a chain's devices and a table's flags out of their JSON.
"""

import errno
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cmtrace.firewall.rules import politely
from cmtrace.host import modules, netlink
from cmtrace.host.netlink import attribute, attributes, each_attribute, text

FAMILIES = {"inet": 1, "ip": 2, "netdev": 5, "bridge": 7, "ip6": 10}
_GETTABLE, _GETCHAIN, _GETRULE, _GETGEN = (10 << 8 | message for message in (1, 4, 7, 16))
_GENERATION = 1
_TABLE_NAME, _TABLE_FLAGS, _DORMANT = 1, 2, 0x1
_TABLE, _HANDLE, _NAME, _HOOK, _POLICY, _USE, _TYPE, _COUNTERS = range(1, 9)
_HOOK_NUMBER, _PRIORITY, _DEVICE, _DEVICES, _DEVICE_PREFIX = 1, 2, 3, 4, 2
_EXPRESSIONS, _EXPRESSION_NAME, _EXPRESSION_DATA = 4, 1, 2
_HOOKS = ("prerouting", "input", "forward", "output", "postrouting", "ingress")
_NETDEV_HOOKS = ("ingress", "egress")
#: Where iptables-nft loads from in the network and transport headers: addresses, protocol, TTL,
#: fragment offset; ports, ICMP type and TCP flags.
_IPTABLES_OFFSETS = {1: {6, 7, 8, 9, 12, 16, 24}, 2: {0, 1, 2, 13}}
_IPTABLES_EXPRESSIONS = {"match", "target", "counter", "immediate", "meta", "bitwise", "limit"}
_IPTABLES_EXPRESSIONS |= {"log"}


class HookedChain(NamedTuple):
    table: str
    name: str
    handle: int
    hook: str
    priority: int
    type: str
    devices: tuple[str, ...]
    drops: bool
    has_rules: bool
    #: Whether its policy has a counter.
    counts: bool


def header(family: int) -> bytes:
    return bytes([family, 0, 0, 0])


def _number(content: bytes, signed: bool = False) -> int:
    return int.from_bytes(content, "big", signed=signed)


@cache
def _built_in() -> bool:
    """By the kernel's symbols, for a container that lacks the list of what is built in."""
    with Path("/proc/kallsyms").open("rb") as symbols:
        return any(line.endswith(b" nft_do_chain\n") for line in symbols)


def generation() -> int | None:
    """It rises with each change. None without nftables, whose module a question would load."""
    if not (modules.safe_to_use("nf_tables") or _built_in()):
        return None
    try:
        reply = netlink.get(netlink.NETFILTER, _GETGEN, header(0))
    except OSError as error:
        if error.errno not in (errno.EPROTONOSUPPORT, errno.EINVAL):
            raise
        return None
    return _number(attributes(reply, 4)[_GENERATION])


def _dump(kind: int, family: str, *filters: bytes) -> Iterator[dict[int, bytes]]:
    request = header(FAMILIES[family]) + b"".join(filters)
    messages = [*netlink.dump(netlink.NETFILTER, kind, request)]
    return (attributes(message, 4) for message in politely(messages))


def _devices(hook: dict[int, bytes]) -> tuple[str, ...]:
    """As patterns for fnmatch."""
    listed = [*each_attribute(hook.get(_DEVICES, b""))] or [(0, hook.get(_DEVICE, b""))]
    return tuple(
        re.sub(r"[*?[]", r"[\g<0>]", text(name)) + "*" * (kind == _DEVICE_PREFIX)
        for kind, name in listed
    )


def hooked_chains(family: str) -> Iterator[HookedChain]:
    awake = {
        table[_TABLE_NAME]
        for table in _dump(_GETTABLE, family)
        if not _number(table[_TABLE_FLAGS]) & _DORMANT
    }
    for chain in _dump(_GETCHAIN, family) if awake else ():
        if _HOOK in chain and chain[_TABLE] in awake:
            hook = attributes(chain[_HOOK])
            yield HookedChain(
                table=text(chain[_TABLE]),
                name=text(chain[_NAME]),
                handle=_number(chain[_HANDLE]),
                hook=(_NETDEV_HOOKS if family == "netdev" else _HOOKS)[_number(hook[_HOOK_NUMBER])],
                priority=_number(hook[_PRIORITY], signed=True),
                type=text(chain[_TYPE]),
                devices=_devices(hook),
                drops=not _number(chain[_POLICY]),
                has_rules=_number(chain[_USE]) > 0,
                counts=_COUNTERS in chain,
            )


def _iptables_would_write(expression: bytes) -> bool:
    found = attributes(expression)
    name, data = text(found[_EXPRESSION_NAME]), found.get(_EXPRESSION_DATA, b"")
    if name in _IPTABLES_EXPRESSIONS:
        return True
    _, second, third = (attributes(data).get(number, b"") for number in (1, 2, 3))
    if name == "payload":
        return _number(third) in _IPTABLES_OFFSETS.get(_number(second), ())
    # It tests anything for equality, but only ports and TTLs for their order.
    is_short = all(len(value) <= 2 for value in attributes(third).values())
    return (name == "cmp" and _number(second) <= 1) or (name in ("cmp", "range") and is_short)


def written_by_iptables(family: str, table: str) -> bool:
    """nft can write a table that looks like one of iptables', which iptables-save misprints."""
    would_write = cache(_iptables_would_write)
    for rule in _dump(_GETRULE, family, attribute(_TABLE, f"{table}\0".encode())):
        expressions = rule.get(_EXPRESSIONS, b"")
        if b"counter\0" not in expressions:
            return False
        if not all(would_write(each) for _, each in each_attribute(expressions)):
            return False
    return True
