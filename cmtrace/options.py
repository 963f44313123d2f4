"""How a live trace is taken, as opposed to what it shows."""

import msgspec

ENGINES = ("auto", "libbpf", "bcc")
HOOKS = ("auto", "fentry", "kprobe", "syscall", "tracepoint")


class Counting(msgspec.Struct, frozen=True):
    """Asks the kernel to count events instead of sending each one."""

    #: The event fields that the view groups by. The outcome's fields are always kept.
    fields: tuple[str, ...]
    timing: bool = False


class Options(msgspec.Struct, frozen=True):
    engine: str = "auto"
    hooks: str = "auto"
    #: Whether "auto" may fall back to syscall tracepoints, which slow the whole host.
    interactive: bool = True
    buffer_size: int = 8 << 20
    max_connections: int = 1 << 18
    #: None asks for phases where the hooks allow; True insists.
    phases: bool | None = False
    private_data: bool = False
    #: Whether events name their owner's ancestors, so that --pid works on a recording.
    ancestors: bool = False
    paused: bool = False
    counting: Counting | None = None
