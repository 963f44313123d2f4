"""System calls of the tracer's own, which fail at once, to try the hooks on their functions."""

import ctypes
import errno
import os
import socket
import time

from cmtrace.errors import Unavailable
from cmtrace.host.syscalls import libc
from cmtrace.loader.hooks import Hook, refusal
from cmtrace.loader.probes import Probes
from cmtrace.session.session import Session

#: No descriptor or protocol is negative. It is random, so that two tracers can tell theirs apart.
MARK = -2 - int.from_bytes(os.urandom(3), "big")
#: For each function, the system calls that lead to it, with their arguments.
_CALLS: dict[str, dict[str, tuple[int | None, ...]]] = {
    "__sys_socket": {"socket": (socket.AF_INET, socket.SOCK_STREAM, MARK)},
    "__sys_bind": {"bind": (MARK, None, 0)},
    "__sys_listen": {"listen": (MARK, 0)},
    "__sys_connect": {"connect": (MARK, None, 0)},
    "__sys_accept4": {"accept": (MARK, None, None), "accept4": (MARK, None, None, 0)},
}
_SLEEPERS = ("__sys_connect", "__sys_accept4")
_TRIES, _PAUSE_S = 5, 0.01


def _caller(session: Session, hook: Hook, call: str) -> int | None:
    """The address that the function returns to. None if seccomp keeps us from the call."""
    for _ in range(_TRIES):  # the kernel skips a program while a preempted task is inside it
        session.state.answer = 0
        getattr(libc, call)(*_CALLS[hook.target][call])
        if session.state.answer:
            return int(session.state.answer)
        if ctypes.get_errno() not in (errno.EBADF, errno.EINVAL):
            return None
        time.sleep(_PAUSE_S)
    raise Unavailable(
        f"{hook} never runs for {call}(), as this kernel has the function inlined",
        "use --hooks syscall",
    )


def try_hooks(probes: Probes, session: Session) -> None:
    """Raises Unavailable if a hook is attached to a function that the system call passes by."""
    callers = {
        (hook, call): _caller(session, hook, call)
        for hook in probes.attached
        if hook.kind in ("fentry", "kprobe")
        for call in _CALLS.get(hook.target, ())
    }
    # A kretprobe follows only about ten calls at a time, and threads that sleep in accept() or
    # connect() take them all. A kprobe where the function returns to has no such limit. An address
    # that two calls share is on the way of every system call, so it is left alone.
    for (entry, _), address in callers.items():
        alone = list(callers.values()).count(address) == 1
        if entry.kind == "kprobe" and entry.target in _SLEEPERS and address and alone:
            hook = Hook("kretprobe", entry.target)
            try:
                probes.attach_at(hook, address)
            except OSError as error:
                lost = hook._replace(without="some failed calls while many threads wait in them")
                probes.skipped[lost] = refusal(Hook("kprobe", f"after {entry.target}"), error)
