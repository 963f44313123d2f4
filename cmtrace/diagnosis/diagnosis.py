"""The view that takes a run's events and open sockets, and ends with a report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cmtrace.diagnosis import headroom
from cmtrace.diagnosis.faults import MOST_NAMED
from cmtrace.diagnosis.grouping import Faults
from cmtrace.diagnosis.problem import Problem
from cmtrace.diagnosis.ranking import ranked
from cmtrace.diagnosis.troubles import Troubles
from cmtrace.diagnosis.wording import problem_of
from cmtrace.events import Event, Lost, Socket, parse_time
from cmtrace.model.batch import Batch, View
from cmtrace.model.matching import is_problem
from cmtrace.model.problems import needs_attention
from cmtrace.model.text import plural


class Look(NamedTuple):
    """What a live host shows as the run ends."""

    sockets: Sequence[Socket]
    warnings: Sequence[Problem]
    #: What went unseen on this host, in a few words each.
    unseen: Sequence[str]
    lasted_ns: int


class Report(NamedTuple):
    problems: list[Problem]
    lasted_ns: int
    open_sockets: int
    #: Whether any connection was tried or taken.
    had_connections: bool
    #: The events of each sort, and the programs that made them.
    harmless: Counter[str]
    harmless_by: dict[str, set[str]]
    unseen: list[str]


class Diagnosis(View):
    def __init__(
        self,
        conclude: Callable[[Report], None],
        look: Callable[[], Look] | None = None,
        counts_harmless: bool = False,
    ) -> None:
        """A recording has no `look`. With `counts_harmless`, no failure is let off."""
        self._conclude, self._look, self._counts_harmless = conclude, look, counts_harmless
        self._faults = Faults()
        self._troubles = Troubles(self._faults.add)
        self._harmless: Counter[str] = Counter()
        self._harmless_by: defaultdict[str, set[str]] = defaultdict(set)
        self._hosts: set[str | None] = set()
        #: Each host's latest list of sockets: its time, how many are open, and its listeners.
        self._listed_at: dict[str | None, str] = {}
        self._open: Counter[str | None] = Counter()
        self._listeners: dict[str | None, list[Socket]] = {}
        self._first_time = self._last_time = ""
        self._lost = 0
        self._had_connections = self._has_unjudged = False

    def add(self, batch: Batch) -> None:
        if not (events := batch.events):
            return
        self._first_time = self._first_time or events[0].time
        self._last_time = max(self._last_time, events[-1].time)
        self._hosts.update({event.host for event in events})
        self._had_connections = self._had_connections or any(
            event.event in ("connect", "accept") for event in events
        )
        for event in events:
            if type(event) is Socket:
                self._count_open(event)
            if is_problem(event):
                self._take(event)

    def finish(self) -> None:
        first, last = self._first_time, self._last_time
        look = self._look() if self._look else self._look_at_recordings(first, last)
        self.add(Batch([*look.sockets]))
        self._troubles.finish()
        hosts = len(self._hosts - {None}) > 1
        problems = [problem_of(*each, hosts) for each in ranked(self._faults.all())]
        listeners = [row for rows in self._listeners.values() for row in rows]
        problems += _new_warnings([*headroom.of_queues(listeners), *look.warnings], problems)
        lost = [f"{plural(self._lost, 'event')} that found no room"] * bool(self._lost)
        self._conclude(
            Report(
                problems,
                look.lasted_ns,
                self._open.total(),
                self._had_connections,
                self._harmless,
                self._harmless_by,
                [*lost, *look.unseen],
            )
        )

    def _look_at_recordings(self, first: str, last: str) -> Look:
        unseen = ["what the recorder's filters hid", "limits that were nearly reached"]
        unseen += [
            "which failures were harmless, as an old release recorded them"
        ] * self._has_unjudged
        return Look((), (), unseen, parse_time(last) - parse_time(first) if first else 0)

    def _count_open(self, row: Socket) -> None:
        if self._listed_at.get(row.host) != row.time:
            self._listed_at[row.host], self._open[row.host] = row.time, 0
            self._listeners[row.host] = []
        self._open[row.host] += row.state != "TIME_WAIT"
        if row.queued:
            self._listeners[row.host].append(row)

    def _take(self, event: Event) -> None:
        if type(event) is Lost:
            self._lost += event.count
            return
        if event.harmless and self._counts_harmless:
            event = event.__copy__()  # type: ignore[attr-defined]
            event.harmless = None
        if event.harmless:
            self._let_off(event, event.harmless)
        elif needs_attention(event) or _is_syn_held_up(event):
            self._has_unjudged |= event.proto == "tcp" and event.event == "close" and not event.flow
            self._has_unjudged |= event.proto == "rdma" and not event.via
            self._troubles.add(event)

    def _let_off(self, event: Event, sort: str) -> None:
        if event.event == "message":
            return
        self._harmless[sort] += event.count
        maker = event.peer_comm if event.role == "server" and event.raddr else event.comm
        if maker and len(self._harmless_by[sort]) < MOST_NAMED:
            self._harmless_by[sort].add(maker)
        if sort == "fallback" and event.event == "connect" and event.flow and event.host:
            self._troubles.add(event)  # another host may have recorded its reject


def _is_syn_held_up(event: Event) -> bool:
    return event.event == "message" and event.role == "client" and bool(event.flow and event.cause)


def _new_warnings(warnings: Iterable[Problem], problems: Sequence[Problem]) -> list[Problem]:
    """Without those that have come true."""

    def repeats(warning: Problem, problem: Problem) -> bool:
        subject = "pid" if warning.cause == "fd_limit" else "port"
        same = getattr(warning, subject) in (None, getattr(problem, subject))
        return same and warning.cause == problem.cause

    return [each for each in warnings if not any(repeats(each, known) for known in problems)]
