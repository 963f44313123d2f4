"""Fills the BCC engine's cache with every program, for the headers that it finds.

An emulated guest would take minutes over them.
"""

from cmtrace.events import KINDS
from cmtrace.host.syscalls import MACHINE
from cmtrace.loader import bcc, bcc_compiler
from cmtrace.loader.objects import open_object
from cmtrace.rdma import hooks as rdma
from cmtrace.rdma.modules import MODULES
from cmtrace.session.session import CGROUP_NAME, owner_hooks
from cmtrace.tcp import hooks as tcp

_REACH = rdma.Reach(private=False, loaded=MODULES)
HOOKS = {
    "tcp": [
        *(tcp.WALK, tcp.WATCH, tcp.LIST, tcp.COUNT),
        *(hook for kind in ("kprobe", "syscall") for hook in tcp.choose(kind, KINDS, True)),
    ],
    "rdma": rdma.choose("kprobe", _REACH, KINDS, phases=True),
}

if __name__ == "__main__":
    if MACHINE != "x86_64":  # an emulated program cannot start another
        bcc._run_compiler = bcc_compiler.compile_programs
    for name, hooks in HOOKS.items():
        bcc.compile_hooks(open_object(name), [*owner_hooks(True), CGROUP_NAME, *hooks], print)
