"""The system calls that Python's library lacks."""

import ctypes
import os
import struct
import time
from contextlib import suppress
from enum import IntEnum

from cmtrace.errors import Unavailable

MACHINE = os.uname().machine
libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

_NUMBERS = {
    "x86_64": {"bpf": 321, "perf_event_open": 298, "membarrier": 324, "setns": 308},
    "aarch64": {"bpf": 280, "perf_event_open": 241, "membarrier": 283, "setns": 268},
}
_EVERYWHERE = {"fsopen": 430, "fsconfig": 431, "fsmount": 432}
_MEMBARRIER_GLOBAL = 1
_VERIFIER_LOG_BYTES = 16 << 20
#: The shortest BPF program.
RETURN_ZERO = bytes.fromhex("b700000000000000 9500000000000000")

Buffer = ctypes.Array[ctypes.c_char]


class Bpf(IntEnum):
    MAP_CREATE = 0
    MAP_LOOKUP_ELEM = 1
    MAP_UPDATE_ELEM = 2
    MAP_DELETE_ELEM = 3
    MAP_GET_NEXT_KEY = 4
    PROG_LOAD = 5
    PROG_TEST_RUN = 10
    OBJ_GET_INFO_BY_FD = 15
    RAW_TRACEPOINT_OPEN = 17
    MAP_FREEZE = 22
    MAP_LOOKUP_BATCH = 24
    ENABLE_STATS = 32


def syscall(name: str, *arguments: int | bytes | Buffer) -> int:
    if MACHINE not in _NUMBERS:
        raise Unavailable(f"cannot trace on {MACHINE}", "use an x86-64 or arm64 host")
    number = _EVERYWHERE.get(name) or _NUMBERS[MACHINE][name]
    words = [ctypes.c_long(a) if isinstance(a, int) else a for a in (number, *arguments)]
    result: int = libc.syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def buffer(content: bytes | int) -> Buffer:
    if isinstance(content, int):
        return ctypes.create_string_buffer(content)
    return ctypes.create_string_buffer(content, len(content))


def pack(layout: str, *fields: int | bytes | Buffer) -> Buffer:
    """A C struct. A buffer among the fields becomes its address, so the caller must keep it."""
    plain = [ctypes.addressof(f) if isinstance(f, ctypes.Array) else f for f in fields]
    return buffer(struct.pack(layout, *plain))


def bpf(command: Bpf, layout: str, *fields: int | bytes | Buffer) -> int:
    attributes = pack(layout, *fields)
    return syscall("bpf", command, attributes, len(attributes))


def load_program(
    name: str, program_type: int, instructions: bytes, log: Buffer | None = None
) -> int:
    code, licence = buffer(instructions), buffer(b"Dual BSD/GPL\0")
    head = (program_type, len(instructions) // 8, code, licence)
    logging = (1, len(log), log) if log else (0, 0, 0)
    return bpf(Bpf.PROG_LOAD, "IIQQIIQ8x16s", *head, *logging, name.encode()[:15])


def verifier_log(program_type: int, instructions: bytes) -> str:
    """Loads a refused program again, as keeping a log would slow every load."""
    log = buffer(_VERIFIER_LOG_BYTES)
    with suppress(OSError):
        os.close(load_program("refused", program_type, instructions, log))
    return log.value.decode(errors="replace")


def wait_for_running_programs() -> None:
    """Returns once every BPF program that is running now has ended: an RCU grace period."""
    try:
        syscall("membarrier", _MEMBARRIER_GLOBAL, 0, 0)
    except OSError:
        time.sleep(0.05)  # nohz_full kernels lack the call; a program runs for microseconds
