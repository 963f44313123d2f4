"""`timeline`: each connection as a ladder, with time down the page."""

import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from cmtrace.events import Event, Message, State
from cmtrace.host.output import Output, say
from cmtrace.model.batch import Batch, View
from cmtrace.model.encoding import event_objects, json_lines
from cmtrace.model.filters import Filters, Group
from cmtrace.model.matching import Test
from cmtrace.model.text import duration, endpoint, plural, printable, process
from cmtrace.views import words
from cmtrace.views.ladders import MAX_EVENTS_AT_END, Ladder, Ladders
from cmtrace.views.times import local_clock, local_date

_PICKING: tuple[Group, ...] = ("kind", "outcome", "decoded")
_SIDE, _GAP = 42, 21
#: TCP's ordinary segments are not traced, but these changes happen only as one is sent.
_SENT_WITH = {"SYN_SENT": "SYN", "FIN_WAIT1": "FIN", "LAST_ACK": "FIN"}


class Drawing(Protocol):
    def draw(self, ladder: Ladder) -> None: ...
    def finish(self) -> None: ...


def split_filters(filters: Filters) -> tuple[Filters, list[Test]]:
    """The outcome filters pick whole connections, so the source must give all their events. Gives
    the source's filters, and the tests of which one event of a connection must pass all."""
    return filters.without(*_PICKING), filters.tests(*_PICKING)


class Timeline(View):
    def __init__(
        self, drawing: Drawing, picks: Sequence[Test], live: bool, several_clocks: bool
    ) -> None:
        """A connection is drawn, whole, if one of its events passes all of `picks`."""
        self._drawing, self._live = drawing, live
        self._ladders = Ladders(picks, several_clocks)
        self._left_out = 0

    def add(self, batch: Batch) -> None:
        self._ladders.add(batch.events)
        if self._live or batch.events:
            self._draw(
                self._ladders.due(time.time_ns() if self._live else batch.events[-1].time_ns)
            )

    def finish(self) -> None:
        self._draw(self._ladders.rest())
        self._drawing.finish()
        if self._left_out:
            say(
                f"the ladders leave out {plural(self._left_out, 'event')}, past the first "
                f"{MAX_EVENTS_AT_END:,} of an end: `cmtrace trace` shows every event"
            )
        if cut_short := self._ladders.cut_short:
            say(
                f"too many connections were open at once, so {plural(cut_short, 'ladder')} ended "
                "early, and any later events began another: filter more"
            )

    def _draw(self, ladders: Iterable[Ladder]) -> None:
        for ladder in ladders:
            if ladder.picked and not _is_a_quiet_listener(ladder):
                self._drawing.draw(ladder)
                self._left_out += ladder.left_out


def _is_a_quiet_listener(ladder: Ladder) -> bool:
    events = (event for end in ladder.ends.values() for event in end)
    return not ladder.link and all(e.ok and e.role != "client" and not e.raddr for e in events)


def telling_event(ladder: Ladder) -> Event | None:
    """The event that best says how the connection went."""
    events = [e for _, e in ladder.events() if e.event not in ("state", "message", "call")]
    worst_first = sorted(
        events,
        key=lambda e: (e.ok, not e.cause, e.cause == "peer_reset", e.event != "connect"),
    )
    return worst_first[0] if events else None


def clock_warning(ladder: Ladder) -> str | None:
    if not (error_ns := ladder.clock_error_ns()):
        return None
    client, server = (ladder.ends[role][0].host or "?" for role in ("client", "server"))
    way = "ahead of" if error_ns > 0 else "behind"
    return f"the clocks disagree: {server} is at least {duration(abs(error_ns))} {way} {client}"


def _known_parts(event: Event) -> int:
    return sum(map(bool, (event.laddr, event.lport, event.raddr, event.rport)))


