"""Tests of events, of which the filters are made where no kernel applies them."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from ipaddress import ip_address
from operator import attrgetter

from cmtrace.events import Event, Lost, format_time
from cmtrace.model.values import Network

Test = Callable[[Event], object]


def select(events: list[Event], tests: Sequence[Test]) -> list[Event]:
    """The events that pass every test. A loss is never hidden."""
    for test in tests:
        events = [event for event in events if test(event) or type(event) is Lost]
    return events


def negated(test: Test) -> Test:
    return lambda event: not test(event)


def _in_any(fields: Sequence[str], listed: Callable[..., object]) -> Test:
    values_of = attrgetter(*fields)
    if len(fields) == 1:
        return lambda event: listed(values_of(event))
    return lambda event: any(map(listed, values_of(event)))


def one_of(wanted: Iterable[object], *fields: str) -> Test:
    """Any of the fields has any of the values."""
    return _in_any(fields, frozenset(wanted).__contains__)


def port_in(ranges: Iterable[range], *fields: str) -> Test:
    return one_of((port for ports in ranges for port in ports), *fields)


def address_in(networks: Sequence[Network], *fields: str) -> Test:
    @lru_cache(maxsize=4096)
    def listed(text: str | None) -> bool:
        try:
            address = ip_address(text or "")
        except ValueError:
            return False
        return any(address in network for network in networks)

    return _in_any(fields, listed)


def ip_version(event: Event) -> int | None:
    address = event.laddr or event.raddr
    return None if address is None else 6 if ":" in address else 4


def is_problem(event: Event) -> object:
    return not event.ok or event.cause or getattr(event, "retries", 0)


def handshake_of_at_least(ns: int) -> Test:
    return lambda event: (getattr(event, "handshake_ns", 0) or 0) >= ns


def since(time_ns: int) -> Test:
    first = format_time(time_ns)
    return lambda event: event.time >= first


def until(time_ns: int) -> Test:
    last = format_time(time_ns)
    return lambda event: event.time <= last


def process_in(pids: Iterable[int], descendants: bool) -> Test:
    wanted = set(pids)
    return lambda e: e.pid in wanted or (descendants and not wanted.isdisjoint(e.ancestors))


def cgroup_in(roots: Sequence[str]) -> Test:
    starts = tuple(root.rstrip("/") + "/" for root in roots)
    return lambda event: event.cgroup and f"{event.cgroup}/".startswith(starts)


def container_in(prefixes: tuple[str, ...]) -> Test:
    """An event without an owner belongs to the container that was seen in its namespace."""
    namespaces: set[tuple[str | None, int | None]] = set()

    def test(event: Event) -> bool:
        if event.container and event.container.startswith(prefixes):
            namespaces.add((event.host, event.netns))
            return True
        return event.comm is None and (event.host, event.netns) in namespaces

    return test
