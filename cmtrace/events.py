"""The event types. Each field is declared once, here, and docs/events.md describes it.

A new field must leave old recordings readable, and old CSV columns in place. So it is declared as

    name: Annotated[int | None, Added(2)] = NULL

at the end of its kind's class, or in _Keywords if every kind has it. In _RdmaFields the default
is None instead, so that TCP's events leave it out.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from operator import itemgetter
from types import NoneType
from typing import Annotated, Any, ClassVar, NamedTuple, get_args

import msgspec

NS_PER_S = 1_000_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
#: Of the years 1 and 9999, between which a time has a text.
_FIRST_SECOND, _LAST_SECOND = -62_135_596_800, 253_402_300_799


@lru_cache(maxsize=64)
def _second_template(seconds: int) -> str:
    seconds = min(max(seconds, _FIRST_SECOND), _LAST_SECOND)
    return (_EPOCH + timedelta(seconds=seconds)).isoformat()[:19] + ".%09dZ"


@lru_cache(maxsize=64)
def parse_second(text: str) -> int:
    return (datetime.fromisoformat(f"{text}+00:00") - _EPOCH) // timedelta(seconds=1)


def format_time(time_ns: int) -> str:
    """RFC 3339 in UTC. The width is fixed, so these strings sort as the times do."""
    return _second_template(time_ns // NS_PER_S) % (time_ns % NS_PER_S)


def stretch_of_time(clock_ns: int, offset_ns: int) -> tuple[str, int, int, int]:
    """A quicker way to the text of many times, which are `offset_ns` after a clock's readings.

    While the nanoseconds keep their number of digits, all the text before them stays the same.
    Gives that text, and the readings at the start of the second and at the stretch's two ends.
    """
    ns = (clock_ns + offset_ns) % NS_PER_S
    digits, second_ns = len(str(ns)), clock_ns - ns
    prefix = format_time(clock_ns + offset_ns)[: -1 - digits]
    return prefix, second_ns, second_ns + 10 ** (digits - 1), second_ns + 10**digits


def parse_time(text: str) -> int:
    return parse_second(text[:19]) * NS_PER_S + int(text[20:29])


class Added(NamedTuple):
    """Marks a field with the number of the first release that has it. Unmarked ones are in 1."""

    release: int


#: The default of a field that JSON always has, but that an older recording may lack. msgspec
#: leaves out a field that has its plain default, but never one whose default comes from a factory.
NULL: Any = msgspec.field(default_factory=NoneType)


class _Base(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False, tag_field="event"):
    count: int = 1
    host: str | None = None
    ancestors: tuple[int, ...] = ()


class _PhaseFields(_Base, kw_only=True):
    """JSON has these for a connect under --phases, and otherwise only if they are known."""

    setup_ns: int | None = None
    phases_ns: dict[str, int] | None = None
    runqueue_ns: int | None = None


class _RdmaFields(_PhaseFields, kw_only=True):
    """JSON has these for every event of RDMA."""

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
    via: Annotated[str | None, Added(2)] = None
    device_port: Annotated[int | None, Added(2)] = None
    gid_index: Annotated[int | None, Added(2)] = None
    gid_type: Annotated[str | None, Added(2)] = None
    remote_lid: Annotated[int | None, Added(2)] = None
    qp_type: Annotated[str | None, Added(2)] = None
    caller_pid: Annotated[int | None, Added(2)] = None
    caller_comm: Annotated[str | None, Added(2)] = None
    create_qp_ns: Annotated[int | None, Added(2)] = None
    modify_qp_ns: Annotated[int | None, Added(2)] = None
    disconnect_ns: Annotated[int | None, Added(2)] = None


class _Keywords(_RdmaFields, kw_only=True):
    """The other fields of every kind that have no place among a constructor's positional ones."""

    private_data: str | None = None
    pid_lives: Annotated[tuple[int, ...], Added(2)] = ()
    netns_life: Annotated[int, Added(2)] = 0
    netns_containers: Annotated[tuple[str, ...] | None, Added(2)] = None

    flow: Annotated[str | None, Added(2)] = NULL
    nat_addr: Annotated[str | None, Added(2)] = NULL
    nat_port: Annotated[int | None, Added(2)] = NULL
    snat_addr: Annotated[str | None, Added(2)] = NULL
    snat_port: Annotated[int | None, Added(2)] = NULL
    peer_pid: Annotated[int | None, Added(2)] = NULL
    peer_comm: Annotated[str | None, Added(2)] = NULL
    peer_netns: Annotated[int | None, Added(2)] = NULL
    peer_cause: Annotated[str | None, Added(2)] = NULL
    drop_reason: Annotated[str | None, Added(2)] = NULL
    drop_netns: Annotated[int | None, Added(2)] = NULL
    drop_hook: Annotated[str | None, Added(2)] = NULL
    drop_device: Annotated[str | None, Added(2)] = NULL
    rule: Annotated[str | None, Added(2)] = NULL
    harmless: Annotated[str | None, Added(2)] = NULL
    container_name: Annotated[str | None, Added(2)] = NULL
    pod: Annotated[str | None, Added(2)] = NULL
    pod_namespace: Annotated[str | None, Added(2)] = NULL
    unit: Annotated[str | None, Added(2)] = NULL
    netns_name: Annotated[str | None, Added(2)] = NULL


