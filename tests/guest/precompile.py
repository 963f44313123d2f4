"""Fills the BCC engine's cache with every program, for the headers that it finds.

An emulated guest would take minutes over them.
"""

from cmtrace.events import KINDS
from cmtrace.kernel.bcc import compile_hooks
from cmtrace.kernel.objects import open_object
from cmtrace.kernel.session import CGROUP_NAME, owner_hooks
from cmtrace.rdma import hooks as rdma
from cmtrace.tcp import hooks as tcp

reach = rdma.Reach(mad_layer=False, ids=False, rdma_cm=True)
for name, hooks in (
    ("tcp", [hook for kind in ("kprobe", "syscall") for hook in tcp.choose(kind, KINDS, True)]),
    ("rdma", rdma.choose("kprobe", reach, KINDS, phases=True)),
):
    compile_hooks(open_object(name), [*owner_hooks(True), CGROUP_NAME, *hooks], print)
