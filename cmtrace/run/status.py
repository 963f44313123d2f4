"""What goes to standard error: the banner, warnings, progress and the closing totals."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cmtrace.events import Lost
from cmtrace.host.output import say
from cmtrace.model import shortages
from cmtrace.model.batch import Batch, Health, View
from cmtrace.model.text import plural

if TYPE_CHECKING:
    from cmtrace.session.live import Live

_HEALTH_S = 10
_QUIET_S, _REDRAW_S = 1, 0.2


class Status(View):
    def __init__(self, live: "Live") -> None:
        self._live = live
        self._events = self._failed = self._notes_said = 0
        self._started = time.monotonic()
        self._check_at = self._started + 1
        self._told = Health()
        self._refusals_told: Counter[str] = Counter()

    def say_banner(self) -> None:
        session = self._live.session
        ways = dict.fromkeys(self._live.traced, "by polling")
        ways |= {name: f"with {each.hooks} hooks" for name, each in self._live.probing.items()}
        traced = " and ".join(f"{name.upper()} {way}" for name, way in ways.items())
        engine = f" ({session.engine.name})" if self._live.probing else ""
        state = "paused, ready to trace" if session.options.paused else "tracing"
        say(f"{state} {traced}{engine}")
        self._say_notes()

    def add(self, batch: Batch) -> None:
        self._say_notes()
        events = batch.events + batch.other
        self._events += len(events)
        for event in [event for event in events if not event.ok or event.count != 1]:
            count = 0 if type(event) is Lost else event.count
            self._events += count - 1
            self._failed += 0 if event.ok else count
        if time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + (_HEALTH_S if self._warn() else 1)

    def finish(self) -> None:
        self._warn()
        say(
            f"{plural(self._events, 'event')} in {time.monotonic() - self._started:.1f} s, "
            f"{self._failed:,} failed, {self._told.lost:,} lost"
        )

    def _say_notes(self) -> None:
        for note in self._live.notes[self._notes_said :]:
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
        self._events += len(batch.events)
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
            self._line = f"reading: {share}{plural(self._events, 'event')}"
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
