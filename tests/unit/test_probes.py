"""Limits that only some kernels enforce, checked on the compiled objects."""

import struct

import pytest

from cmtrace.loader.btf import Btf, Kind
from cmtrace.loader.objects import DIRECTORY

_FRAME_POINTER, _MOVE, _ADD, _FUNCTION, _SYMBOLS = 10, 0xBF, 0x07, 2, 2
_ATOMICS, _CALL, _LAST_HELPER_OF_5_10, _GLOBAL = (0xC3, 0xDB), 0x85, 155, 1


def functions(path, only_global=False):
    """The name, section's name and instructions of each."""
    elf = path.read_bytes()
    table, count, names = struct.unpack_from("<40xQ12xHH", elf)
    sections = [struct.unpack_from("<II16xQQI", elf, table + 64 * n) for n in range(count)]

    def text(section, at):
        return elf[sections[section][2] + at :].partition(b"\0")[0].decode()

    _, _, start, size, strings = next(each for each in sections if each[1] == _SYMBOLS)
    for name, info, index, at, length in struct.iter_unpack("<IBxHQQ", elf[start : start + size]):
        if info & 15 == _FUNCTION and (info >> 4 == _GLOBAL or not only_global):
            code = elf[sections[index][2] + at :][:length]
            yield text(strings, name), text(names, sections[index][0]), code


def frame_bytes(code):
    deepest, after_move = 0, False
    for opcode, registers, offset, immediate in struct.iter_unpack("<BBhi", code):
        if _FRAME_POINTER in divmod(registers, 16):
            deepest = max(deepest, -offset)
        if after_move and opcode == _ADD:
            deepest = max(deepest, -immediate)
        after_move = opcode == _MOVE and registers >> 4 == _FRAME_POINTER
    return deepest


@pytest.mark.parametrize("name", ["tcp.x86_64", "tcp.plain.x86_64", "tcp.aarch64"])
def test_an_entry_point_and_a_subprogram_fit_the_stack_together(name):
    found = list(functions(DIRECTORY / f"{name}.o"))
    assert max(frame_bytes(code) for _, _, code in found) > 64  # the measure finds frames at all
    too_large = {
        name: frame_bytes(code)
        for name, section, code in found
        if frame_bytes(code) > (128 if section == ".text" else 256)
    }
    assert too_large == {}


@pytest.mark.parametrize("name", ["tcp.x86_64", "tcp.aarch64", "rdma.x86_64", "rdma.aarch64"])
def test_no_instruction_or_helper_is_newer_than_linux_5_10(name):
    code = b"".join(code for _, _, code in functions(DIRECTORY / f"{name}.o"))
    instructions = list(struct.iter_unpack("<BBhi", code))
    # Of the atomics, 5.10 has only the addition that gives no result: operation 0.
    assert {operation for opcode, _, _, operation in instructions if opcode in _ATOMICS} == {0}
    helpers = [n for opcode, source, _, n in instructions if opcode == _CALL and not source]
    assert 0 < min(helpers) <= max(helpers) <= _LAST_HELPER_OF_5_10


@pytest.mark.parametrize("name", ["tcp", "rdma"])
def test_a_global_function_takes_only_numbers_as_linux_5_10_demands(name):
    path = DIRECTORY / f"{name}.x86_64.o"
    exported = {name for name, section, _ in functions(path, True) if section == ".text"}
    types = Btf(path.read_bytes())._types
    arguments = [
        types[number]
        for each in types
        if each.kind == Kind.FUNC and each.name in exported
        for number in types[each.size_or_target].words[1::2]
    ]
    assert arguments and {each.name for each in arguments} <= {"u32", "u64", "int"}
