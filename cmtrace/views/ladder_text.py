"""Draws a ladder as text, with time down the page."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from cmtrace.events import Event, Message, State, format_time
from cmtrace.host.output import Output
from cmtrace.host.widths import cut, padded, width_of, wrap
from cmtrace.model.text import duration, endpoint, plural, printable
from cmtrace.views import words
from cmtrace.views.ladder import Ladder
from cmtrace.views.repeats import Repeats, Run
from cmtrace.views.timeline import (
    clock_warning,
    owner_parts,
    pairing_warning,
    resent_reply,
    side_name,
    telling_event,
    title,
)
from cmtrace.views.times import local_clock, local_date

#: TCP's ordinary segments are not traced, but these changes happen only as one is sent.
_SENT_WITH = {"SYN_SENT": "SYN", "FIN_WAIT1": "FIN", "LAST_ACK": "FIN"}
#: What the two lines and the spaces around the parts take.
_FRAME = len("  || ")
_WIDEST_SIDE = 56
_LONG_PREFIX = "RDMA_CM_EVENT_"


class _Shape(NamedTuple):
    """The widths of a ladder's parts. The defaults are for a file or a pipe."""

    offset: int = 11
    side: int = 42
    gap: int = 21
    #: A terminal's width.
    room: int | None = None

    def rung(self, offset: str, left: str, middle: str, right: str) -> str:
        left = padded(left, self.side, right=True)
        return f"{offset:>{self.offset}} {left} |{middle:{self.gap}}| {right}"

    def across(self, text: str, width: int | None = None) -> list[str]:
        """For what is at neither end. Without a terminal it is wrapped only if given a `width`."""
        text, width = printable(text), self.room or width
        return wrap(text, width, "  ") if width else [text]


