"""`trace` on a terminal: its lines fit the width, and repeats fold into a count."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from typing import NamedTuple

from cmtrace.errors import CmtraceError
from cmtrace.events import Event
from cmtrace.host.output import Output
from cmtrace.model.batch import Batch, View
from cmtrace.model.text import printable
from cmtrace.views.entries import Entries
from cmtrace.views.repeats import Repeats, Run
from cmtrace.views.times import Times, local_date, today

#: The columns are planned for this many entries at a time.
_SCREENFUL = 50


class Folding(NamedTuple):
    enabled: bool = True
    #: Whether the events are happening now, so that a count falls due though no event follows.
    live: bool = False
    #: Whether the last line may show the counts as they grow. A traced command would write on it.
    footer: bool = False


class TerminalStream(View):
    def __init__(
        self, output: Output, times: Times, phases: bool, hosts: bool, folding: Folding
    ) -> None:
        self._output, self._times, self._folding = output, times, folding
        self._entries = Entries(phases, hosts, clock=times.style == "clock")
        self._repeats = Repeats(of_successes=not phases)
        self._date, self._second = today(), ""
        self._looked_at = 0

    def add(self, batch: Batch) -> None:
        shown: list[Event | Run] = []
        for event in batch.events:
            if event.time[:19] != self._second:
                self._second = event.time[:19]
                shown += self._repeats.due(event.time_ns)
            if not (self._folding.enabled and self._repeats.absorbs(event)):
                shown.append(event)
        if self._folding.live and (now := int(time.time())) != self._looked_at:
            self._looked_at = now
            shown += self._repeats.due(time.time_ns())
        self._print(shown)
        if self._folding.footer:
            self._output.footer(self._counts_so_far())

    def dump(self) -> None:
        self._print(self._repeats.rest())

    finish = dump

    def abandon(self) -> None:
        with suppress(OSError, CmtraceError):  # the output may be what has failed
            self.dump()

    def _counts_so_far(self) -> str:
        counts: Counter[str] = Counter()
        for run in self._repeats.waiting():
            event = run.last
            outcome = "harmless" if event.harmless else event.cause or event.errno
            counts[f"{event.event} {outcome or ('ok' if event.ok else 'failed')}"] += run.count
        parts = [f"{printable(name)} x{count:,}" for name, count in counts.most_common()]
        if not parts:
            return ""
        room, said = (self._output.width() or 80) - 10, parts[:1]
        while len(said) < len(parts) and len(_footer(parts[: len(said) + 1])) <= room:
            said = parts[: len(said) + 1]
        return _footer(said) + ", ..." * (said != parts)

    def _print(self, shown: Sequence[Event | Run]) -> None:
        for start in range(0, len(shown), _SCREENFUL):
            self._output.print("\n".join(self._lines(shown[start : start + _SCREENFUL])))

    def _lines(self, shown: Sequence[Event | Run]) -> list[str]:
        entries, paint = self._entries, self._output.paint
        rows = [
            # A count is out of its turn, so it must not move the origin of `delta`.
            entries.cells(each.last, copy(self._times).text(each.last.time), each)
            if isinstance(each, Run)
            else entries.cells(each, self._times.text(each.time))
            for each in shown
        ]
        entries.measure(rows)
        moved = entries.lay_out(self._output.width() or 80)
        texts = [paint(line, "bold") for line in entries.heading()] if moved else []
        for each, cells in zip(shown, rows, strict=True):
            if isinstance(each, Run):
                lines = entries.count_line(each, cells)
            else:
                lines = entries.lines(each, cells)
                if self._times.style == "clock" and (date := local_date(each.time)) != self._date:
                    self._date = date
                    texts.append(paint(f"--- {date}", "dim"))
            texts += [line.start + paint(line.end, line.style) for line in lines]
        return texts


def _footer(parts: Sequence[str]) -> str:
    return f"repeating: {', '.join(parts)}"
