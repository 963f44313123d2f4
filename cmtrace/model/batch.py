"""What a source hands to a view: events one by one, or as the kernel has counted them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import msgspec

from cmtrace.events import Accept, Connect, Event
from cmtrace.model.buckets import bucket_of
from cmtrace.model.matching import Test, select

#: For metrics: the `port` and the `raddr` of events whose own the kernel had no room to count by.
OTHER_PORT, OTHER_CLIENT = -1, "ffff:ffff::"


class Timing(NamedTuple):
    """Durations of one phase that fell in one bucket, for events like `event`."""

    event: Event
    phase: str
    bucket_ns: int
    samples: int
    sum_ns: int
    max_ns: int
    other: bool = False


class Batch(msgspec.Struct):
    """A counted event has a `count`, no durations, and only the fields that were asked for."""

    events: list[Event] = []
    #: Counted events for which the kernel's table had no room. They have only their outcome.
    other: list[Event] = []
    #: The durations of counted events.
    counted_timings: list[Timing] = []
    #: Set on the last batch of each --interval, to the time at which the interval ended.
    interval_end: str | None = None

    def select(self, tests: Sequence[Test]) -> Batch:
        """The part that passes the tests."""
        if not tests:
            return self
        timings = [each for each in self.counted_timings if all(t(each.event) for t in tests)]
        events, other = select(self.events, tests), select(self.other, tests)
        return Batch(events, other, timings, self.interval_end)

    def timings(self) -> Iterator[Timing]:
        yield from self.counted_timings
        for event in self.events:
            for phase, ns in durations(event).items():
                yield Timing(event, phase, bucket_of(ns), 1, ns, ns)


def durations(event: Event) -> dict[str, int]:
    """Every time of a set-up or a disconnect that an event holds, by phase."""
    if isinstance(event, Accept):
        times = {"accept_queue": event.queue_ns}
    elif isinstance(event, Connect):
        times = {"handshake": event.handshake_ns, "setup": event.setup_ns}
        times["runqueue"] = event.runqueue_ns
    else:
        return {} if event.disconnect_ns is None else {"disconnect": event.disconnect_ns}
    times |= {"create_qp": event.create_qp_ns, "modify_qp": event.modify_qp_ns}
    return (event.phases_ns or {}) | {name: ns for name, ns in times.items() if ns is not None}


class Health(NamedTuple):
    #: Events that passed the filters and found the ring full.
    lost: int = 0
    #: Entries that a full map refused.
    untracked: int = 0
    #: Runs of a program that the kernel skipped.
    missed: int = 0
    #: Connects of which this host may have dropped a packet without a record of it.
    lost_evidence: int = 0


class Backlog(NamedTuple):
    """A listener's accept queue, now."""

    address: str | None
    port: int
    comm: str | None
    pid: int | None
    depth: int
    limit: int
    #: The requests that a full queue has turned away since the trace began.
    drops: int
    #: An event with the listener's owner and namespace, for their other fields.
    listener: Event | None = None
    #: False if the figures are old ones, as its namespace could not be entered.
    readable: bool = True


class View(Protocol):
    def add(self, batch: Batch) -> None:
        """A live source calls this several times a second, even with nothing to add."""

    def dump(self) -> None:
        """The control socket's `dump`: writes out what is held."""
        return

    def finish(self) -> None:
        """The run has ended, and all its events have been added."""
        return

    def abandon(self) -> None:
        """The run has ended in an error."""
        return
