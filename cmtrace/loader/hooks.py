"""The kinds of hook, and how a loaded program is attached to each.

Every attachment is a descriptor, so the kernel undoes it however the tracer dies.
"""

import ctypes
import errno
import fcntl
import os
from pathlib import Path
from typing import NamedTuple

from cmtrace.errors import Unavailable
from cmtrace.host import privileges
from cmtrace.host.syscalls import BYTES, U32, U64, c_struct, syscall
from cmtrace.loader import tracefs
from cmtrace.loader.bpf import Bpf, RawTracepoint, bpf

KPROBE_SOURCE = Path("/sys/bus/event_source/devices/kprobe")
#: ENOTSUPP, which is meant to stay inside the kernel, so the C library has no name for it.
NOT_SUPPORTED = 524
_PERF_TYPE_TRACEPOINT, _PERF_CLOEXEC, _PERF_SET_BPF = 2, 8, 0x40042408
# fmt: off
_PerfEvent = c_struct(
    "perf_event_attr", type=U32, size=U32, config=U64, sample_period=U64, sample_type=U64,
    read_format=U64, flags=U64, wakeup_events=U32, bp_type=U32, kprobe_func=BYTES, kprobe_addr=U64,
)
# fmt: on

#: The kernel's program type for each kind. A "request" is run by us, and attached to nothing.
PROGRAM_TYPES = {"kprobe": 2, "kretprobe": 2, "sys_enter": 5, "sys_exit": 5}
PROGRAM_TYPES |= {"tracepoint": 17, "request": 17, "fentry": 26, "fexit": 26}
#: The entry and return kinds of each choice of --hooks that sees calls.
CALL_KINDS = {
    "fentry": ("fentry", "fexit"),
    "kprobe": ("kprobe", "kretprobe"),
    "syscall": ("sys_enter", "sys_exit"),
}


class Hook(NamedTuple):
    kind: str
    target: str
    #: What goes unseen if this kernel lacks the hook. None makes it required.
    without: str | None = None
    #: Whether it is a second program on a tracepoint, which takes the runs that the first misses.
    stand_in: bool = False
    #: It is attached only if an earlier hook on this target could not be.
    spare_for: str | None = None
    #: The module that has the target, and that may be loaded after the trace starts.
    module: str | None = None

    @property
    def program(self) -> str:
        return f"{'skipped_' * self.stand_in}{self.target}__{self.kind}"

    def __str__(self) -> str:
        return f"{self.kind} {self.target}"


def with_stand_in(tracepoint: str) -> list[Hook]:
    return [Hook("tracepoint", tracepoint), Hook("tracepoint", tracepoint, stand_in=True)]


def refusal(hook: Hook, error: OSError) -> Unavailable:
    if error.errno in (errno.ENOENT, errno.ESRCH):
        return Unavailable(f"this kernel has no {hook}", "use a kernel that has, or other --hooks")
    if error.errno == NOT_SUPPORTED:
        return Unavailable(f"this kernel does not support {hook}", "use other --hooks")
    denied = error.errno in (errno.EPERM, errno.EACCES) and "CAP_SYS_ADMIN" not in privileges.held()
    return Unavailable(
        f"the kernel refuses {hook} ({error.strerror})",
        "grant CAP_SYS_ADMIN, or use other --hooks" if denied else "use other --hooks",
    )


def require_kprobes() -> None:
    if not KPROBE_SOURCE.exists():
        raise Unavailable(
            "this kernel has no kprobes", "use one with CONFIG_KPROBE_EVENTS, or other --hooks"
        )


def _attach_to_perf_event(program: int, **members: object) -> int:
    attributes = _PerfEvent(size=ctypes.sizeof(_PerfEvent), **members)
    # The event is opened on one CPU, but its program runs on all.
    event = syscall(
        "perf_event_open", attributes, -1, min(os.sched_getaffinity(0)), -1, _PERF_CLOEXEC
    )
    try:
        fcntl.ioctl(event, _PERF_SET_BPF, program)
    except OSError:
        os.close(event)
        raise
    return event


def _kprobe_source() -> int:
    return int((KPROBE_SOURCE / "type").read_text())


def attach_at(address: int, program: int) -> int:
    """A kprobe on one instruction."""
    return _attach_to_perf_event(program, type=_kprobe_source(), kprobe_addr=address)


def attach(hook: Hook, program: int) -> int:
    name = hook.target.encode()
    match hook.kind:
        case "tracepoint":
            return bpf(Bpf.RAW_TRACEPOINT_OPEN, RawTracepoint(name=name, prog_fd=program))
        case "fentry" | "fexit":
            return bpf(Bpf.RAW_TRACEPOINT_OPEN, RawTracepoint(prog_fd=program))
        case "kprobe" | "kretprobe":
            kprobe = {"type": _kprobe_source(), "config": hook.kind == "kretprobe"}
            return _attach_to_perf_event(program, kprobe_func=name, **kprobe)
        case _:
            number = int(tracefs.read(f"events/syscalls/{hook.kind}_{hook.target}/id"))
            return _attach_to_perf_event(program, type=_PERF_TYPE_TRACEPOINT, config=number)
