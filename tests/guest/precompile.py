"""Fills the BCC engine's cache with the TCP probes for a guest's headers.

An emulated guest would take minutes over them. It still compiles the smaller RDMA probes itself.
"""

from cmtrace.events import KINDS
from cmtrace.kernel.bcc import compile_hooks
from cmtrace.kernel.objects import open_object
from cmtrace.kernel.session import owner_hooks
from cmtrace.tcp import hooks

compile_hooks(open_object("tcp"), owner_hooks(True) + hooks.choose("kprobe", KINDS, phases=True))
