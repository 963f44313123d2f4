"""The kernel's verifier: what it must allow, and what to say when it refuses our programs."""

import errno
import os
import struct
import tempfile
from functools import cache
from pathlib import Path

from cmtrace.errors import ProbeBug, Unavailable
from cmtrace.host import privileges, sudo
from cmtrace.host.output import write_all
from cmtrace.loader.bpf import RETURN_ZERO, load_program
from cmtrace.loader.hooks import NOT_SUPPORTED, PROGRAM_TYPES
from cmtrace.version import VERSION

_LOCKDOWN = Path("/sys/kernel/security/lockdown")
#: bpf_probe_read_kernel(a word on the stack, 8, NULL)
_READ_KERNEL = bytes.fromhex(
    "bfa1000000000000 07010000f8ffffff b702000008000000 b703000000000000 8500000071000000"
)


def _load_error(instructions: bytes) -> int | None:
    try:
        os.close(load_program("feature", PROGRAM_TYPES["tracepoint"], instructions + RETURN_ZERO))
    except OSError as error:
        return error.errno
    return None


def _lacks(instructions: bytes) -> bool:
    return _load_error(instructions) in (errno.EINVAL, NOT_SUPPORTED)


def require_features() -> None:
    """Without these every program is refused, and that is no bug of ours."""
    if _lacks(b""):
        raise Unavailable(
            "this kernel lacks BPF tracing programs",
            "use Linux 5.10 or later, with CONFIG_BPF_EVENTS",
        )
    require_no_lockdown()


def allows_plain_loads(cast: int, target: int) -> bool:
    """`cast` and `target` are the numbers of bpf_rdonly_cast and of a struct in the kernel's BTF.
    A kernel that has the function still refuses it without its JIT compiler."""
    zero, give_type, call = (0xB7, 0x01, 0, 0), (0xB7, 0x02, 0, target), (0x85, 0x20, 0, cast)
    code = b"".join(struct.pack("=BBhi", *each) for each in (zero, give_type, call))
    return _load_error(code) is None


def require_no_lockdown() -> str:
    """Gives the mode. It tries a read too, as a container cannot see the file that says."""
    try:
        mode = _LOCKDOWN.read_text().partition("[")[2].partition("]")[0]
    except OSError:
        mode = "unknown"
    if mode == "confidentiality" or (_lacks(_READ_KERNEL) and not _lacks(b"")):
        raise Unavailable(
            "the kernel's lockdown is in confidentiality mode, which forbids tracing",
            "boot with lockdown=integrity",
        )
    return mode


@cache
def _log_file() -> tuple[int, str]:
    """One for the process, as a run may try several kinds of hook."""
    fd, path = tempfile.mkstemp(prefix="cmtrace-verifier-", suffix=".log")
    sudo.hand_over(fd, Path(path).parent)
    return fd, path


def refusal(probes: str, engine: str, error: OSError, log: str) -> Unavailable:
    """Why a load failed. The verifier has had its say if its log is there."""
    judged = "processed " in log or "PROG LOAD LOG" in log
    if error.errno == errno.EPERM and (remedy := privileges.memory_lock_remedy()):
        return Unavailable(f"the kernel refuses the {probes} probes", remedy)
    if not judged or error.errno in (errno.EPERM, errno.ENOMEM, errno.EMFILE, errno.ENFILE):
        return Unavailable(
            f"the kernel refuses the {probes} probes ({error.strerror})",
            "; ".join(["run `cmtrace doctor`, or try other --hooks", *log.splitlines()[:1]]),
        )
    system = os.uname()
    heading = f"cmtrace {VERSION} with {engine}, on Linux {system.release} {system.machine}"
    try:
        fd, path = _log_file()
        write_all(fd, f"{heading}\n{log}\n".encode())
        remedy = f"please report it, with the log in {path}"
    except OSError as unsaved:
        remedy = f"set TMPDIR to save its log ({unsaved.strerror}), and please report it"
    return ProbeBug(f"a bug in cmtrace made the verifier refuse the {probes} probes", remedy)
