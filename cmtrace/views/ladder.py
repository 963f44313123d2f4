"""The events of one connection."""

from cmtrace.events import Event, Message
from cmtrace.views.pairing import Identity

MAX_EVENTS_AT_END = 1_000
_MAX_LATE_SORTS = 32


class Ladder:
    def __init__(self, number: int, first: Event) -> None:
        self.number = number
        #: The events of the "client", of the "server", and of drops on the "path" between them.
        self.ends: dict[str, list[Event]] = {}
        self.identity = Identity(first)
        self.conns = self.identity.conns
        #: Whether its ends were paired by their addresses, although their flows differ.
        self.flows_differ = False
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

    def absorb(self, part: Ladder) -> None:
        for role, events in part.ends.items():
            for event in events:
                self.keep(role, event)
        self.identity.absorb(part.identity)
        self.open_ends |= part.open_ends
        self.last_time = max(self.last_time, part.last_time)
        self.end_time = max(self.end_time, part.end_time)
        self.left_out += part.left_out
        self.picked |= part.picked
        self.flows_differ |= part.flows_differ

    def events(self) -> list[tuple[str, Event]]:
        pairs = [(role, event) for role, events in self.ends.items() for event in events]
        return sorted(pairs, key=lambda pair: pair[1].time)

    def rungs(self) -> list[tuple[int, str, Event]]:
        """Each event with its time and role, once the server's clock is put right by the least."""
        error_ns = self.clock_error_ns()
        if not error_ns:
            return [(event.time_ns, role, event) for role, event in self.events()]
        host = self.ends["server"][0].host
        rungs = [(e.time_ns - error_ns * (e.host == host), role, e) for role, e in self.events()]
        # What showed the error now takes no time on its way, and must still leave first.
        receiver = "server" if error_ns < 0 else "client"
        return sorted(rungs, key=lambda rung: (rung[0], rung[1] == receiver))

    def clock_error_ns(self) -> int:
        """The least by which the server's clock is ahead, or if negative behind."""
        client, server = self.ends.get("client"), self.ends.get("server")
        if not client or not server or client[0].host == server[0].host:
            return 0
        errors = -_earliness_ns(client, server), _earliness_ns(server, client)
        return max(*errors, _error_by_outcome(client, server), key=abs)


def _earliness_ns(sender: list[Event], receiver: list[Event]) -> int:
    """The most by which one of the CM's messages came before it was first sent."""
    sent, received = _first_times(sender, "sent"), _first_times(receiver, "received")
    return max([0, *(sent[name] - received[name] for name in sent.keys() & received.keys())])


def _first_times(events: list[Event], direction: str) -> dict[str | None, int]:
    messages = (e for e in reversed(events) if isinstance(e, Message) and e.proto == "rdma")
    return {e.message: e.time_ns for e in messages if e.direction == direction and not e.retries}


def _error_by_outcome(client: list[Event], server: list[Event]) -> int:
    """The server cannot hear of a connection before the client began it, and the client cannot
    have its answer before the server had the request."""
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
