"""The filters in Python, for events that no kernel has filtered. bpf/filters.h is the twin."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from ipaddress import ip_address

from cmtrace.events import KINDS, Connect, Event, Lost, format_time
from cmtrace.filters import Filters
from cmtrace.text import decode_name
from cmtrace.values import Network

Test = Callable[[Event], object]


def select(events: list[Event], tests: Sequence[Test]) -> list[Event]:
    """The events that pass every test. A loss is never hidden."""
    for test in tests:
        events = [event for event in events if test(event) or type(event) is Lost]
    return events


def all_tests(filters: Filters) -> list[Test]:
    groups = (kind_tests, time_tests, outcome_tests, cause_tests, owner_tests, place_tests)
    return [test for group in groups for test in group(filters)]


def kind_tests(filters: Filters) -> Iterator[Test]:
    if set(filters.events) != set(KINDS):
        yield lambda event: event.event in filters.events


def time_tests(filters: Filters) -> Iterator[Test]:
    if filters.since_ns is not None:
        since = format_time(filters.since_ns)
        yield lambda event: event.time >= since
    if filters.until_ns is not None:
        until = format_time(filters.until_ns)
        yield lambda event: event.time <= until


def outcome_tests(filters: Filters) -> Iterator[Test]:
    if filters.failed:
        yield lambda event: not event.ok
    if filters.problems:
        yield lambda event: not event.ok or event.cause or getattr(event, "retries", 0)
    if slow_ns := filters.slow_ns:
        yield lambda event: isinstance(event, Connect) and (event.handshake_ns or 0) >= slow_ns


def cause_tests(filters: Filters) -> Iterator[Test]:
    if filters.cause:
        yield lambda event: event.cause in filters.cause
    if filters.exclude_cause:
        yield lambda event: event.cause not in filters.exclude_cause


def within_cgroup(path: str, roots: Sequence[str]) -> bool:
    return any(f"{path}/".startswith(root.rstrip("/") + "/") for root in roots)


def owner_tests(filters: Filters) -> Iterator[Test]:
    if pids := set(filters.pid):
        yield lambda e: e.pid in pids or (filters.children and not pids.isdisjoint(e.ancestors))
    if names := {decode_name(name) for name in filters.comm}:
        yield lambda event: event.comm in names
    if filters.uid:
        yield lambda event: event.uid in filters.uid
    if filters.cgroup:
        yield lambda event: event.cgroup and within_cgroup(event.cgroup, filters.cgroup)
    if filters.container:
        yield _container_test(filters.container)


def _container_test(prefixes: tuple[str, ...]) -> Test:
    namespaces: set[tuple[str | None, int | None]] = set()

    def test(event: Event) -> bool:
        if event.container and event.container.startswith(prefixes):
            namespaces.add((event.host, event.netns))
            return True
        return event.comm is None and (event.host, event.netns) in namespaces

    return test


def _port_test(ranges: Sequence[range]) -> Callable[[int | None], bool]:
    return frozenset(port for ports in ranges for port in ports).__contains__


def _address_test(networks: Sequence[Network]) -> Callable[[str | None], bool]:
    @lru_cache(maxsize=4096)
    def listed(text: str | None) -> bool:
        try:
            address = ip_address(text or "")
        except ValueError:
            return False
        return any(address in network for network in networks)

    return listed


def _ip_version(event: Event) -> int | None:
    address = event.laddr or event.raddr
    return None if address is None else 6 if ":" in address else 4


def place_tests(filters: Filters) -> Iterator[Test]:
    if filters.proto:
        yield lambda event: event.proto in filters.proto
    if filters.device:
        yield lambda event: event.device in filters.device or event.netdev in filters.device
    if filters.netns:
        yield lambda event: event.netns in filters.netns
    if filters.ip_version:
        yield lambda event: _ip_version(event) == filters.ip_version
    if filters.port:
        port = _port_test(filters.port)
        yield lambda event: port(event.lport) or port(event.rport)
    if filters.exclude_port:
        excluded = _port_test(filters.exclude_port)
        yield lambda event: not (excluded(event.lport) or excluded(event.rport))
    if filters.lport:
        lport = _port_test(filters.lport)
        yield lambda event: lport(event.lport)
    if filters.rport:
        rport = _port_test(filters.rport)
        yield lambda event: rport(event.rport)
    if filters.addr:
        addr = _address_test(filters.addr)
        yield lambda event: addr(event.laddr) or addr(event.raddr)
    if filters.laddr:
        laddr = _address_test(filters.laddr)
        yield lambda event: laddr(event.laddr)
    if filters.raddr:
        raddr = _address_test(filters.raddr)
        yield lambda event: raddr(event.raddr)
