"""Small objects with made-up types, and a use of all that the BTF parser offers."""

import struct
from itertools import count

from cmtrace.loader.btf import Btf, Kind

_NAMES = b"\0int\0pair\0a\0b\0kind\0KIND_A\0type\0max_entries\0value\0table\0.maps\0_fields_\0"


def name(text):
    return _NAMES.index(f"\0{text}\0".encode()) + 1 if text else 0


def entry(kind, called="", size_or_target=0, words=(), members=0):
    head = (name(called), kind << 24 | members, size_or_target)
    return struct.pack(f"{3 + len(words)}I", *head, *words)


def record(called, size, step=4, **members):
    """Each member but the last takes `step` bytes."""
    placed = zip(members.items(), count(0, 8 * step), strict=False)
    words = [word for (each, number), bit in placed for word in (name(each), number, bit)]
    return entry(Kind.STRUCT, called, size, words, len(members))


def array(element, length):
    return entry(Kind.ARRAY, words=(element, 1, length))


#: By their numbers.
TYPES = {
    1: entry(Kind.INT, "int", 4, [32]),
    2: array(1, 2),
    3: entry(Kind.TYPEDEF, "a", 2),
    4: record("pair", 12, a=1, b=3),
    5: entry(Kind.ENUM, "kind", 4, [name("KIND_A"), 7], members=1),
    6: entry(Kind.PTR, "", 2),
    7: entry(Kind.PTR, "", 4),
    8: record("", 24, 8, type=6, max_entries=6, value=7),
    9: entry(Kind.VAR, "table", 8, [1]),
    10: entry(Kind.DATASEC, ".maps", 0, [9, 0, 24], members=1),
}


def section(types=TYPES):
    body = b"".join(types.values())
    header = struct.pack("HBx5I", 0xEB9F, 1, 24, 0, len(body), len(body), len(_NAMES))
    return header + body + _NAMES


def elf(btf):
    """An object that has nothing but this section."""
    names = b"\0.BTF\0\0\0"
    header = struct.pack("=4s36xQ10xHHH", b"\x7fELF", 64, 64, 2, 0)
    table = struct.pack("=I20xQQ24xI20xQQ24x", 0, 192, len(names), 1, 200, len(btf))
    return header + table + names + btf


def questions(types: Btf):
    """Each takes no argument."""
    yield types.maps
    for kind, called in list(types._ids):
        if kind == Kind.STRUCT:
            yield lambda called=called: types.struct(called)
        if kind == Kind.ENUM:
            yield lambda called=called: types.names(called)
    yield lambda: types.constants("kind")
