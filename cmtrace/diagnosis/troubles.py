"""Joins all that went wrong with one connection, at its ends and on the way; picks its cause."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from cmtrace.events import Event
from cmtrace.model.paths import Addresses, beyond_nat, own_addresses
from cmtrace.views.pairing import link_of, stem_of

#: From what an application merely felt, to what says more of why. Any other cause says most.
_BY_DEPTH = (
    None, "abandoned", "no_reply", "refused", "peer_reset", "data_after_close", "no_ack",
    "disconnect_timeout", "transport_error", "local_error",
    "keepalive_timeout", "retransmit_timeout", "local_abort", "linger_abort", "unread_data",
    "not_reading", "close_wait", "unanswered", "process_died", "icmp_error", "packet_loss",
    "zero_window",
)  # fmt: skip
_DEPTHS = {cause: depth for depth, cause in enumerate(_BY_DEPTH)}
#: Among events that have one cause, the later kinds have the fuller sentence.
_KINDS = ("message", "reject", "listen", "accept", "socket", "close", "stall", "connect")
#: TCP's, and those of RDMA before the connection is established.
_HANDSHAKE_STATES = (
    "SYN_SENT",
    "LISTEN",
    "ADDR_QUERY",
    "ROUTE_QUERY",
    "REQ_",
    "REP_",
    "MRA_",
    "SIDR_",
)
_OF_PACKETS = ("message", "reject")
#: The connections that wait for more events. An older one is taken to be complete.
_MOST_WAITING = 20_000


def depth(cause: str | None) -> int:
    return _DEPTHS.get(cause, len(_DEPTHS))


def is_of_handshake(event: Event) -> bool:
    if event.event not in ("stall", "socket"):
        return event.event != "close"
    state = (event.event == "socket" and event.cm_state) or getattr(event, "state", None)
    return (state or "").startswith(_HANDSHAKE_STATES)


def has_replied(event: Event) -> bool:
    """An RDMA server that waits with its REP knows more than a client that hears nothing."""
    return getattr(event, "state", None) == "REP_SENT"


def real_addresses(event: Event) -> Addresses:
    """The client's own address, and the server's own, whatever NAT shows to the other."""
    own = own_addresses(event, event.role == "client")
    other = beyond_nat(event, own)
    if event.role == "client":
        return Addresses(own.client, other.server)
    return Addresses(other.client, own.server)


class Verdict(NamedTuple):
    cause: str | None
    #: The event that has the cause, as its own or as its peer's.
    event: Event


class Trouble:
    """One connection's events that need attention: the last of each kind from each place."""

    __slots__ = ("_dropped", "_events", "fell_back")

    def __init__(self) -> None:
        self._events: dict[Hashable, Event] = {}
        self._dropped: Counter[str] = Counter()
        #: Whether its client, whose host alone can know, found it to be a fallback.
        self.fell_back = False

    @property
    def events(self) -> list[Event]:
        return list(self._events.values())

    def add(self, event: Event) -> None:
        self._events[_place(event)] = event
        if event.event in _OF_PACKETS:
            self._dropped[event.event] += 1

    def is_another_probe(self, event: Event) -> bool:
        """A scanner uses one sequence number, and so one flow, for all its probes."""
        earlier = self._events.get(_place(event))
        return bool(earlier and real_addresses(earlier) != real_addresses(event))

    def end(self, role: str) -> Event | None:
        events = [event for event in self._events.values() if event.role == role]
        return max(events, key=lambda e: (bool(e.comm), _KINDS.index(e.event)), default=None)

    def verdict(self) -> Verdict:
        def merit(verdict: Verdict) -> tuple[int, bool, bool, int]:
            cause, event = verdict
            return depth(cause), has_replied(event), cause == event.cause, _KINDS.index(event.event)

        return max(self._verdicts(), key=merit)

    def _verdicts(self) -> Iterator[Verdict]:
        # A drop does not explain a connect whose other SYNs went further.
        dropped = max(self._dropped.values(), default=0)
        went_further = any(
            event.event == "connect"
            and not event.ok
            and (getattr(event, "retries", 0) or 0) >= dropped
            for event in self._events.values()
        )
        for event in self._events.values():
            if not (went_further and event.event in _OF_PACKETS):
                yield Verdict(event.cause, event)
                yield Verdict(event.peer_cause or event.cause, event)


def _place(event: Event) -> Hashable:
    return event.event, event.role, event.host, event.netns


class Troubles:
    def __init__(self, take: Callable[[Trouble], None]) -> None:
        """`take` is given each one that is complete."""
        self._take = take
        self._waiting: OrderedDict[Hashable, Trouble] = OrderedDict()
        #: The attempts, by what they share with the connections that they may become.
        self._attempts: dict[Hashable, Hashable] = {}

    def add(self, event: Event) -> None:
        if (key := self._key(event)) is None:
            (alone := Trouble()).add(event)
            self._take(alone)
            return
        if key not in self._waiting:
            if len(self._waiting) == _MOST_WAITING:
                self._complete_oldest()
            self._waiting[key] = Trouble()
        if event.harmless:
            self._waiting[key].fell_back = True
        else:
            self._waiting[key].add(event)

    def finish(self) -> None:
        while self._waiting:
            self._complete_oldest()

    def _complete_oldest(self) -> None:
        _, trouble = self._waiting.popitem(last=False)
        if not trouble.fell_back:
            self._take(trouble)
        if len(self._attempts) > _MOST_WAITING:
            del self._attempts[next(iter(self._attempts))]

    def _key(self, event: Event) -> Hashable | None:
        if event.count > 1:
            return None
        addresses, of_handshake = real_addresses(event), is_of_handshake(event)
        if not event.flow:
            link = link_of(event, addresses, event.role == "client")
            return link and (link, of_handshake)
        key: Hashable = event.flow, of_handshake
        if not of_handshake:
            return key
        shared = stem_of(event.flow), addresses.server[1]
        if event.ok:
            return self._attempts.get(shared, key)
        if key in self._waiting and self._waiting[key].is_another_probe(event):
            key = key, addresses
        self._attempts[shared] = key
        return key
