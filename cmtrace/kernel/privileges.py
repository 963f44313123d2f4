"""The capabilities that tracing needs, and what each further one adds."""

import re
from pathlib import Path

from cmtrace.errors import Unavailable

_BITS = {
    "CAP_DAC_READ_SEARCH": 2,
    "CAP_SYS_PTRACE": 19,
    "CAP_SYS_ADMIN": 21,
    "CAP_PERFMON": 38,
    "CAP_BPF": 39,
}
ADDS = {
    "CAP_SYS_PTRACE": "owners of other users' sockets that are older than the tracer",
    "CAP_DAC_READ_SEARCH": "owners of other users' sockets that are older than the tracer",
    "CAP_SYS_ADMIN": "older listeners and their queues in other namespaces, kprobes, a private "
    "tracefs, and RDMA",
}


def held() -> set[str]:
    found = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    mask = int(found[1], 16) if found else 0
    return {name for name, bit in _BITS.items() if mask >> bit & 1}


def require() -> None:
    capabilities = held()
    if "CAP_SYS_ADMIN" not in capabilities and not {"CAP_BPF", "CAP_PERFMON"} <= capabilities:
        raise Unavailable("needs root", "run it with sudo, or grant CAP_BPF and CAP_PERFMON")
