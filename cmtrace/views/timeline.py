"""`timeline`: gathers each connection as a ladder, and says what can be said of one."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from cmtrace.events import Event, Message
from cmtrace.host.output import Output, say
from cmtrace.model.batch import Batch, View
from cmtrace.model.encoding import event_objects, json_lines
from cmtrace.model.filters import Filters, Group
from cmtrace.model.matching import Test, is_problem
from cmtrace.model.paths import Addresses, beyond_nat, own_addresses
from cmtrace.model.text import duration, endpoint, plural, process
from cmtrace.views import words
from cmtrace.views.ladder import MAX_EVENTS_AT_END, Ladder
from cmtrace.views.ladders import Ladders

_PICKING: tuple[Group, ...] = ("kind", "outcome", "decoded")


class Drawing(Protocol):
    def draw(self, ladder: Ladder) -> None: ...
    def finish(self) -> None: ...


def split_filters(filters: Filters) -> tuple[Filters, list[Test]]:
    """The outcome filters pick whole connections, so the source must give all their events. Gives
    the source's filters, and the tests of which one event of a connection must pass all."""
    return filters.without(*_PICKING), filters.tests(*_PICKING)


class Timeline(View):
    def __init__(
        self,
        drawing: Drawing,
        picks: Sequence[Test],
        live: bool,
        several_clocks: bool,
        reach: Callable[[int], None] = lambda _: None,
        hides_harmless: bool = False,
    ) -> None:
        """A connection is drawn, whole, if one of its events passes all of `picks`.

        `reach` is told how far the trace has come, before the ladders that are due by then.
        """
        self._reach, self._hides_harmless, self._hidden = reach, hides_harmless, 0
        self._drawing, self._live = drawing, live
        self._ladders = Ladders(picks, several_clocks)
        self._left_out = 0

    def add(self, batch: Batch) -> None:
        self._ladders.add(batch.events)
        if self._live or batch.events:
            now_ns = time.time_ns() if self._live else batch.events[-1].time_ns
            self._reach(now_ns)
            self._draw(self._ladders.due(now_ns))

    def finish(self) -> None:
        self._draw(self._ladders.rest())
        self._drawing.finish()
        if self._hidden:
            ladders = plural(self._hidden, "ladder")
            say(f"not shown: {ladders} of harmless failures; --harmless shows them")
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
            if not ladder.picked or _is_a_quiet_listener(ladder):
                continue
            if self._hides_harmless and _is_only_harmless(ladder):
                self._hidden += 1
            else:
                self._drawing.draw(ladder)
                self._left_out += ladder.left_out


def _is_a_quiet_listener(ladder: Ladder) -> bool:
    events = (event for end in ladder.ends.values() for event in end)
    quiet = all(e.ok and e.role != "client" and not e.raddr for e in events)
    return quiet and not ladder.identity.links


def _is_only_harmless(ladder: Ladder) -> bool:
    outcomes = (event for _, event in ladder.events() if event.event not in words.STEP_KINDS)
    problems = [*filter(is_problem, outcomes)]
    return bool(problems) and all(event.harmless for event in problems)


def telling_event(ladder: Ladder) -> Event | None:
    """The event that best says how the connection went."""
    outcomes = [each for each in ladder.events() if each[1].event not in words.STEP_KINDS]
    # A drop on the way decides nothing if more happened after it.
    events = [e for role, e in outcomes if role != "path" or e is outcomes[-1][1]]
    # Nor does an RDMA attempt's stall, once its end has moved on.
    latest = {e.conn: e for e in events}
    events = [e for e in events if (e.proto, e.event) != ("rdma", "stall") or e is latest[e.conn]]
    worst_first = sorted(
        events,
        key=lambda e: (
            e.ok,
            bool(e.harmless),
            not e.cause,
            e.cause == "peer_reset",
            e.event != "connect",
        ),
    )
    return worst_first[0] if events else None


