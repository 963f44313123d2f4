"""Limits that only some kernels enforce, checked on the compiled objects."""

import struct

import pytest

from cmtrace.kernel.objects import DIRECTORY

_FRAME_POINTER, _MOVE, _ADD, _FUNCTION, _SYMBOLS = 10, 0xBF, 0x07, 2, 2


def functions(path):
    """The name, section's name and instructions of each."""
    elf = path.read_bytes()
    table, count, names = struct.unpack_from("<40xQ12xHH", elf)
    sections = [struct.unpack_from("<II16xQQI", elf, table + 64 * n) for n in range(count)]

    def text(section, at):
        return elf[sections[section][2] + at :].partition(b"\0")[0].decode()

    _, _, start, size, strings = next(each for each in sections if each[1] == _SYMBOLS)
    for name, info, index, at, length in struct.iter_unpack("<IBxHQQ", elf[start : start + size]):
        if info & 15 == _FUNCTION:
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


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_an_entry_point_and_a_subprogram_fit_the_stack_together(machine):
    found = list(functions(DIRECTORY / f"tcp.{machine}.o"))
    assert max(frame_bytes(code) for _, _, code in found) > 256
    too_large = {
        name: frame_bytes(code)
        for name, section, code in found
        if frame_bytes(code) > (128 if section == ".text" else 384)
    }
    assert too_large == {}
