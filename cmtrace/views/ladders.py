"""Gathers events into connections, and joins the two ends of each."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from cmtrace.events import NS_PER_S, Event, Lost, format_time
from cmtrace.model.matching import Test

#: How long a finished connection waits for its other end, or for an event that comes late.
_PATIENCE_NS = 2 * NS_PER_S
#: Late events renew the wait only for this long: a server may loop on a failing accept for ever.
_RENEWAL_NS = 8 * NS_PER_S
#: What may wait to be drawn.
MAX_LADDERS, MAX_HELD_EVENTS = 50_000, 300_000
MAX_EVENTS_AT_END = 1_000
_MAX_LATE_SORTS = 32
#: What both ends know of their connection.
Link = tuple[object, ...]


class Ladder:
    def __init__(self, number: int) -> None:
        self.number = number
        #: The events of the "client" and of the "server".
        self.ends: dict[str, list[Event]] = {}
        self.conns: dict[str, int] = {}
        self.link: Link | None = None
        self.open_ends: set[str] = set()
        #: The times of its latest event, and of the latest closing of an end.
        self.last_time = self.end_time = ""
        #: Whether one of its events, kept or not, passed the outcome filters.
        self.picked = False
        self.queued = False
        #: The sum of the `count` of the events that it had no room for.
        self.left_out = 0
        self._late_sorts: tuple[object, ...] = ()

    def size(self) -> int:
        return sum(map(len, self.ends.values()))

    def keep(self, role: str, event: Event) -> bool:
        """A full end still takes the first event of each sort, so that the verdict is right."""
        end = self.ends.setdefault(role, [])
        if len(end) >= MAX_EVENTS_AT_END:
            sort = (role, event.event, event.ok, event.cause)
            if sort in self._late_sorts or len(self._late_sorts) >= _MAX_LATE_SORTS:
                self.left_out += event.count
                return False
            self._late_sorts += (sort,)
        end.append(event)
        return True

    def events(self) -> list[tuple[str, Event]]:
        pairs = [(role, event) for role, events in self.ends.items() for event in events]
        return sorted(pairs, key=lambda pair: pair[1].time)

    def clock_error_ns(self) -> int:
        """The least by which the server's clock is ahead, or if negative behind.

        The server cannot hear of a connection before the client began it, and the client cannot
        have its answer before the server had the request.
        """
        client, server = self.ends.get("client"), self.ends.get("server")
        if not client or not server or client[0].host == server[0].host:
            return 0
        began = min(e.time_ns - (getattr(e, "handshake_ns", 0) or 0) for e in client)
        heard = min(e.time_ns - (getattr(e, "queue_ns", 0) or 0) for e in server)
        outcome = next((event for event in client if event.event == "connect"), None)
        if not outcome or all(event.event not in ("accept", "reject") for event in server):
            return 0
        if heard < began:
            return heard - began
        # A server may learn of the connection only from the last message, a round trip later.
        latest = outcome.time_ns + (outcome.time_ns - began)
        from_handshake = any(event.event in ("state", "message", "reject") for event in server)
        return max(heard - latest, 0) if from_handshake and not outcome.cause else 0


def _link(event: Event, role: str) -> Link | None:
    if not (event.laddr and event.raddr and event.lport and event.rport):
        ids = (event.comm_id, event.remote_comm_id)
        return (event.proto, ids[role == "server"]) if ids[role == "server"] else None
    ends = ((event.laddr, event.lport), (event.raddr, event.rport))
    local = event.raddr.startswith("127.") or event.raddr == "::1"
    place = (event.host, event.netns) if local else None
    return (event.proto, place, *(ends if role == "client" else ends[::-1]))


class Ladders:
    def __init__(self, picks: Sequence[Test], several_clocks: bool) -> None:
        """With `several_clocks`, the other end may be any time away, and is waited for."""
        self._picks, self._several_clocks = picks, several_clocks
        self._numbers = count()
        #: By number, oldest first. A plain dict is slow to give up its first item again and again.
        self._all: OrderedDict[int, Ladder] = OrderedDict()
        self._by_conn: dict[int, Ladder] = {}
        self._by_link: dict[Link, Ladder] = {}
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
            ladder = self._ladder_for(event, role)
            if role not in ladder.ends:
                ladder.open_ends.add(role)
            self.held_events += ladder.keep(role, event)
            ladder.picked = ladder.picked or all(test(event) for test in self._picks)
            ladder.last_time = max(ladder.last_time, event.time)
            if event.event == "close" or not event.conn or _is_final_failure(event):
                self._close_end(ladder, role)

    def due(self, now_ns: int) -> Iterator[Ladder]:
        """Those that ended a while before `now_ns`, and the oldest when too much is held."""
        quiet = format_time(max(now_ns - _PATIENCE_NS, 0))
        overdue = format_time(max(now_ns - _RENEWAL_NS, 0))
        while self._queue and self._queue[0][0] < quiet:
            if not (ladder := self._all.get(heapq.heappop(self._queue)[1])):
                continue
            if self._expects_more(ladder):
                ladder.queued = False
            elif ladder.last_time < quiet or ladder.end_time < overdue:
                yield self._remove(ladder)
            else:
                heapq.heappush(self._queue, (ladder.last_time, ladder.number))
        yield from self._overflow()

    def rest(self) -> Iterator[Ladder]:
        while self._all:
            yield self._remove_oldest()

    def _close_end(self, ladder: Ladder, role: str) -> None:
        if role in ladder.open_ends:
            ladder.open_ends.remove(role)
            ladder.end_time = ladder.last_time
        if not ladder.queued:
            ladder.queued = True
            heapq.heappush(self._queue, (ladder.last_time, ladder.number))

    def _expects_more(self, ladder: Ladder) -> bool:
        return bool(ladder.open_ends) or (self._several_clocks and len(ladder.ends) < 2)

    def _overflow(self) -> Iterator[Ladder]:
        while len(self._all) > MAX_LADDERS or self.held_events > MAX_HELD_EVENTS:
            ladder = self._remove_oldest()
            self.cut_short += self._expects_more(ladder)
            yield ladder
        # Where a recording's time stands still, nothing else takes those off the heap.
        if len(self._queue) > 2 * MAX_LADDERS:
            self._queue = sorted(entry for entry in self._queue if entry[1] in self._all)

    def _role(self, event: Event) -> str:
        if event.role is None and not event.conn:
            # A reset from a socket that is gone: only its addresses say which end sent it.
            return "client" if _link(event, "client") in self._by_link else "server"
        return "client" if event.role == "client" else "server"

    def _ladder_for(self, event: Event, role: str) -> Ladder:
        ladder = self._by_conn.get(event.conn or 0)
        if ladder and ladder.link:
            return ladder
        link = _link(event, role)
        match = self._by_link.get(link) if link else None
        if match and event.conn and role in match.conns:
            match = None  # a later connection with the same addresses
        if match and ladder:
            self._join(self._remove(ladder), match)
        ladder = match or ladder or Ladder(next(self._numbers))
        self._all[ladder.number] = ladder
        if link:
            ladder.link, self._by_link[link] = link, ladder
        if event.conn:
            ladder.conns[role], self._by_conn[event.conn] = event.conn, ladder
        return ladder

    def _join(self, part: Ladder, whole: Ladder) -> None:
        """`part` has the events of an end from before it had its addresses."""
        for role, events in part.ends.items():
            self.held_events += sum(whole.keep(role, event) for event in events)
        whole.open_ends |= part.open_ends
        whole.left_out += part.left_out
        whole.picked |= part.picked

    def _remove_oldest(self) -> Ladder:
        return self._remove(next(iter(self._all.values())))

    def _remove(self, ladder: Ladder) -> Ladder:
        del self._all[ladder.number]
        self.held_events -= ladder.size()
        for conn in ladder.conns.values():
            self._by_conn.pop(conn, None)
        if ladder.link and self._by_link.get(ladder.link) is ladder:
            del self._by_link[ladder.link]
        return ladder


def _is_final_failure(event: Event) -> bool:
    return not event.ok and event.event in ("connect", "listen", "reject", "accept")
