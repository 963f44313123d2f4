"""What the user asked to see. Different filters combine with AND, and one's values with OR.

The command line, the API, recordings and the kernel's maps all follow the one table here.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NamedTuple, TypedDict, get_args

import msgspec

from cmtrace.causes import CAUSES
from cmtrace.errors import BadValue
from cmtrace.events import DEFAULT_KINDS, KINDS, PROTOCOLS, TYPES
from cmtrace.model import matching, values
from cmtrace.model.matching import Test, address_in, negated, one_of, port_in
from cmtrace.model.text import decode_name
from cmtrace.model.values import Given, Network, TimeOfDay, parse_list, parse_option

#: In the order of testing: those that learn from what they see come early. In a live trace each
#: tracer applies its own filters, TCP's in the kernel; only those of the group "decoded" wait
#: until the events are made.
Group = Literal["time", "owner", "address", "kind", "outcome", "decoded"]


class FilterOptions(TypedDict, total=False):
    """The filters as the API takes them."""

    pid: Given
    no_children: bool
    comm: Given
    uid: Given
    cgroup: Given
    container: Given
    pod: Given
    unit: Given
    exclude_comm: Given
    netns: Given
    port: Given
    lport: Given
    rport: Given
    exclude_port: Given
    addr: Given
    laddr: Given
    raddr: Given
    exclude_addr: Given
    ipv4: bool
    ipv6: bool
    proto: Given
    device: Given
    events: Given
    failed: bool
    problems: bool
    cause: Given
    exclude_cause: Given
    errno: Given
    harmless: bool | None
    slow: str | float | None
    since: str | None
    until: str | None


class Filters(msgspec.Struct, frozen=True):
    """The filters as parsed, and as a recording's header has them. A default lets all through."""

    pid: tuple[int, ...] = ()
    children: bool = True
    comm: tuple[bytes, ...] = ()
    uid: tuple[int, ...] = ()
    cgroup: tuple[str, ...] = ()
    container: tuple[str, ...] = ()
    pod: tuple[str, ...] = ()
    unit: tuple[str, ...] = ()
    exclude_comm: tuple[bytes, ...] = ()
    netns: tuple[int, ...] = ()

    port: tuple[range, ...] = ()
    lport: tuple[range, ...] = ()
    rport: tuple[range, ...] = ()
    exclude_port: tuple[range, ...] = ()
    addr: tuple[Network, ...] = ()
    laddr: tuple[Network, ...] = ()
    raddr: tuple[Network, ...] = ()
    exclude_addr: tuple[Network, ...] = ()
    ip_version: int | None = None
    proto: tuple[str, ...] = ()
    device: tuple[str, ...] = ()

    events: tuple[str, ...] = KINDS
    failed: bool = False
    problems: bool = False
    cause: tuple[str, ...] = ()
    exclude_cause: tuple[str, ...] = ()
    errno: tuple[str, ...] = ()
    #: None leaves it to the view.
    harmless: bool | None = None
    slow_ns: int | None = None

    #: A time of day becomes a number once the recording has shown its day.
    since_ns: int | TimeOfDay | None = None
    until_ns: int | TimeOfDay | None = None

    def but(self, **changes: object) -> Filters:
        return msgspec.structs.replace(self, **changes)

    def without(self, *groups: Group) -> Filters:
        fields = [row.field for row in FILTERS if row.group in groups]
        return self.but(**{field: getattr(_EVERYTHING, field) for field in fields})

    def tests(self, *groups: Group) -> list[Test]:
        """For those in use, of these groups or of all."""
        return [
            row.test(self)
            for group in groups or get_args(Group)
            for row in FILTERS
            if row.group == group
            and row.test
            and getattr(self, row.field) != getattr(_EVERYTHING, row.field)
        ]


