"""Tests of events, of which the filters are made where no kernel applies them."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from ipaddress import ip_address
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, Literal

from cmtrace.events import Event, Lost, format_time
from cmtrace.model.containers import container_ids
from cmtrace.model.memo import Memo
from cmtrace.model.values import Network

Test = Callable[[Event], object]
End = Literal["local", "remote", "either"]


def select(events: list[Event], tests: Sequence[Test]) -> list[Event]:
    """The events that pass every test. A loss is never hidden."""
    for test in tests:
        events = [event for event in events if test(event) or type(event) is Lost]
    return events


def negated(test: Test) -> Test:
    return lambda event: not test(event)


def one_of(wanted: Iterable[object], *fields: str) -> Test:
    """Any of the fields has any of the values."""
    listed, values_of = frozenset(wanted), attrgetter(*fields)
    if len(fields) == 1:
        return lambda event: values_of(event) in listed
    return lambda event: not listed.isdisjoint(values_of(event))


def _at_end(end: End, part: str, listed: Callable[[Any], bool]) -> Test:
    """Tests an end's address or port, and what it is on the other side of NAT."""
    if end == "either":
        of_both = attrgetter(f"l{part}", f"r{part}", f"nat_{part}", f"snat_{part}")
        return lambda event: any(map(listed, of_both(event)))
    own, if_client, if_server = map(attrgetter, (end[0] + part, f"snat_{part}", f"nat_{part}"))
    if end == "remote":
        if_client, if_server = if_server, if_client
    return lambda event: (
        listed(own(event))
        or listed(if_client(event) if event.role == "client" else if_server(event))
    )


def port_in(ranges: Iterable[range], end: End) -> Test:
    ports = frozenset(chain.from_iterable(ranges))
    if end == "either":  # the commonest filter, so it makes no call
        return lambda e: (
            e.lport in ports or e.rport in ports or e.nat_port in ports or e.snat_port in ports
        )
    return _at_end(end, "port", ports.__contains__)


def address_in(networks: Sequence[Network], end: End) -> Test:
    def listed(text: str | None) -> bool:
        try:
            address = ip_address(text or "")
        except ValueError:
            return False
        return any(address in network for network in networks)

    return _at_end(end, "addr", Memo(listed).__getitem__)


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


class FirstLife:
    """A filter names what first has a number in the recording, not what gets the number later.
    Life 0 is older than its run, so it is never one of those."""

    def __init__(self, option: str, noun: str) -> None:
        self._option, self._noun = option, noun
        self._first: dict[tuple[str | None, int], int] = {}
        #: The number and time of the first event that was left out for that.
        self._left_out: tuple[int, str] | None = None

    def caveat(self) -> str | None:
        if not self._left_out:
            return None
        number, time = self._left_out
        return (
            f"{self._option} {number} shows the first {self._noun} that had the number: "
            f"for the next, add --since {time}"
        )

    def _is_first(self, event: Event, number: int, life: int) -> bool:
        if life in (self._first.setdefault((event.host, number), life), 0):
            return True
        self._left_out = self._left_out or (number, event.time)
        return False


class ProcessIn(FirstLife):
    def __init__(self, pids: Iterable[int], descendants: bool) -> None:
        super().__init__("--pid", "process")
        self._wanted, self._descendants = frozenset(pids), descendants

    def __call__(self, event: Event) -> bool:
        ancestors = event.ancestors if self._descendants else ()
        if event.pid not in self._wanted and self._wanted.isdisjoint(ancestors):
            return False
        line = zip((event.pid, *ancestors), chain(event.pid_lives, repeat(0)), strict=False)
        return any(pid in self._wanted and self._is_first(event, pid, life) for pid, life in line)


class NetnsIn(FirstLife):
    def __init__(self, numbers: Iterable[int]) -> None:
        super().__init__("--netns", "namespace")
        self._wanted = frozenset(numbers)

    def __call__(self, event: Event) -> bool:
        return event.netns in self._wanted and self._is_first(event, event.netns, event.netns_life)


def cgroup_in(roots: Sequence[str]) -> Test:
    starts = tuple(root.rstrip("/") + "/" for root in roots)
    return lambda event: event.cgroup and f"{event.cgroup}/".startswith(starts)


def container_in(prefixes: tuple[str, ...]) -> Test:
    """An event without an owner belongs to the containers in its namespace. Where a recording
    does not name them, they are those that have been seen there."""
    seen: set[tuple[str | None, int | None]] = set()

    @lru_cache(maxsize=4096)
    def listed(container: str | None, cgroup: str | None) -> bool:
        nested = container_ids(cgroup or "")
        return any(name.startswith(prefixes) for name in (container or "", *nested))

    def test(event: Event) -> bool:
        if listed(event.container, event.cgroup):
            seen.add((event.host, event.netns))
            return True
        if event.netns_containers is not None:
            return any(name.startswith(prefixes) for name in event.netns_containers)
        return event.comm is None and (event.host, event.netns) in seen

    return test
