"""The event types. docs/events.md describes each field."""

from datetime import datetime, timedelta, timezone
from functools import lru_cache
from typing import ClassVar

import msgspec

NS_PER_S = 1_000_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


@lru_cache(maxsize=64)
def format_second(seconds: int) -> str:
    return (_EPOCH + timedelta(seconds=seconds)).isoformat()[:19]


@lru_cache(maxsize=64)
def parse_second(text: str) -> int:
    return (datetime.fromisoformat(f"{text}+00:00") - _EPOCH) // timedelta(seconds=1)


def format_time(time_ns: int) -> str:
    """RFC 3339 in UTC. The width is fixed, so these strings sort as the times do."""
    seconds, ns = divmod(time_ns, NS_PER_S)
    return f"{format_second(seconds)}.{ns:09}Z"


def parse_time(text: str) -> int:
    return parse_second(text[:19]) * NS_PER_S + int(text[20:29])


class _Extras(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False, tag_field="event"):
    """What only some events have. JSON leaves these out where they do not apply."""

    count: int = 1
    host: str | None = None
    ancestors: tuple[int, ...] = ()

    setup_ns: int | None = None
    phases_ns: dict[str, int] | None = None
    runqueue_ns: int | None = None

    device: str | None = None
    netdev: str | None = None
    lgid: str | None = None
    rgid: str | None = None
    service_id: int | None = None
    pkey: int | None = None
    qpn: int | None = None
    remote_qpn: int | None = None
    comm_id: int | None = None
    remote_comm_id: int | None = None
    cm_state: str | None = None
    reject_reason: int | None = None
    reject_name: str | None = None
    private_data: str | None = None


class Event(_Extras):
    """One end of a connection: `l` is that end and `r` the other. None is an unknown value."""

    event: ClassVar[str]

    time: str
    proto: str | None
    conn: int | None
    pid: int | None
    comm: str | None
    uid: int | None
    cgroup: str | None
    container: str | None
    pod_uid: str | None
    netns: int | None
    laddr: str | None
    lport: int | None
    raddr: str | None
    rport: int | None
    role: str | None
    port: int | None
    ok: bool
    errno: str | None
    cause: str | None
    detail: str | None

    @property
    def time_ns(self) -> int:
        """Nanoseconds since 1970."""
        return parse_time(self.time)


class Listen(Event, tag="listen"):
    """A listener opened, or bind or listen failed."""

    event = "listen"
    backlog: int | None


class Connect(Event, tag="connect"):
    """An outbound attempt got its outcome."""

    event = "connect"
    handshake_ns: int | None
    retries: int | None


class Accept(Event, tag="accept"):
    """The application took an inbound connection, or failed to."""

    event = "accept"
    queue_ns: int | None


class Reject(Event, tag="reject"):
    """This host turned an inbound request away."""

    event = "reject"


class Close(Event, tag="close"):
    """An established connection or a listener ended."""

    event = "close"
    closed_by: str | None
    duration_ns: int | None
    bytes_sent: int | None
    bytes_received: int | None
    unacked_bytes: int | None
    retransmits: int | None
    rtt_ns: int | None
    idle_ns: int | None


class State(Event, tag="state"):
    """A state changed, after `elapsed_ns` in the old one."""

    event = "state"
    old_state: str | None
    new_state: str | None
    elapsed_ns: int | None


class Message(Event, tag="message"):
    """A control message was sent, resent, received or dropped."""

    event = "message"
    message: str | None
    direction: str | None
    retries: int | None


class Call(Event, tag="call"):
    """A call into the RDMA connection manager, or one of its callbacks."""

    event = "call"
    function: str | None
    status: int | None


class Lost(Event, tag="lost"):
    """`count` events passed the kernel's filters and found no room."""

    event = "lost"
    count: int


# msgspec's own setter serves the garbage collector, which events do without. Python's is over
# twice as quick, and only takes effect if it is set after the subclasses are made.
for _name in ("__setattr__", "__delattr__"):
    setattr(_Extras, _name, getattr(object, _name))

AnyEvent = Listen | Connect | Accept | Reject | Close | State | Message | Call | Lost
TYPES: dict[str, type[Event]] = {
    kind.event: kind
    for kind in (Listen, Connect, Accept, Reject, Close, State, Message, Call, Lost)
}
KINDS = tuple(kind for kind in TYPES if kind != "lost")
DEFAULT_KINDS = ("listen", "connect", "accept", "reject", "close")
PROTOCOLS = ("tcp", "rdma")
RDMA_FIELDS = _Extras.__struct_fields__[_Extras.__struct_fields__.index("device") : -1]
#: Every field of any event, the common ones first.
FIELDS: tuple[str, ...] = ("time", "event", *Event.__match_args__)
FIELDS += tuple(name for kind in TYPES.values() for name in kind.__match_args__)
FIELDS = tuple(dict.fromkeys(FIELDS + _Extras.__struct_fields__))


def make(kind: type[Event], /, **known: object) -> Event:
    """Builds an event whose other fields are unknown."""
    return kind(**dict.fromkeys(kind.__match_args__) | known)  # type: ignore[arg-type]