def title(ladder: Ladder) -> str:
    role, event = max(ladder.events(), key=lambda pair: _known_parts(pair[1]))
    ends = [endpoint(event.laddr, event.lport), endpoint(event.raddr, event.rport)]
    return f"{event.proto} " + " -> ".join(ends if role == "client" else ends[::-1])


def owner(events: Sequence[Event]) -> str:
    owned = [each for each in events if each.comm or each.pid] or events
    event = next((each for each in events if each.event == "accept"), owned[-1])
    return process(event.comm, event.pid) + (f" on {event.host}" if event.host else "")


def _arrow(role: str, event: Event) -> str:
    outward = True
    if isinstance(event, Message):
        name, outward = event.message, event.direction == "sent"
    elif isinstance(event, State) and event.proto == "tcp":
        name = _SENT_WITH.get(event.new_state or "")
    else:
        name = None
    if not name:
        return " " * _GAP
    line = f" {printable(name)} ".center(_GAP - 1, "-")
    return f"{line}>" if outward == (role == "client") else f"<{line}"


def _wrap(text: str, width: int, indent: str = "") -> list[str]:
    """Most texts fit, and textwrap is slow to find that out."""
    text = printable(text)
    return [text] if len(text) <= width else textwrap.wrap(text, width, subsequent_indent=indent)


class TextLadders:
    def __init__(self, output: Output, phases: bool) -> None:
        self._output, self._phases = output, phases

    def draw(self, ladder: Ladder) -> None:
        self._output.print("\n".join(line.rstrip() for line in self._lines(ladder)) + "\n")

    def finish(self) -> None:
        pass

    def _lines(self, ladder: Ladder) -> Iterator[str]:
        paint, events = self._output.paint, ladder.events()
        first = events[0][1]
        when = f"{local_date(first.time)} {local_clock(first.time, 6)}"
        yield paint(printable(f"{when}  {title(ladder)}"), "bold")
        client, server = (
            printable(f"{role}: {owner(ladder.ends[role]) if role in ladder.ends else 'not seen'}")
            for role in ("client", "server")
        )
        yield f"{'':11} {client:>{_SIDE}} |{'':{_GAP}}| {server}"
        for role, event in events:
            offset, arrow = f"+{duration(event.time_ns - first.time_ns)}", _arrow(role, event)
            for text in self._texts(event):
                left, right = (text, "") if role == "client" else ("", text)
                yield f"{offset:>11} {left:>{_SIDE}} |{arrow}| {right}"
                offset, arrow = "", " " * _GAP
        if ladder.left_out:
            yield f"left out: {plural(ladder.left_out, 'more event')}"
        if outcome := telling_event(ladder):
            said = f"verdict: {outcome.event} {words.result(outcome)}"
            said += f": {outcome.detail}" if outcome.detail else ""
            said += "; still open" if ladder.open_ends else ""
            text = "\n".join(_wrap(said, 120, "  "))
            yield text if outcome.ok else paint(text, "red")
        if warning := clock_warning(ladder):
            yield paint(printable(f"warning: {warning}"), "yellow")

    def _texts(self, event: Event) -> list[str]:
        step = event.event in ("state", "message", "call")
        texts = [words.result(event) if step else f"{event.event} {words.result(event)}"]
        if self._phases and (phases := words.phases(event)):
            texts.append(phases)
        return [line for text in texts for line in _wrap(text, _SIDE)]


class JsonLadders:
    """One object for each connection."""

    def __init__(self, output: Output) -> None:
        self._output = output

    def draw(self, ladder: Ladder) -> None:
        outcome = telling_event(ladder)
        row = {name: getattr(outcome, name, None) for name in ("ok", "errno", "cause", "detail")}
        row["clock_error_ns"] = ladder.clock_error_ns() or None
        row["events"] = event_objects([event for _, event in ladder.events()])
        row["left_out"] = ladder.left_out
        self._output.write(json_lines([row]))

    def finish(self) -> None:
        pass
