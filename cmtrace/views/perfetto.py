"""Ladders as a Trace Event file: a track for each end, and a slice for each phase."""

from collections.abc import Iterator
from itertools import count, groupby

from cmtrace.events import Accept, Close, Connect, Event
from cmtrace.host.output import Output
from cmtrace.model.encoding import json_lines
from cmtrace.views import words
from cmtrace.views.ladder import Ladder
from cmtrace.views.timeline import owner, side_name, title

Entry = dict[str, object]


def _slices(event: Event) -> Iterator[tuple[str, int, int]]:
    """Name, start and length. `app` is a sum of gaps, and is drawn as one."""
    end_ns = event.time_ns
    if isinstance(event, Connect) and event.setup_ns and event.phases_ns:
        start_ns = end_ns + event.phases_ns.get("wakeup", 0) - event.setup_ns
        for name in sorted(event.phases_ns, key=words.phase_rank):
            yield name, start_ns, event.phases_ns[name]
            start_ns += event.phases_ns[name]
    elif isinstance(event, Connect) and event.handshake_ns:
        yield "handshake", end_ns - event.handshake_ns, event.handshake_ns
    elif isinstance(event, Accept) and event.queue_ns:
        yield "accept_queue", end_ns - event.queue_ns, event.queue_ns


def _tracks(ladder: Ladder) -> Iterator[tuple[str, str, list[Event]]]:
    """Role, process and events. Each namespace on the way counts as a process."""
    for role, events in ladder.ends.items():
        if role != "path":
            yield side_name(ladder, role), owner(events), events
            continue
        for place, drops in groupby(sorted(events, key=words.namespace), words.namespace):
            yield "on the way", place, list(drops)


class Perfetto:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._processes: dict[str, int] = {}
        self._tracks = count(1)
        #: Times count from here: a double cannot hold nanoseconds since 1970.
        self._origin_ns: int | None = None
        self._separator = b""
        output.write(b'{"displayTimeUnit":"ns","traceEvents":[\n')

    def draw(self, ladder: Ladder) -> None:
        if self._origin_ns is None:
            day_ns = 86_400 * 10**9
            self._origin_ns = (ladder.events()[0][1].time_ns // day_ns - 1) * day_ns
        left_out = f", {ladder.left_out:,} events left out" if ladder.left_out else ""
        name = f"{title(ladder)}{left_out}" + ", flows differ" * ladder.flows_differ
        entries = [
            entry
            for role, who, events in _tracks(ladder)
            for entry in self._track(who, f"{role} {name}", events, self._origin_ns)
        ]
        self._output.write(self._separator + json_lines(entries)[:-1].replace(b"\n", b",\n"))
        self._separator = b",\n"

    def finish(self) -> None:
        self._output.write(b'\n],"otherData":{"origin_ns":"%d"}}\n' % (self._origin_ns or 0))

    def _track(self, who: str, name: str, events: list[Event], origin_ns: int) -> Iterator[Entry]:
        is_new = who not in self._processes
        pid = self._processes.setdefault(who, len(self._processes) + 1)
        track = {"pid": pid, "tid": next(self._tracks), "cat": events[0].proto}
        if is_new:
            yield track | {"ph": "M", "name": "process_name", "args": {"name": who}}
        yield track | {"ph": "M", "name": "thread_name", "args": {"name": name}}

        opened_ns = None
        for event in sorted(events, key=lambda event: event.time):
            slices = list(_slices(event))
            if isinstance(event, Close) and opened_ns:
                slices.append(("open", opened_ns, max(event.time_ns - opened_ns, 0)))
            elif event.ok and isinstance(event, Connect | Accept):
                opened_ns = max([event.time_ns, *(start + ns for _, start, ns in slices)])
            for phase, start_ns, ns in slices:
                times = {"ts": (start_ns - origin_ns) / 1e3, "dur": ns / 1e3}
                yield track | {"ph": "X", "name": phase, **times}
            label = f"{event.event} {words.result(event)}"
            at = (event.time_ns - origin_ns) / 1e3
            yield track | {"ph": "i", "s": "t", "name": label, "ts": at, "args": event}
