"""Gathers events into connections, and joins the two ends of each."""

from collections import deque
from collections.abc import Iterable, Iterator

from cmtrace.events import NS_PER_S, Event, Lost, Message, format_time

#: How long a finished connection waits for its other end, or for an event that comes late.
_PATIENCE_NS = 2 * NS_PER_S
_MAX_LADDERS, _MAX_EVENTS = 50_000, 1_000
#: What both ends know of their connection.
Link = tuple[object, ...]


class Ladder:
    def __init__(self) -> None:
        #: The events of the "client" and of the "server".
        self.ends: dict[str, list[Event]] = {}
        self.conns: dict[str, int] = {}
        self.link: Link | None = None
        self.open_ends: set[str] = set()
        self.last_time = ""
        self.left_out = 0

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
    def __init__(self, several_clocks: bool) -> None:
        """With `several_clocks`, the other end may be any time away, and is waited for."""
        self._several_clocks = several_clocks
        self._all: dict[Ladder, None] = {}
        self._by_conn: dict[int, Ladder] = {}
        self._by_link: dict[Link, Ladder] = {}
        self._finished: deque[Ladder] = deque()

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if type(event) is Lost:
                continue
            role = self._role(event)
            ladder = self._ladder_for(event, role)
            end = ladder.ends.setdefault(role, [])
            if not end:
                ladder.open_ends.add(role)
            if len(end) < _MAX_EVENTS or not isinstance(event, Message):
                end.append(event)
            else:
                ladder.left_out += 1
            ladder.last_time = max(ladder.last_time, event.time)
            if event.event == "close" or not event.conn or _is_final_failure(event):
                ladder.open_ends.discard(role)
                self._finished.append(ladder)

    def due(self, now_ns: int) -> Iterator[Ladder]:
        """Those that ended a while before `now_ns`, and the oldest when there are too many."""
        before = format_time(max(now_ns - _PATIENCE_NS, 0))
        while self._finished and self._finished[0].last_time < before:
            ladder = self._finished.popleft()
            waits = self._several_clocks and len(ladder.ends) < 2
            if ladder in self._all and not ladder.open_ends and not waits:
                yield self._remove(ladder)
        while len(self._all) > _MAX_LADDERS:
            yield self._remove(next(iter(self._all)))

    def rest(self) -> list[Ladder]:
        return [self._remove(ladder) for ladder in list(self._all)]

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
            match.ends.setdefault(role, []).extend(ladder.ends[role])
            match.open_ends |= ladder.open_ends
            self._remove(ladder)
        ladder = match or ladder or Ladder()
        self._all[ladder] = None
        if link:
            ladder.link, self._by_link[link] = link, ladder
        if event.conn:
            ladder.conns[role], self._by_conn[event.conn] = event.conn, ladder
        return ladder

    def _remove(self, ladder: Ladder) -> Ladder:
        del self._all[ladder]
        for conn in ladder.conns.values():
            self._by_conn.pop(conn, None)
        if ladder.link and self._by_link.get(ladder.link) is ladder:
            del self._by_link[ladder.link]
        return ladder


def _is_final_failure(event: Event) -> bool:
    return not event.ok and event.event in ("connect", "listen", "reject", "accept")
