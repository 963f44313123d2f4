"""The system calls that Python's library lacks, and the C structs that they take."""

import ctypes
import os
from typing import Any

from cmtrace.errors import Unavailable

MACHINE = os.uname().machine
libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

U8, U16, U32, U64 = ctypes.c_uint8, ctypes.c_uint16, ctypes.c_uint32, ctypes.c_uint64
#: A pointer to bytes that the kernel only reads, and one to a buffer that it may fill.
BYTES, BUFFER = ctypes.c_char_p, ctypes.POINTER(ctypes.c_char)

_NUMBERS = {
    "x86_64": {"bpf": 321, "perf_event_open": 298, "membarrier": 324},
    "aarch64": {"bpf": 280, "perf_event_open": 241, "membarrier": 283},
}
_EVERYWHERE = {"pidfd_open": 434, "fsopen": 430, "fsconfig": 431, "fsmount": 432}


def c_struct(name: str, /, **members: Any) -> Any:
    """A struct of the kernel's, or its start. To set a member that it lacks is an error."""
    return type(name, (ctypes.Structure,), {"_fields_": [*members.items()], "__slots__": ()})


def syscall(name: str, *arguments: int | bytes | ctypes.Structure) -> int:
    """A struct is passed by its address."""
    if MACHINE not in _NUMBERS:
        raise Unavailable(f"cannot trace on {MACHINE}", "use an x86-64 or arm64 host")
    number = _EVERYWHERE.get(name) or _NUMBERS[MACHINE][name]
    result: int = libc.syscall(*map(_word, (number, *arguments)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _word(argument: int | bytes | ctypes.Structure) -> object:
    if isinstance(argument, ctypes.Structure):
        return ctypes.byref(argument)
    return ctypes.c_long(argument) if isinstance(argument, int) else argument
