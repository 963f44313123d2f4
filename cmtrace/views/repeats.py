"""Finds the events that only repeat an earlier one, and counts them."""

import re
from collections.abc import Hashable
from copy import copy
from operator import attrgetter

from cmtrace.events import NS_PER_S, Event, Lost, Reject
from cmtrace.model.matching import is_problem
from cmtrace.model.memo import Memo
from cmtrace.views import words

#: A count is due once its repeats have paused for twice as long as ever before, within these
#: bounds; or once they have gone on for _LONGEST_NS.
_LEAST_QUIET_NS, _QUIET_NS = NS_PER_S, 5 * NS_PER_S
_LONGEST_NS = 30 * NS_PER_S
#: After such a pause, a problem is shown in full again.
_FORGET_NS = 60 * NS_PER_S
#: Each success has figures of its own, so a few of a sort are shown before the rest are counted.
_SUCCESSES_SHOWN = 5
_MOST_SORTS = 4096

_alike_in = attrgetter(
    *("event", "host", "proto", "comm", "netns", *words.PLACE_FIELDS),
    *("role", "laddr", "raddr", "port", "nat_addr", "nat_port", "via", "device", "caller_comm"),
    *("ok", "errno", "cause", "harmless", "reject_reason", "drop_reason", "drop_netns", "rule"),
)
_FIGURES = re.compile(r"\d[\d.,]*(?:[KMGT]\b| (?:us|ms|s|min|h|bytes?)\b)?")
_WITHOUT_FIGURES: Memo[str | None, str] = Memo(lambda text: _FIGURES.sub("#", text or ""))


def sort_of(event: Event) -> Hashable:
    """Equal for events that differ only in time, pid, the client's port and their figures."""
    ports = None if event.role else (event.lport, event.rport)
    more = bool(getattr(event, "retries", 0)), getattr(event, "closed_by", None)
    peer, detail = (event.peer_comm, event.peer_cause), event.detail
    if type(event) is Reject:
        # Those of a flood are counted in the kernel, and lack what the others say of their client.
        peer, detail = (None, None), detail and detail.partition(";")[0]
    return _alike_in(event), ports, more, peer, _WITHOUT_FIGURES[detail]


def can_repeat(event: Event) -> bool:
    """A step makes sense only in its place among the others."""
    return type(event) is not Lost and event.event not in words.STEP_KINDS


class Run:
    """The events of one sort. `count` of them have not been shown."""

    def __init__(self, first: Event) -> None:
        self.last, self.last_ns = first, first.time_ns
        self.shown, self.longest_pause_ns = 1, 0
        self.start_count()

    def start_count(self) -> None:
        self.count = self.slowest_ns = self.began_ns = 0
        #: Of the counted events: their pids and ports, as far as to tell whether they differ.
        self.pids: set[int | None] = set()
        self.ports: set[tuple[int | None, int | None]] = set()

    def follow(self, event: Event) -> None:
        time_ns = event.time_ns
        self.longest_pause_ns = max(self.longest_pause_ns, time_ns - self.last_ns)
        self.last, self.last_ns = event, time_ns

    def add(self, event: Event) -> None:
        self.follow(event)
        self.began_ns = self.began_ns or self.last_ns
        self.count += event.count
        self.slowest_ns = max(self.slowest_ns, getattr(event, "handshake_ns", 0) or 0)
        if len(self.pids) < 2:
            self.pids.add(event.pid)
        if len(self.ports) < 2:
            self.ports.add((event.lport, event.rport))

    def is_due(self, now_ns: int) -> bool:
        patience_ns = min(max(2 * self.longest_pause_ns, _LEAST_QUIET_NS), _QUIET_NS)
        return now_ns - self.last_ns >= patience_ns or now_ns - self.began_ns >= _LONGEST_NS


class Repeats:
    """Each event is either to be shown, or in exactly one of the counts that this gives."""

    def __init__(self, of_successes: bool) -> None:
        self._of_successes = of_successes
        self._runs: dict[Hashable, Run] = {}

    def absorbs(self, event: Event) -> bool:
        """Whether it was counted, and so is not to be shown."""
        problem = is_problem(event)
        if not (can_repeat(event) and (problem or self._of_successes)):
            return False
        if not (run := self._runs.get(sort := sort_of(event))):
            if len(self._runs) < _MOST_SORTS:
                self._runs[sort] = Run(event)
            return False
        if not problem and run.shown < _SUCCESSES_SHOWN:
            run.follow(event)
            run.shown += 1
            return False
        run.add(event)
        return True

    def waiting(self) -> list[Run]:
        return [run for run in self._runs.values() if run.count]

    def due(self, now_ns: int) -> list[Run]:
        """The counts to show now. Each is given once."""
        due = []
        for sort, run in [*self._runs.items()]:
            if run.count and run.is_due(now_ns):
                due.append(copy(run))
                run.start_count()
            if now_ns - run.last_ns >= (_FORGET_NS if is_problem(run.last) else _QUIET_NS):
                del self._runs[sort]
        return sorted(due, key=lambda run: run.last.time)

    def rest(self) -> list[Run]:
        waiting, self._runs = self.waiting(), {}
        return sorted(waiting, key=lambda run: run.last.time)
