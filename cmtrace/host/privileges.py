"""The capabilities that tracing needs, and what each further one adds."""

import os
import re
import resource
from contextlib import suppress
from pathlib import Path

from cmtrace.errors import Unavailable

_BITS = {
    "CAP_DAC_READ_SEARCH": 2,
    "CAP_SYS_PTRACE": 19,
    "CAP_SYS_ADMIN": 21,
    "CAP_SYSLOG": 34,
    "CAP_PERFMON": 38,
    "CAP_BPF": 39,
}
_INITIAL_USER_NAMESPACE = 0xEFFFFFFD
_OLDER_OWNERS = "owners of other users' older sockets"
OTHER_NAMESPACES = "older listeners and polled queues in other namespaces"
CM_USERS = "the names of modules that use ib_cm without rdma_cm"
#: What every trace sees only with all of these capabilities.
NEEDS = {
    _OLDER_OWNERS: {"CAP_SYS_PTRACE", "CAP_DAC_READ_SEARCH"},
    OTHER_NAMESPACES: {"CAP_SYS_ADMIN", "CAP_SYS_PTRACE"},
}
ADDS = {
    "CAP_SYS_PTRACE": f"{_OLDER_OWNERS}, and {OTHER_NAMESPACES}",
    "CAP_DAC_READ_SEARCH": f"{_OLDER_OWNERS}, and syscall hooks for a user who is not root",
    "CAP_SYS_ADMIN": f"{OTHER_NAMESPACES}, hooks in modules, RDMA, and on Debian kprobes and "
    "syscall hooks",
    "CAP_SYSLOG": f"{CM_USERS}, and before Linux 5.19 the causes of drops",
}


def held() -> set[str]:
    found = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    mask = int(found[1], 16) if found else 0
    return {name for name, bit in _BITS.items() if mask >> bit & 1}


def kernel_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _counts_as_locked_memory() -> bool:
    return kernel_release() < (5, 11)


def raise_memory_lock_limit() -> None:
    """As far as we may: without CAP_SYS_RESOURCE, to the hard limit."""
    if _counts_as_locked_memory():
        for limit in (resource.getrlimit(resource.RLIMIT_MEMLOCK)[1], resource.RLIM_INFINITY):
            with suppress(ValueError):
                resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))


def memory_lock_remedy() -> str | None:
    """For an EPERM from bpf(), if the limit on locked memory may be what caused it."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if _counts_as_locked_memory() and limit != resource.RLIM_INFINITY:
        return (
            f"before Linux 5.11 it counts as locked memory, which is limited to {limit >> 10:,} "
            "KiB: use `ulimit -l unlimited`, or LimitMEMLOCK=infinity in a service"
        )
    return None


def require() -> None:
    capabilities = held()
    if "CAP_SYS_ADMIN" not in capabilities and not {"CAP_BPF", "CAP_PERFMON"} <= capabilities:
        raise Unavailable("needs root", "run it with sudo, or grant CAP_BPF and CAP_PERFMON")
    namespace = Path("/proc/self/ns/user")
    if namespace.exists() and namespace.stat().st_ino != _INITIAL_USER_NAMESPACE:
        raise Unavailable(
            "needs root", "capabilities in a user namespace do not count, so run it on the host"
        )