class Filter(NamedTuple):
    #: As click takes them. The last gives the name.
    options: str
    group: Group
    help: str
    #: Makes the test of an event.
    test: Callable[[Filters], Test] | None
    #: A flag has neither of these.
    metavar: str | None = None
    parse: Callable[[str], object] | None = None
    #: What the shell offers.
    words: Iterable[str] = ()
    #: Its field of Filters, if that has another name. Such a filter takes one value, not a list.
    stored_as: str | None = None

    @property
    def name(self) -> str:
        return self.options.split()[-1].split("/")[0].lstrip("-").replace("-", "_")

    @property
    def field(self) -> str:
        return self.stored_as or self.name


_EVERYTHING = Filters()
_cause = partial(values.choice, choices=CAUSES, noun="a cause")
_kind = partial(values.choice, choices=[*TYPES, "all"], noun="an event")
_protocol = partial(values.choice, choices=PROTOCOLS, noun="a protocol")
_COMMON_ERRNOS = ("ECONNREFUSED", "ECONNRESET", "ETIMEDOUT", "EHOSTUNREACH", "ENETUNREACH", "EPIPE")

# fmt: off
FILTERS = [
    Filter("-p --pid", "owner", "These processes, with their threads and descendants.",
           lambda f: matching.ProcessIn(f.pid, f.children), "PID", values.pid),
    Filter("--no-children", "owner", "Leave out the descendants of --pid or the command.",
           None, stored_as="children"),
    Filter("--comm", "owner", "Processes of this name, or a kernel module.",
           lambda f: one_of(map(decode_name, f.comm), "comm", "caller_comm"), "NAME", values.comm),
    Filter("--exclude-comm", "owner", "Not the processes of this name.",
           lambda f: negated(one_of(map(decode_name, f.exclude_comm), "comm")), "NAME",
           values.comm),
    Filter("--uid", "owner", "Processes of this user.",
           lambda f: one_of(f.uid, "uid"), "USER", values.uid),
    Filter("--cgroup", "owner", "This cgroup and those below it.",
           lambda f: matching.cgroup_in(f.cgroup), "PATH", values.cgroup),
    Filter("--container", "owner", "This container, by its name or the start of its id.",
           lambda f: matching.ContainerIn(f.container), "NAME|ID", values.container),
    Filter("--pod", "owner", "This Kubernetes pod.",
           lambda f: matching.pod_in(f.pod), "[NAMESPACE/]NAME", values.pod),
    Filter("--unit", "owner", "This systemd unit; nginx means nginx.service.",
           lambda f: matching.unit_in(f.unit), "UNIT", values.unit),

    Filter("--netns", "address", "This network namespace.",
           lambda f: matching.NetnsIn(f.netns), "NAME|PATH|INODE", values.netns),
    Filter("-P --port", "address", "At either end, before or after NAT: 80,https,9000-9010.",
           lambda f: port_in(f.port, "either"), "PORT", values.port_range),
    Filter("--lport", "address", "The local port, before or after NAT.",
           lambda f: port_in(f.lport, "local"), "PORT", values.port_range),
    Filter("--rport", "address", "The remote port, before or after NAT.",
           lambda f: port_in(f.rport, "remote"), "PORT", values.port_range),
    Filter("--exclude-port", "address", "Not this port, at either end, before or after NAT.",
           lambda f: negated(port_in(f.exclude_port, "either")), "PORT", values.port_range),
    Filter("--addr", "address", "An address or network, at either end, before or after NAT.",
           lambda f: address_in(f.addr, "either"), "CIDR", values.network),
    Filter("--laddr", "address", "The local address, before or after NAT.",
           lambda f: address_in(f.laddr, "local"), "CIDR", values.network),
    Filter("--raddr", "address", "The remote address, before or after NAT.",
           lambda f: address_in(f.raddr, "remote"), "CIDR", values.network),
    Filter("--exclude-addr", "address", "Not this address, at either end, before or after NAT.",
           lambda f: negated(address_in(f.exclude_addr, "either")), "CIDR", values.network),
    Filter("-4 ipv4", "address", "IPv4 only.",
           lambda f: lambda e: matching.ip_version(e) == f.ip_version, stored_as="ip_version"),
    Filter("-6 ipv6", "address", "IPv6 only.", None, stored_as="ip_version"),
    Filter("--proto", "address", "This protocol only.",
           lambda f: one_of(f.proto, "proto"), "|".join(PROTOCOLS), _protocol, PROTOCOLS),
    Filter("--device", "address", "An RDMA device, or its interface.",
           lambda f: one_of(f.device, "device", "netdev"), "NAME", str),

    Filter("--events", "kind", f"Of {', '.join(KINDS)}; or all.",
           lambda f: one_of(f.events, "event"), "KIND", _kind, (*KINDS, "all")),
    Filter("--failed", "outcome", "Failures only.", lambda f: lambda event: not event.ok),
    Filter("--problems", "outcome", "What failed, was retried or has a cause.",
           lambda f: matching.is_problem),
    Filter("--cause", "decoded", "This cause; `cmtrace explain` lists them.",
           lambda f: one_of(f.cause, "cause"), "CAUSE", _cause, CAUSES),
    Filter("--exclude-cause", "decoded", "Not this cause.",
           lambda f: negated(one_of(f.exclude_cause, "cause")), "CAUSE", _cause, CAUSES),
    Filter("--errno", "decoded", "This error, by name or number: ECONNRESET,110.",
           lambda f: one_of(f.errno, "errno"), "ERRNO", values.errno_name, _COMMON_ERRNOS),
    # The source leaves them out, and counts them: see api.Events.
    Filter("--harmless/--no-harmless", "decoded",
           "Show or hide the failures that need nobody, such as a health check's reset.", None),
    Filter("--slow", "outcome", "Handshakes of at least this, such as 500ms.",
           lambda f: matching.handshake_of_at_least(f.slow_ns or 0), "TIME", values.duration_ns,
           stored_as="slow_ns"),

    Filter("--since", "time", "From 14:02:11, '2026-03-01 14:02', or 10m ago.",
           lambda f: matching.since(f.since_ns), "WHEN", values.instant_or_time_of_day,
           stored_as="since_ns"),
    Filter("--until", "time", "Up to this time.",
           lambda f: matching.until(f.until_ns), "WHEN", values.instant_or_time_of_day,
           stored_as="until_ns"),
]
# fmt: on
#: The filters that mean nothing for a list of sockets.
FOR_EVENTS_ONLY = ("events", "slow", "harmless", "errno")


