"""Fills the BCC engine's cache with the probes for a guest's headers.

An emulated guest would take minutes over them.
"""

from cmtrace.events import KINDS
from cmtrace.kernel.bcc import compile_hooks
from cmtrace.kernel.objects import open_object
from cmtrace.kernel.session import owner_hooks
from cmtrace.rdma import hooks as rdma
from cmtrace.tcp import hooks as tcp

reach = rdma.Reach(mad_layer=False, ids=False, rdma_cm=True)
for name, hooks in (
    ("tcp", tcp.choose("kprobe", KINDS, phases=True)),
    ("rdma", rdma.choose("kprobe", reach, KINDS, phases=True)),
):
    compile_hooks(open_object(name), owner_hooks(True) + hooks)
