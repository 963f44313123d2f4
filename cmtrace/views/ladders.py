"""Gathers events into connections, and joins the two ends of each."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from cmtrace.events import NS_PER_S, Event, Lost, format_time, parse_time
from cmtrace.model.matching import Test
from cmtrace.model.paths import is_on_the_way, own_addresses
from cmtrace.views.ladder import Ladder
from cmtrace.views.pairing import CROWD, link_of, queue_pairs

#: How long a finished connection waits for its other end, or for an event that comes late.
_PATIENCE_NS = 2 * NS_PER_S
#: Late events renew the wait only for this long: a server may loop on a failing accept for ever.
_RENEWAL_NS = 8 * NS_PER_S
#: What may wait to be drawn.
MAX_LADDERS, MAX_HELD_EVENTS = 50_000, 300_000
#: By default, Linux gives up on a SYN after about this long.
_LAST_SYN_NS = 135 * NS_PER_S
#: How many of the latest ladders with one link or stem can be found by it.
_MAX_ALIKE = 8


class Ladders:
    def __init__(self, picks: Sequence[Test], several_clocks: bool) -> None:
        """With `several_clocks`, the other end may be any time away, and is waited for."""
        self._picks, self._several_clocks = picks, several_clocks
        self._numbers = count()
        #: By number, oldest first. A plain dict is slow to give up its first item again and again.
        self._all: OrderedDict[int, Ladder] = OrderedDict()
        self._by_conn: dict[int, Ladder] = {}
        #: By each link, and by the stem of each flow. The latest come last.
        self._alike: dict[object, list[Ladder]] = {}
        #: The numbers of those that have a flow and have not opened.
        self._attempts: set[int] = set()
        #: A heap of the ladders of which an end has closed: when its wait began, and its number.
        self._queue: list[tuple[str, int]] = []
        self.held_events = 0
        #: How many were given up, for want of room, while more of their events could come.
        self.cut_short = 0

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if type(event) is Lost:
                continue
            role = self._role(event)
            if not (ladder := self._by_conn.get(event.conn or 0)):
                ladder = Ladder(next(self._numbers), event)
                self._all[ladder.number] = ladder
            if event.conn and role not in ladder.conns:
                ladder.conns[role], self._by_conn[event.conn] = event.conn, ladder
                ladder.open_ends.add(role)
            if ladder.identity.learn(event, role):
                ladder = self._join_the_sure(ladder)
            self.held_events += ladder.keep(role, event)
            ladder.picked = ladder.picked or all(test(event) for test in self._picks)
            ladder.last_time = max(ladder.last_time, event.time)
            if not event.conn:
                ladder.end_time = ladder.end_time or ladder.last_time
                self._enqueue(ladder)
            elif event.event == "close" or _is_final_failure(event):
                self._close_end(ladder, role)

    def due(self, now_ns: int) -> Iterator[Ladder]:
        """Those that ended a while before `now_ns`, and the oldest when too much is held."""
        quiet = format_time(max(now_ns - _PATIENCE_NS, 0))
        overdue = format_time(max(now_ns - _RENEWAL_NS, 0))
        while self._queue and self._queue[0][0] < quiet:
            if not (ladder := self._all.get(heapq.heappop(self._queue)[1])):
                continue
            ladder.queued = False
            ladder = self._join_the_likely(ladder)
            if self._expects_more(ladder):
                continue
            if (next_syn := _next_syn(ladder)) >= quiet:
                self._enqueue(ladder, next_syn)
            elif ladder.last_time < quiet or ladder.end_time < overdue:
                yield self._remove(ladder)
            else:
                self._enqueue(ladder)
        yield from self._overflow()

    def rest(self) -> Iterator[Ladder]:
        while self._all:
            yield self._remove_oldest()

    def _close_end(self, ladder: Ladder, role: str) -> None:
        if role in ladder.open_ends:
            ladder.open_ends.remove(role)
            ladder.end_time = ladder.last_time
        self._enqueue(ladder)

    def _enqueue(self, ladder: Ladder, since: str = "") -> None:
        if not ladder.queued:
            ladder.queued = True
            heapq.heappush(self._queue, (since or ladder.last_time, ladder.number))

    def _expects_more(self, ladder: Ladder) -> bool:
        has_both = "client" in ladder.ends and "server" in ladder.ends
        return bool(ladder.open_ends) or (self._several_clocks and not has_both)

    def _overflow(self) -> Iterator[Ladder]:
        while len(self._all) > MAX_LADDERS or self.held_events > MAX_HELD_EVENTS:
            ladder = self._remove_oldest()
            self.cut_short += self._expects_more(ladder)
            yield ladder
        # Where a recording's time stands still, nothing else takes those off the heap.
        if len(self._queue) > 2 * MAX_LADDERS:
            self._queue = sorted(entry for entry in self._queue if entry[1] in self._all)

    def _role(self, event: Event) -> str:
        if event.via == "verbs":
            return self._side_of_queue_pair(event)
        if not event.conn and is_on_the_way(event):
            return "path"
        if event.role is None and not event.conn:
            # A reset from a socket that is gone: only its addresses say which end sent it.
            as_client = link_of(event, own_addresses(event, True), True)
            return "client" if as_client in self._alike else "server"
        return "client" if event.role == "client" else "server"

    def _side_of_queue_pair(self, event: Event) -> str:
        """Without the CM neither end is the server, so the lesser takes the client's side."""
        if ladder := self._by_conn.get(event.conn or 0):
            return next(side for side, conn in ladder.conns.items() if conn == event.conn)
        own, peer = queue_pairs(event)
        if own != peer:
            return "client" if own < peer else "server"
        # Like hosts give out like numbers. With no GIDs to tell them apart, the first is lesser.
        alike = self._alike.get(link_of(event, own_addresses(event, True), True))
        first = alike[-1].identity.first if alike and len(alike[-1].ends) == 1 else event
        return "client" if (first.host, first.device) == (event.host, event.device) else "server"

    def _join_the_sure(self, ladder: Ladder) -> Ladder:
        others = [each for stem in ladder.identity.stems() for each in self._alike.get(stem, ())]
        others += [
            _meant_by(ladder, self._alike[link])
            for link in ladder.identity.links
            if link in self._alike
        ]
        for other in others:
            is_another = other is not ladder and other.number in self._all
            if is_another and ladder.identity.is_surely(other.identity):
                ladder = self._join(ladder, other)
        self._index(ladder)
        return ladder

    def _join_the_likely(self, ladder: Ladder) -> Ladder:
        """This waits until a ladder is due, so that each has had time to find a surer partner."""
        if not ladder.identity.flows:
            return ladder
        alike = (each for key in _keys(ladder) for each in self._alike.get(key, ()))
        if not (others := {each for each in alike if each is not ladder}):
            return ladder
        began_ns, crowded = ladder.identity.began_ns(), len(self._attempts) > CROWD
        gaps = {other: abs(other.identity.began_ns() - began_ns) for other in others}
        for other in sorted(others, key=lambda each: (gaps[each], each.number)):
            renumbered = ladder.identity.is_renumbered(other.identity, self._several_clocks)
            if renumbered or ladder.identity.is_translated(other.identity, crowded):
                ladder = self._join(ladder, other)
                ladder.flows_differ |= renumbered
                self._index(ladder)
        return ladder

    def _join(self, one: Ladder, other: Ladder) -> Ladder:
        whole, part = (one, other) if one.number < other.number else (other, one)
        self._remove(part)
        self.held_events -= whole.size()
        whole.absorb(part)
        self.held_events += whole.size()
        for conn in part.conns.values():
            self._by_conn[conn] = whole
        if part.end_time:
            self._enqueue(whole)
        return whole

    def _index(self, ladder: Ladder) -> None:
        for key in _keys(ladder):
            if ladder not in (alike := self._alike.setdefault(key, [])):
                alike.append(ladder)
                del alike[:-_MAX_ALIKE]
        if ladder.identity.opened:
            self._attempts.discard(ladder.number)
        elif ladder.identity.flows:
            self._attempts.add(ladder.number)

    def _remove_oldest(self) -> Ladder:
        return self._remove(self._join_the_likely(next(iter(self._all.values()))))

    def _remove(self, ladder: Ladder) -> Ladder:
        del self._all[ladder.number]
        self._attempts.discard(ladder.number)
        self.held_events -= ladder.size()
        for conn in ladder.conns.values():
            self._by_conn.pop(conn, None)
        for key in _keys(ladder):
            if ladder in (alike := self._alike.get(key, [])):
                alike.remove(ladder)
                if not alike:
                    del self._alike[key]
        return ladder


def _keys(ladder: Ladder) -> tuple[object, ...]:
    return (*ladder.identity.links, *ladder.identity.stems())


def _meant_by(ladder: Ladder, alike: list[Ladder]) -> Ladder:
    """Addresses are used again, so they mean the latest. But a reset with neither socket nor flow
    belongs in its own namespace, if another has the same addresses."""
    if not (ladder.conns or ladder.identity.flows):
        alike = [each for each in alike if each.identity.shares_netns(ladder.identity)] or alike
    return alike[-1]


def _next_syn(ladder: Ladder) -> str:
    """For a request that has no socket at either end, about when its client will try again: each
    wait is as long as all those before it, and timers run late."""
    if ladder.conns or not ladder.identity.flows:
        return ""
    last_ns = parse_time(ladder.last_time)
    so_far_ns = last_ns - ladder.identity.began_ns()
    return format_time(last_ns + so_far_ns * 5 // 4) if so_far_ns < _LAST_SYN_NS else ""


def _is_final_failure(event: Event) -> bool:
    return not event.ok and event.event in ("connect", "listen", "reject", "accept")
