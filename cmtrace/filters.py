"""What the user asked to see. Different filters combine with AND, and one's values with OR."""

import os
from collections.abc import Callable, Iterable
from typing import Any, TypedDict, TypeVar

import msgspec

from cmtrace import values
from cmtrace.causes import CAUSES
from cmtrace.errors import BadValue
from cmtrace.events import DEFAULT_KINDS, KINDS, PROTOCOLS, TYPES
from cmtrace.values import Network

T = TypeVar("T")
#: One value, several, or a comma list as on the command line.
Given = str | int | os.PathLike[str] | Iterable[str | int] | None


class FilterOptions(TypedDict, total=False):
    """The filters under their command-line names."""

    pid: Given
    no_children: bool
    comm: Given
    uid: Given
    cgroup: Given
    container: Given
    netns: Given
    port: Given
    lport: Given
    rport: Given
    exclude_port: Given
    addr: Given
    laddr: Given
    raddr: Given
    ipv4: bool
    ipv6: bool
    proto: Given
    device: Given
    events: Given
    failed: bool
    problems: bool
    cause: Given
    exclude_cause: Given
    slow: str | float | None
    since: str | None
    until: str | None


class Filters(msgspec.Struct, frozen=True):
    """An empty tuple lets everything through."""

    pid: tuple[int, ...] = ()
    children: bool = True
    comm: tuple[bytes, ...] = ()
    uid: tuple[int, ...] = ()
    cgroup: tuple[str, ...] = ()
    container: tuple[str, ...] = ()
    netns: tuple[int, ...] = ()

    port: tuple[range, ...] = ()
    lport: tuple[range, ...] = ()
    rport: tuple[range, ...] = ()
    exclude_port: tuple[range, ...] = ()
    addr: tuple[Network, ...] = ()
    laddr: tuple[Network, ...] = ()
    raddr: tuple[Network, ...] = ()
    ip_version: int | None = None
    proto: tuple[str, ...] = ()
    device: tuple[str, ...] = ()

    events: tuple[str, ...] = DEFAULT_KINDS
    failed: bool = False
    problems: bool = False
    cause: tuple[str, ...] = ()
    exclude_cause: tuple[str, ...] = ()
    slow_ns: int | None = None

    since_ns: int | None = None
    until_ns: int | None = None

    def but(self, **changes: object) -> "Filters":
        return msgspec.structs.replace(self, **changes)


def _cause(text: str) -> str:
    return values.choice(text, CAUSES, "a cause")


def _kind(text: str) -> str:
    return values.choice(text, [*TYPES, "all"], "an event")


_LISTS: dict[str, Callable[[str], object]] = {
    "pid": values.pid,
    "comm": values.comm,
    "uid": values.uid,
    "cgroup": values.cgroup,
    "container": values.container,
    "netns": values.netns,
    **dict.fromkeys(("port", "lport", "rport", "exclude_port"), values.port_range),
    **dict.fromkeys(("addr", "laddr", "raddr"), values.network),
    "proto": lambda text: values.choice(text, PROTOCOLS, "a protocol"),
    "device": str,
    "events": _kind,
    "cause": _cause,
    "exclude_cause": _cause,
}
_SINGLES = {"slow": values.duration_ns, "since": values.instant_ns, "until": values.instant_ns}


def parse_option(name: str, parse: Callable[[str], T], given: object) -> T:
    try:
        return parse(str(given))
    except BadValue as error:
        raise BadValue(str(error), option=name) from None


def parse_list(name: str, parse: Callable[[str], T], given: Given) -> tuple[T, ...]:
    if given is None:
        return ()
    parsed = []
    for item in [given] if isinstance(given, str | int | os.PathLike) else given:
        words = [word.strip() for word in str(item).split(",")]
        if not all(words):
            raise BadValue(f"{item!r} has an empty value: give one, or a comma list", option=name)
        parsed += [parse_option(name, parse, word) for word in words]
    return tuple(dict.fromkeys(parsed))


def parse_filters(options: FilterOptions, default_kinds: Iterable[str] = DEFAULT_KINDS) -> Filters:
    given: dict[str, Any] = dict(options)
    for name in given:
        values.choice(name, FilterOptions.__annotations__, "a filter")

    parsed: dict[str, Any] = {
        name: parse_list(name, parse, given.get(name)) for name, parse in _LISTS.items()
    }
    for name, parse_single in _SINGLES.items():
        if given.get(name) is not None:
            parsed[f"{name}_ns"] = parse_option(name, parse_single, given[name])
    kinds = parsed["events"] or tuple(default_kinds)
    parsed["events"] = tuple(kind for kind in KINDS if kind in kinds or "all" in kinds)
    if bool(given.get("ipv4")) != bool(given.get("ipv6")):
        parsed["ip_version"] = 4 if given.get("ipv4") else 6
    if parsed["device"] and parsed["proto"] == ("tcp",):
        raise BadValue(f"{parsed['device'][0]!r} selects RDMA: leave out --proto tcp", "device")
    return Filters(
        children=not given.get("no_children"),
        failed=bool(given.get("failed")),
        problems=bool(given.get("problems")),
        **parsed,
    )
