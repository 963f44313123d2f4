"""How a live trace is taken, as opposed to what it shows."""

import mmap

import msgspec

from cmtrace.errors import BadValue
from cmtrace.events import NS_PER_S
from cmtrace.model import values

ENGINES = ("auto", "libbpf", "bcc")
HOOKS = ("auto", "fentry", "kprobe", "syscall", "tracepoint")
#: The fields by which the kernel can count.
COUNTABLE = frozenset(
    {"event", "proto", "host", "role", "port", "netns", "laddr", "lport", "raddr", "rport"}
    | {"pid", "comm", "uid", "cgroup", "container", "pod_uid"}
    | {"container_name", "pod", "pod_namespace", "unit", "netns_name"}
    | {"ok", "errno", "cause", "closed_by", "old_state", "new_state", "message", "direction"}
    | {"state", "harmless"}
)
USUAL_CONNECTIONS = 1 << 18
_LARGEST_RING, _MOST_CLIENTS = 1 << 30, 1 << 16
_SHORTEST_STALL_NS, _LONGEST_STALL_NS = NS_PER_S // 10, 86_400 * NS_PER_S


def ring_size(text: str) -> int:
    """The kernel takes a power of two, and no less than a page."""
    size = values.size(text)
    if not mmap.PAGESIZE <= size <= _LARGEST_RING:
        raise BadValue(f"{text!r} is out of range: give {mmap.PAGESIZE >> 10}K to 1G")
    return 1 << (size - 1).bit_length()


def stall_time(text: str) -> int:
    """Below the least, a delayed ACK or one retransmission would be a stall."""
    ns = values.duration_ns(text)
    if not _SHORTEST_STALL_NS <= ns <= _LONGEST_STALL_NS:
        raise BadValue(f"{text!r} is out of range: give 100ms to 24h")
    return ns


class Labelling(msgspec.Struct, frozen=True):
    """The labels that `serve --by` adds to problems and connections, and the limits on them."""

    fields: tuple[str, ...] = ()
    max_series: int = 1000
    #: A series with such labels goes once it has not grown for this long.
    expire_ns: int = 3600 * NS_PER_S

    @property
    def max_clients(self) -> int:
        """How many the kernel counts by address. They can have no more than half of the series."""
        return min((self.max_series + 1) // 2, _MOST_CLIENTS) if "raddr" in self.fields else 1


NO_LABELS = Labelling()


class Counting(msgspec.Struct, frozen=True):
    """Asks the kernel to count events instead of sending each one."""

    #: The event fields that the view groups by. The outcome's fields are always kept.
    fields: tuple[str, ...]
    timing: bool = False
    #: The table's capacity. It is emptied each second.
    rows: int = 1 << 15
    #: For metrics, how many ports are counted by number. The rest are counted as `other`.
    max_ports: int = 0
    labelling: Labelling = NO_LABELS


class Options(msgspec.Struct, frozen=True):
    engine: str = "auto"
    hooks: str = "auto"
    #: Whether "auto" may fall back to syscall tracepoints, which slow the whole host.
    interactive: bool = True
    buffer_size: int = 8 << 20
    #: None is USUAL_CONNECTIONS, or fewer on a kernel whose maps take all their memory at once.
    max_connections: int | None = None
    #: None asks for phases where the hooks allow; True insists.
    phases: bool | None = False
    private_data: bool = False
    #: Whether events name their owner's ancestors, so that --pid works on a recording.
    ancestors: bool = False
    paused: bool = False
    counting: Counting | None = None
    #: How long a connection must make no progress, to be stalled.
    stall_ns: int = 3 * NS_PER_S
    #: Whether the trace can be asked for the open sockets; and the fields to count them by.
    lists_sockets: bool = False
    counts_sockets: tuple[str, ...] | None = None

    def but(self, **changes: object) -> Options:
        return msgspec.structs.replace(self, **changes)