def resent_reply(ladder: Ladder) -> str | None:
    """No outcome tells of it: the client cannot know, and the server's came with the first REP."""
    messages = (event for event in ladder.ends.get("server", ()) if isinstance(event, Message))
    retries = [e.retries for e in messages if e.retries and e.message == "REP"]
    return f"the REP was resent {plural(max(retries), 'time')}" if retries else None


def clock_warning(ladder: Ladder) -> str | None:
    if not (error_ns := ladder.clock_error_ns()):
        return None
    client, server = (ladder.ends[role][0].host or "?" for role in ("client", "server"))
    way = "ahead of" if error_ns > 0 else "behind"
    error = f"{server} is at least {duration(abs(error_ns))} {way} {client}"
    return f"the clocks disagree: {error}, so its events are moved by that much"


def _known_parts(event: Event) -> tuple[int, int]:
    """Of its own addresses, and of their translations."""
    own = sum(map(bool, (event.laddr, event.lport, event.raddr, event.rport)))
    return own, bool(event.nat_addr) + bool(event.snat_addr)


def _both_sides(ladder: Ladder) -> tuple[Addresses, Addresses]:
    """The addresses before and after NAT. An end's own word is best, and then the other's."""
    best = {role: max(events, key=_known_parts) for role, events in ladder.ends.items()}
    most = max(_known_parts(event)[0] for event in best.values())
    stages: list[Addresses] = []
    for role in ("client", "path", "server"):
        if role in best and _known_parts(best[role])[0] == most:
            own = own_addresses(best[role], role == "client")
            beyond = beyond_nat(best[role], own)
            if role == "client":
                stages += own, beyond
            elif role == "server" or len(set(stages)) < 2:  # a drop may come before the last NAT
                stages += beyond, own
    return stages[0], stages[-1]


def _queue_pairs(ladder: Ladder) -> dict[str, tuple[str | None, str]]:
    """The address and name of each side of a connection that was made without the CM."""
    side, event = max(ladder.events(), key=lambda pair: bool(pair[1].remote_qpn))
    own = event.laddr or event.lgid, f"qp {event.qpn or '?'}"
    peer = event.raddr or event.rgid, f"qp {event.remote_qpn or '?'}"
    return {"client": own, "server": peer} if side == "client" else {"client": peer, "server": own}


def side_name(ladder: Ladder, side: str) -> str:
    return _queue_pairs(ladder)[side][1] if ladder.identity.first.via == "verbs" else side


def pairing_warning(ladder: Ladder) -> str | None:
    if ladder.flows_differ:
        return "paired by addresses alone: the flows differ, as they do through some middleboxes"
    first = ladder.identity.first
    if first.via == "verbs" and len(ladder.ends) > 1 and not (first.lgid and first.rgid):
        return "paired by QP numbers alone, which other devices may use too"
    return None


def title(ladder: Ladder) -> str:
    if ladder.identity.first.via == "verbs":
        ends = (" ".join(filter(None, end)) for end in _queue_pairs(ladder).values())
        return f"rdma {' <-> '.join(ends)}, without the CM"
    before, after = (" -> ".join(endpoint(*end) for end in each) for each in _both_sides(ladder))
    translated = f", after NAT {after}" if after != before else ""
    return f"{ladder.identity.first.proto} {before}{translated}"


def owner(events: Sequence[Event]) -> str:
    return " ".join(owner_parts(events))


def owner_parts(events: Sequence[Event]) -> list[str]:
    """An end's process, and as far as they are known its place and its host."""
    owned = [each for each in events if each.comm or each.pid] or events
    event = next((each for each in events if each.event == "accept"), owned[-1])
    place = words.place(event) or next(filter(None, map(words.place, events)), None)
    parts = (
        process(event.comm, event.pid),
        place and f"in {place}",
        event.host and f"on {event.host}",
    )
    return [part for part in parts if part]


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
        row["flows_differ"] = ladder.flows_differ
        self._output.write(json_lines([row]))

    def finish(self) -> None:
        pass