class Event(_Keywords):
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
    retries: Annotated[int | None, Added(2)] = NULL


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


class Stall(Event, tag="stall"):
    """An open connection has made no progress for a while; or if `ok`, it makes some again."""

    event = "stall"
    state: Annotated[str | None, Added(2)] = NULL
    stalled_ns: Annotated[int | None, Added(2)] = NULL
    unacked_bytes: Annotated[int | None, Added(2)] = NULL
    unsent_bytes: Annotated[int | None, Added(2)] = NULL
    unread_bytes: Annotated[int | None, Added(2)] = NULL
    retransmits: Annotated[int | None, Added(2)] = NULL


class Socket(Event, tag="socket"):
    """A connection or listener that is open: a row of `sockets`. No trace has these."""

    event = "socket"
    state: Annotated[str | None, Added(2)] = NULL
    age_ns: Annotated[int | None, Added(2)] = NULL
    idle_ns: Annotated[int | None, Added(2)] = NULL
    stalled_ns: Annotated[int | None, Added(2)] = NULL
    bytes_sent: Annotated[int | None, Added(2)] = NULL
    bytes_received: Annotated[int | None, Added(2)] = NULL
    unacked_bytes: Annotated[int | None, Added(2)] = NULL
    unsent_bytes: Annotated[int | None, Added(2)] = NULL
    unread_bytes: Annotated[int | None, Added(2)] = NULL
    retransmits: Annotated[int | None, Added(2)] = NULL
    rtt_ns: Annotated[int | None, Added(2)] = NULL
    mss: Annotated[int | None, Added(2)] = NULL
    cwnd: Annotated[int | None, Added(2)] = NULL
    queued: Annotated[int | None, Added(2)] = NULL
    backlog: Annotated[int | None, Added(2)] = NULL


_Traced = Listen | Connect | Accept | Reject | Close | State | Message | Call | Lost | Stall
AnyEvent = _Traced | Socket
TYPES: dict[str, type[Event]] = {kind.event: kind for kind in get_args(_Traced)}
KINDS = tuple(kind for kind in TYPES if kind != "lost")
DEFAULT_KINDS = ("listen", "connect", "accept", "reject", "close", "stall")
PROTOCOLS = ("tcp", "rdma")
#: Only recordings have these, so that the filters work on them as they do in the kernel.
FILTERS_FIELDS = ("ancestors", "pid_lives", "netns_life", "netns_containers")
PHASE_FIELDS, RDMA_FIELDS = tuple(_PhaseFields.__annotations__), tuple(_RdmaFields.__annotations__)


def _release(kind: type[Event], name: str) -> int:
    declared = (base.__annotations__ for base in kind.__mro__ if issubclass(base, _Base))
    annotation = next(each[name] for each in declared if name in each)
    return next((mark.release for mark in getattr(annotation, "__metadata__", ())), 1)


def columns(kinds: Iterable[type[Event]]) -> tuple[str, ...]:
    """Every field of these kinds, release by release. Within one, the common fields come first."""
    kinds = [Event, *kinds]
    names = [(_release(kind, name), name) for kind in kinds for name in kind.__match_args__]
    names += [(_release(kind, name), name) for kind in kinds for name in kind.__struct_fields__]
    names.sort(key=itemgetter(0))
    return tuple(dict.fromkeys(["time", "event", *(name for _, name in names)]))


FIELDS = columns(TYPES.values())


def make(kind: type[Event], /, **known: object) -> Event:
    """Builds an event whose other fields are unknown."""
    return kind(**dict.fromkeys(kind.__match_args__) | known)  # type: ignore[arg-type]