def _shape_for(room: int | None) -> _Shape:
    if not room:
        return _Shape()
    offset, gap = (11, 21) if room >= 110 else (9, 12)
    side = min(max((room - offset - gap - _FRAME) // 2, 8), _WIDEST_SIDE)
    return _Shape(offset, side, gap, room)


def _arrow(role: str, event: Event, gap: int) -> str:
    outward = True
    if isinstance(event, Message):
        name, outward = event.message, event.direction == "sent"
    elif isinstance(event, State) and event.proto == "tcp":
        name = _SENT_WITH.get(event.new_state or "")
    else:
        name = None
    if not name:
        return ""
    line = f" {cut(ascii(name)[1:-1], gap - 3)} ".center(gap - 1, "-")
    return f"{line}>" if outward == (role == "client") else f"<{line}"


def _label(event: Event, shape: _Shape) -> str:
    result = words.result(event)
    if event.event not in words.STEP_KINDS:
        return f"{event.event} {result}"
    return result.removeprefix(_LONG_PREFIX) if shape.side < _Shape().side else result


def _drop_on_the_way(offset: str, event: Event, shape: _Shape) -> Iterator[str]:
    """It starts between the ends and breaks the server's line, so that it is seen as neither's."""
    arrow = "-" * (shape.gap // 2 - 2) + "x "
    stopped = len(arrow)
    for text in (f"on the way: {_label(event, shape)}", words.drop_place(event)):
        for line in wrap(printable(text), shape.gap - stopped + shape.side):
            yield f"{offset:>{shape.offset}} {'':{shape.side}} |{arrow:{stopped}}{line}"
            offset = arrow = ""


def _owner(ladder: Ladder, role: str, shape: _Shape) -> list[str]:
    known = owner_parts(ladder.ends[role]) if role in ladder.ends else ["not seen"]
    process, *where = map(printable, known)
    who = f"{side_name(ladder, role)}: {process}"
    whole = " ".join([who, *where])
    if not shape.room or width_of(whole) <= shape.side:
        return [whole]
    return [*wrap(who, shape.side), *(cut(part, shape.side) for part in where)]


class TextLadders:
    def __init__(self, output: Output, phases: bool, fold: bool = True) -> None:
        """With `fold`, a terminal gets a count of the ladders that end as an earlier one did."""
        self._output, self._phases = output, phases
        self._repeats, self._now_ns = Repeats(of_successes=False), 0
        self._folds = fold and bool(output.width())

    def reach(self, time_ns: int) -> None:
        self._now_ns = time_ns
        self._print_counts(self._repeats.due(time_ns))

    def draw(self, ladder: Ladder) -> None:
        if self._folds and (outcome := telling_event(ladder)):
            # A ladder comes seconds after its events, so a pause is measured between ladders.
            verdict = replace(outcome, time=format_time(self._now_ns), count=1)
            if self._repeats.absorbs(verdict):
                return
        lines = self._lines(ladder, _shape_for(self._output.width()))
        self._output.print("\n".join(line.rstrip() for line in lines) + "\n")

    def finish(self) -> None:
        self._print_counts(self._repeats.rest())

    def _print_counts(self, runs: list[Run]) -> None:
        for run in runs:
            event = run.last
            service = endpoint(event.raddr if event.role == "client" else event.laddr, event.port)
            outcome = words.failure(event) if event.cause or not event.ok else "retried"
            said = f"{plural(run.count, 'more ladder')} to {service}: {event.event} {outcome}"
            said += " (harmless)" * bool(event.harmless)
            lines = _shape_for(self._output.width()).across(said)
            self._output.print(self._output.paint("\n".join(lines), words.colour(event)) + "\n")

    def _lines(self, ladder: Ladder, shape: _Shape) -> Iterator[str]:
        def across(text: str, colour: str, width: int | None = None) -> list[str]:
            return [self._output.paint(line, colour) for line in shape.across(text, width)]

        rungs = ladder.rungs()
        start_ns = rungs[0][0]
        start = format_time(start_ns)
        when = f"{local_date(start)} {local_clock(start, 6)}"
        heading = f"{when}  {title(ladder)}"
        parts = [heading]
        if len(shape.across(heading)) > 1:
            parts = heading.replace(", after NAT", ",\n  after NAT", 1).split("\n", 1)
        for part in parts:
            yield from across(part, "bold")
        owners = (_owner(ladder, role, shape) for role in ("client", "server"))
        for client, server in zip_longest(*owners, fillvalue=""):
            yield shape.rung("", client, "", server)
        for time_ns, role, event in rungs:
            offset = f"+{duration(time_ns - start_ns)}"
            if len(offset) > shape.offset:
                offset = offset.replace(" ", "")
            if role == "path":
                yield from _drop_on_the_way(offset, event, shape)
                continue
            arrow = _arrow(role, event, shape.gap)
            for text in self._texts(event, shape):
                left, right = (text, "") if role == "client" else ("", text)
                yield shape.rung(offset, left, arrow, right)
                offset = arrow = ""
        if ladder.left_out:
            yield f"left out: {plural(ladder.left_out, 'more event')}"
        if outcome := telling_event(ladder):
            said = f"verdict: {outcome.event} {words.result(outcome)}"
            said += f": {outcome.detail}" if outcome.detail else ""
            said += f"; {resent}" if outcome.ok and (resent := resent_reply(ladder)) else ""
            said += "; still open" if ladder.open_ends else ""
            yield from across(said, "" if outcome.ok else words.colour(outcome), 120)
        for warning in filter(None, (clock_warning(ladder), pairing_warning(ladder))):
            yield from across(f"warning: {warning}", "yellow")

    def _texts(self, event: Event, shape: _Shape) -> list[str]:
        texts = [_label(event, shape)]
        placed = event.drop_hook or event.drop_device or event.drop_netns not in (None, event.netns)
        # That place is the server. Where the kernel gives no reason, the cause tells.
        at_server = event.drop_reason == "NO_SOCKET" or (
            event.cause == "no_listener" and not event.drop_reason
        )
        if placed and not at_server:
            texts.append(f"dropped {words.drop_place(event)}")
        if self._phases and (phases := words.phases(event)):
            texts.append(phases)
        return [line for text in texts for line in wrap(printable(text), shape.side)]
