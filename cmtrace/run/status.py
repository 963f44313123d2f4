"""What goes to standard error: the banner, warnings, progress and the closing totals."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter

from cmtrace.events import KINDS, Lost
from cmtrace.host.output import say
from cmtrace.model import shortages
from cmtrace.model.batch import Batch, Health, View
from cmtrace.model.filters import Filters
from cmtrace.model.text import duration, endpoint, plural, printable, process
lazy from cmtrace.session.live import Live
lazy from cmtrace.tcp.hooks import LIMITS  # reading a recording needs nothing of the kernel's

_BANNER_WIDTH = 80 - len("cmtrace: ")
_COUNT = attrgetter("count")
_HEALTH_S = 10
_PENDING_NAMED = 3
_QUIET_S, _REDRAW_S = 1, 0.2


class Status(View):
    def __init__(self, live: Live, of_command: bool = False, totals: bool = True) -> None:
        """`of_command` says that what is traced is a command that the run has started."""
        self._live, self._of_command, self._totals = live, of_command, totals
        self._events = self._failed = self._harmless = self._notes_said = 0
        self._notes_at_start: int | None = None
        self._left_to_doctor: set[str] = set()
        self._started = time.monotonic()
        self._check_at = self._started + 1
        self._told = Health()
        self._refusals_told: Counter[str] = Counter()

    def say_banner(self) -> None:
        live = self._live
        ways = dict.fromkeys(live.traced, "by polling")
        ways |= {name: f"with {each.hooks} hooks" for name, each in live.probing.items()}
        names = {way: [n.upper() for n in ways if ways[n] == way] for way in ways.values()}
        traced = " and ".join(f"{' and '.join(each)} {way}" for way, each in names.items())
        engine = f" ({live.session.engine.name})" if live.probing else ""
        state = "paused, ready to trace" if live.session.options.paused else "tracing"
        # What a kind of hook cannot see is the same on every run, so it is left to `doctor`.
        self._left_to_doctor = set(LIMITS.values())
        if self._left_to_doctor.isdisjoint(live.notes):
            say(f"{state} {traced}{engine}")
        else:
            banners = [f"{state} {traced}{engine}; limits: `cmtrace doctor`"]
            banners += [f"{state} {traced}; see `cmtrace doctor`"]
            banners += [f"{state} {' and '.join(map(str.upper, ways))}; see `cmtrace doctor`"]
            say(next((text for text in banners if len(text) <= _BANNER_WIDTH), banners[-1]))
        self._say_notes()
        self._notes_at_start = self._notes_said

    def add(self, batch: Batch) -> None:
        self._say_notes()
        events = batch.events + batch.other
        self._events += len(events)
        for event in [event for event in events if not event.ok or event.count != 1]:
            count = 0 if type(event) is Lost else event.count
            self._events += count - 1
            self._failed += 0 if event.ok else count
            self._harmless += count if event.harmless else 0
        if time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + (_HEALTH_S if self._warn() else 1)

    def finish(self) -> None:
        self._warn()
        if not self._totals:
            return
        self._say_pending()
        harmless = f" ({self._harmless:,} harmless)" if self._harmless else ""
        say(
            f"{plural(self._events, 'event')} in {time.monotonic() - self._started:.1f} s, "
            f"{self._failed:,} failed{harmless}, {self._told.lost:,} lost"
        )
        if self._of_command and not (self._events or self._told.lost):
            say(f"{self._nothing_seen()}; name lookups (DNS) are not traced")

    def _say_pending(self) -> None:
        pending = self._live.pending_attempts()
        for event in pending[:_PENDING_NAMED]:
            peer, own = endpoint(event.raddr, event.rport), endpoint(None, event.lport)
            what = f"a connect to {peer}" if event.role == "client" else f"a request on {own}"
            waited = duration(getattr(event, "stalled_ns", 0))
            whose = process(event.comm, event.pid)
            say(printable(f"still pending after {waited}: {what} ({whose}); {event.detail}"))
        if more := pending[_PENDING_NAMED:]:
            say(f"still pending: {len(more):,} more")

    def _nothing_seen(self) -> str:
        session = self._live.session
        others = session.filters.but(pid=(), events=KINDS)
        sees_all = "connect" in session.filters.events and others == Filters()
        # A later note says that a module came, whose first steps no hook saw.
        if self._notes_at_start not in (None, self._notes_said):
            return "no connection of the command was seen"
        if sees_all and not session.options.paused:
            return "the command made no connection"
        return "the command had no such event"

    def _say_notes(self) -> None:
        for note in self._live.notes[self._notes_said :]:
            if note not in self._left_to_doctor:
                say(note)
            self._notes_said += 1

    def _warn(self) -> bool:
        health, told = self._live.health(), self._told
        self._told = health
        refusals = self._live.session.refusals()
        for shortage, times in (refusals - self._refusals_told).items():
            say(shortages.warning(shortage, times))
        self._refusals_told = refusals
        if unexplained := health.lost_evidence - told.lost_evidence:
            say(
                f"the cause of {plural(unexplained, 'connect')} may be missing, as this host "
                "dropped more packets than could be recorded: if thousands were in flight at "
                "once, raise --max-connections"
            )
        if (missed := health.missed - told.missed) > 0:
            say(f"the kernel skipped {plural(missed, 'run')} of a probe: events may be missing")
        return health != told


class Remark(View):
    """Says something after the views before it have printed their result."""

    def __init__(self, text: str) -> None:
        self._text = text

    def add(self, batch: Batch) -> None:
        pass

    def finish(self) -> None:
        say(self._text)


class Progress:
    """A line on the terminal, once a read has lasted a second."""

    def __init__(self) -> None:
        self._draw_at = time.monotonic() + _QUIET_S if sys.stderr.isatty() else float("inf")
        self._shares_terminal = os.isatty(1)
        self._drawn = False
        self._events = self._lost = 0

    @contextmanager
    def step(self, batch: Batch, fraction: Callable[[], float | None]) -> Iterator[None]:
        """Keeps the line out of the way of what the block prints."""
        self._events += sum(map(_COUNT, batch.events))
        if Lost in map(type, batch.events):
            self._lost += sum(event.count for event in batch.events if type(event) is Lost)
        was_drawn = self._drawn
        if self._shares_terminal:
            self.close()
        yield
        if time.monotonic() >= self._draw_at:
            self._draw_at = time.monotonic() + _REDRAW_S
            done = fraction()
            share = "" if done is None else f"{done:.0%}, "
            self._line = f"reading: {share}{plural(self._events - self._lost, 'event')}"
        elif self._drawn or not was_drawn:
            return
        print(f"\r{self._line}\x1b[K", end="", file=sys.stderr, flush=True)
        self._drawn = True

    def warn(self, message: str) -> None:
        self.close()
        say(message)

    def say_losses(self) -> None:
        if self._lost:
            say(f"{plural(self._lost, 'event')} had been lost when this was recorded")

    def close(self) -> None:
        if self._drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._drawn = False
