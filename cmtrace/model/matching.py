"""Tests of events, of which the filters are made where no kernel applies them."""

from collections.abc import Callable, Iterable, Sequence
from ipaddress import ip_address
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, Literal

from cmtrace.events import Event, Lost, format_time
from cmtrace.model.containers import container_ids, is_full_id, units
from cmtrace.model.memo import Memo
from cmtrace.model.values import Network, TimeOfDay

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


def since(time_ns: int | TimeOfDay | None) -> Test:
    assert isinstance(time_ns, int), "the recording gives a time of day its date"
    first = format_time(time_ns)
    return lambda event: event.time >= first


def until(time_ns: int | TimeOfDay | None) -> Test:
    assert isinstance(time_ns, int), "the recording gives a time of day its date"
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
        own = event.pid or event.caller_pid
        if own not in self._wanted and self._wanted.isdisjoint(ancestors):
            return False
        line = zip((own, *ancestors), chain(event.pid_lives, repeat(0)), strict=False)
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


def unit_in(wanted: Iterable[str]) -> Test:
    """By the cgroup, which older recordings have too. A slice covers the units in it."""
    listed = frozenset(wanted)
    verdicts: Memo[str | None, bool] = Memo(lambda path: not listed.isdisjoint(units(path or "")))
    return lambda event: verdicts[event.cgroup]


def pod_in(wanted: Iterable[str]) -> Test:
    listed = frozenset(wanted)
    return lambda event: (
        event.pod and (event.pod in listed or f"{event.pod_namespace}/{event.pod}" in listed)
    )


class ContainerIn:
    """An event without an owner belongs to the containers in its namespace. Where a recording
    does not name them, they are those that have been seen there."""

    def __init__(self, wanted: Iterable[str], only_names: Iterable[str] = ()) -> None:
        """A word such as `db` may be a name or the start of an id. It is only a name if it is
        among `only_names`, or from when a container of that name is seen."""
        self._names = frozenset(wanted)
        self._starts = {each: each.lower() for each in self._names.difference(only_names)}
        self._used_as_id: set[str] = set()
        self._seen: set[tuple[str | None, int | None]] = set()
        self._verdicts: Memo[tuple[str | None, ...], bool] = Memo(self._judge)

    def __call__(self, event: Event) -> bool:
        if self._verdicts[event.cgroup, event.container_name, event.container]:
            if event.comm is not None:
                self._seen.add((event.host, event.netns))
            return True
        if event.netns_containers is not None:
            return self._verdicts[(None, *event.netns_containers)]
        return event.comm is None and (event.host, event.netns) in self._seen

    def caveat(self) -> str | None:
        if both := self._used_as_id - self._starts.keys():
            return (
                f"--container {min(both)} is a name, but first showed a container whose id starts "
                "so: give more of the id of the one that you mean"
            )
        return None

    def _judge(self, known_by: tuple[str | None, ...]) -> bool:
        """Takes a cgroup, and then names and ids."""
        cgroup, *words = known_by
        if named := self._names.intersection(words):
            if named & self._starts.keys() and not any(map(is_full_id, named)):
                self._starts = {
                    key: start for key, start in self._starts.items() if key not in named
                }
                self._verdicts.clear()
            return True
        ids = [*container_ids(cgroup or ""), *filter(is_full_id, filter(None, words))]
        found = {
            key for key, start in self._starts.items() for each in ids if each.startswith(start)
        }
        self._used_as_id |= found
        return bool(found)
