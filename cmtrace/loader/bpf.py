"""The bpf() system call. Each struct is one command's part of union bpf_attr, in <linux/bpf.h>.

libbpf wraps these too, but the BCC engine must work without it.
"""

import ctypes
import os
import time
from contextlib import suppress
from ctypes import c_char, create_string_buffer
from enum import IntEnum
from typing import Any

from cmtrace.host.syscalls import BUFFER, BYTES, U32, U64, c_struct, syscall

#: The shortest BPF program.
RETURN_ZERO = bytes.fromhex("b700000000000000 9500000000000000")
INSTRUCTION_BYTES = 8
_NAME = c_char * 16
_MEMBARRIER_GLOBAL = 1
_VERIFIER_LOG_BYTES = 16 << 20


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
    MAP_UPDATE_BATCH = 26
    MAP_DELETE_BATCH = 27
    ENABLE_STATS = 32


# fmt: off
MapCreate = c_struct(
    "MapCreate", map_type=U32, key_size=U32, value_size=U32, max_entries=U32, map_flags=U32,
    inner_map_fd=U32, numa_node=U32, map_name=_NAME,
)
MapElement = c_struct("MapElement", map_fd=U32, key=BYTES, value=BUFFER, flags=U64)
MapBatch = c_struct(
    "MapBatch", in_batch=BUFFER, out_batch=BUFFER, keys=BUFFER, values=BUFFER, count=U32,
    map_fd=U32,
)
RawTracepoint = c_struct("RawTracepoint", name=BYTES, prog_fd=U32)
_ProgramLoad = c_struct(
    "ProgramLoad", prog_type=U32, insn_cnt=U32, insns=BYTES, license=BYTES, log_level=U32,
    log_size=U32, log_buf=BUFFER, kern_version=U32, prog_flags=U32, prog_name=_NAME,
    prog_ifindex=U32, expected_attach_type=U32, prog_btf_fd=U32, func_info_rec_size=U32,
    func_info=BYTES, func_info_cnt=U32, line_info_rec_size=U32, line_info=BYTES,
    line_info_cnt=U32, attach_btf_id=U32,
)
_TestRun = c_struct(
    "TestRun", prog_fd=U32, retval=U32, data_size_in=U32, data_size_out=U32, data_in=BYTES,
    data_out=BUFFER, repeat=U32, duration=U32, ctx_size_in=U32, ctx_size_out=U32, ctx_in=BYTES,
)
_ProgramInfo = c_struct(
    "bpf_prog_info", earlier_members=c_char * 192, run_time_ns=U64, run_cnt=U64,
    recursion_misses=U64,
)
_InfoRequest = c_struct("InfoRequest", bpf_fd=U32, info_len=U32, info=ctypes.POINTER(_ProgramInfo))
_EnableStats = c_struct("EnableStats", type=U32)
# fmt: on


def bpf(command: Bpf, attributes: ctypes.Structure) -> int:
    return syscall("bpf", command, attributes, ctypes.sizeof(attributes))


def object_name(name: str) -> bytes:
    """As much as the kernel keeps of a map's or program's name."""
    return name.encode()[: ctypes.sizeof(_NAME) - 1]


def load_program(name: str, program_type: int, instructions: bytes, **more: object) -> int:
    request = _ProgramLoad(
        prog_name=object_name(name),
        prog_type=program_type,
        insns=instructions,
        insn_cnt=len(instructions) // INSTRUCTION_BYTES,
        license=b"Dual BSD/GPL",
        **more,
    )
    return bpf(Bpf.PROG_LOAD, request)


def verifier_log(program_type: int, instructions: bytes) -> str:
    """Loads a refused program again, as keeping a log would slow every load."""
    log = create_string_buffer(_VERIFIER_LOG_BYTES)
    logging = {"log_level": 1, "log_size": len(log), "log_buf": log}
    with suppress(OSError):
        os.close(load_program("refused", program_type, instructions, **logging))
    return log.value.decode(errors="replace")


def run_program(program: int, *arguments: int) -> None:
    """Runs a raw tracepoint's program once, in the calling thread."""
    context = bytes((U64 * len(arguments))(*arguments))
    request = _TestRun(prog_fd=program, ctx_in=context or None, ctx_size_in=len(context))
    bpf(Bpf.PROG_TEST_RUN, request)


def program_info(program: int) -> Any:
    info = _ProgramInfo()
    request = _InfoRequest(bpf_fd=program, info_len=ctypes.sizeof(info), info=ctypes.pointer(info))
    bpf(Bpf.OBJ_GET_INFO_BY_FD, request)
    return info


def enable_statistics() -> int:
    """The kernel counts and times every program's runs until this descriptor is closed."""
    return bpf(Bpf.ENABLE_STATS, _EnableStats())


def wait_for_running_programs() -> None:
    """Returns once every BPF program that is running now has ended: an RCU grace period."""
    try:
        syscall("membarrier", _MEMBARRIER_GLOBAL, 0, 0)
    except OSError:
        time.sleep(0.05)  # nohz_full kernels lack the call; a program runs for microseconds
