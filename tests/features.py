"""What the running kernel offers, asked of the kernel and not of cmtrace.

A test that needs one of these is marked `kernel_has`, and is left out where the kernel lacks it.
"""

import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

MPTCP = 262  # conda's Python has no socket.IPPROTO_MPTCP
_SO_NETNS_COOKIE = 71
_BTF = Path("/sys/kernel/btf")
#: Each is known by a name in the kernel's BTF. The others are tried.
_NAMES = {
    "drop_reasons": "SKB_DROP_REASON_IP_INNOROUTES",
    "growing_maps": "bpf_mem_alloc",
    "plain_loads": "bpf_rdonly_cast",
}


@cache
def kernel_has(feature):
    """Nothing, where tests are only collected: a guest's root outside the guest has no /sys."""
    if feature == "module_btf":  # a guest's disk needs modules, so some are always loaded
        return len([*_BTF.glob("*")]) > 1
    if feature == "namespace_cookies":
        with socket.socket() as handle, suppress(OSError):
            return bool(handle.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8))
        return False
    if feature == "mptcp":  # a kernel may have it, but switched off
        with suppress(OSError), socket.socket(proto=MPTCP):
            return True
        return False
    if feature == "ib_create_qp_user":  # once ib_core is loaded
        return f" {feature}\t" in Path("/proc/kallsyms").read_text()
    name = f"\0{_NAMES[feature]}\0".encode()
    return any(name in file.read_bytes() for file in _BTF.glob("vmlinux"))


def given(reason):
    """An event's `drop_reason`, which is null where cmtrace has had to infer it."""
    return reason if kernel_has("drop_reasons") else None


def named(reason):
    """How a sentence cites it."""
    return f"({reason})" if kernel_has("drop_reasons") else f"({reason}, inferred)"