def parse_filters(options: FilterOptions, default_kinds: Iterable[str] = DEFAULT_KINDS) -> Filters:
    given: dict[str, Any] = dict(options)
    for name in given:
        values.choice(name, [row.name for row in FILTERS], "a filter")

    parsed: dict[str, Any] = {}
    for row in FILTERS:
        value = given.get(row.name)
        if "/" in row.options:  # a flag with an opposite, which may be left undecided
            parsed[row.name] = None if value is None else bool(value)
        elif not row.parse:
            parsed[row.name] = bool(value)
        elif not row.stored_as:
            parsed[row.name] = parse_list(row.name, row.parse, value)
        elif value is not None:
            parsed[row.field] = parse_option(row.name, row.parse, value)

    kinds = parsed["events"] or tuple(default_kinds)
    parsed["events"] = tuple(kind for kind in KINDS if kind in kinds or "all" in kinds)
    parsed["children"] = not parsed.pop("no_children")
    if (ipv4 := parsed.pop("ipv4")) != parsed.pop("ipv6"):
        parsed["ip_version"] = 4 if ipv4 else 6
    if parsed["device"] and parsed["proto"] == ("tcp",):
        raise BadValue(f"{parsed['device'][0]!r} selects RDMA: leave out --proto tcp", "device")
    return Filters(**parsed)
