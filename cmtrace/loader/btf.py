"""BTF, the kernel's type format. Layouts are written once, in C, and read from there."""

import ctypes
import struct
from collections.abc import Mapping
from enum import IntEnum
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

KERNEL_BTF = Path("/sys/kernel/btf/vmlinux")

#: A ctypes type that is made at run time.
CType = Any

Kind = IntEnum(
    "Kind",
    "INT PTR ARRAY STRUCT UNION ENUM FWD TYPEDEF VOLATILE CONST RESTRICT FUNC FUNC_PROTO VAR "
    "DATASEC FLOAT DECL_TAG TYPE_TAG ENUM64",
)
_FIXED_WORDS = {Kind.INT: 1, Kind.ARRAY: 3, Kind.VAR: 1, Kind.DECL_TAG: 1}
_WORDS_PER_MEMBER = {Kind.STRUCT: 3, Kind.UNION: 3, Kind.DATASEC: 3, Kind.ENUM64: 3}
_WORDS_PER_MEMBER |= {Kind.ENUM: 2, Kind.FUNC_PROTO: 2}
_UNSIGNED = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}
_SIGNED = {1: ctypes.c_int8, 2: ctypes.c_int16, 4: ctypes.c_int32, 8: ctypes.c_int64}


class Type(NamedTuple):
    name: str
    kind: int
    size_or_target: int
    words: tuple[int, ...]


class MapDefinition(NamedTuple):
    map_type: int
    entries: int
    key: CType
    value: CType


def _areas(data: bytes) -> tuple[int, int, int]:
    """Where the types start and end, and where the strings start."""
    header, types, types_length, strings = struct.unpack_from("4xIIII", data)
    return header + types, header + types + types_length, header + strings


def _string(data: bytes, start: int) -> str:
    return data[start : data.index(0, start)].decode()


def _elf_section(elf: bytes, wanted: str) -> bytes:
    table, size, count, names_index = struct.unpack_from("=40xQ10xHHH", elf)
    sections = [struct.unpack_from("=I20xQQ", elf, table + n * size) for n in range(count)]
    names = sections[names_index][1]
    return next(
        elf[at : at + n] for name, at, n in sections if _string(elf, names + name) == wanted
    )


class Btf:
    """The types in one of our objects."""

    def __init__(self, elf: bytes) -> None:
        self._data = _elf_section(elf, ".BTF")
        at, end, self._strings = _areas(self._data)
        self._types = [Type("void", 0, 0, ())]
        self._ctypes: dict[int, CType] = {}
        while at < end:
            name, info, size = struct.unpack_from("III", self._data, at)
            kind, members = info >> 24 & 31, info & 0xFFFF
            count = _FIXED_WORDS.get(kind) or members * _WORDS_PER_MEMBER.get(kind, 0)
            words = struct.unpack_from(f"{count}I", self._data, at + 12)
            self._types.append(Type(self._name(name), kind, size, words))
            at += 12 + 4 * count
        self._ids = {(t.kind, t.name): number for number, t in enumerate(self._types)}

    def struct(self, name: str) -> CType:
        return self._ctype(self._ids[Kind.STRUCT, name])

    def enum(self, name: str) -> dict[str, int]:
        """The members, without the word that they start with: LISTEN for KIND_LISTEN."""
        words = self._types[self._ids[Kind.ENUM, name]].words
        names = (self._name(offset).partition("_")[2] for offset in words[::2])
        return dict(zip(names, words[1::2], strict=True))

    def names(self, enum: str) -> dict[int, str]:
        return {number: name for name, number in self.enum(enum).items()}

    def constants(self, family: str) -> dict[str, int]:
        """Those that DEFINE_CONSTANT in bpf/engine.h has declared."""
        enums = [n for kind, n in self._ids if kind == Kind.ENUM and n.startswith(f"{family}_")]
        return {name: number for enum in enums for name, number in self.enum(enum).items()}

    def maps(self) -> dict[str, MapDefinition]:
        variables = [
            self._types[n] for n in self._types[self._ids[Kind.DATASEC, ".maps"]].words[::3]
        ]
        return {v.name: self._map(self._types[v.size_or_target]) for v in variables}

    def _name(self, offset: int) -> str:
        return _string(self._data, self._strings + offset)

    def _members(self, of: Type) -> dict[str, int]:
        return dict(zip(map(self._name, of.words[::3]), of.words[1::3], strict=True))

    def _map(self, definition: Type) -> MapDefinition:
        """Each member points to a type; a number is the length of an array."""
        targets = {
            name: self._ctype(self._types[pointer].size_or_target)
            for name, pointer in self._members(definition).items()
        }
        numbers = (targets["type"]._length_, targets["max_entries"]._length_)
        return MapDefinition(*numbers, targets.get("key"), targets.get("value"))

    def _ctype(self, number: int) -> CType:
        if number not in self._ctypes:
            self._ctypes[number] = self._convert(self._types[number])
        return self._ctypes[number]

    def _convert(self, of: Type) -> CType:
        match of.kind:
            case Kind.INT:
                return (_SIGNED if of.words[0] >> 24 & 1 else _UNSIGNED)[of.size_or_target]
            case Kind.ENUM:
                return _UNSIGNED[of.size_or_target]
            case Kind.PTR:
                return ctypes.c_uint64
            case Kind.ARRAY:
                return self._ctype(of.words[0]) * of.words[2]
            case Kind.STRUCT | Kind.UNION:
                base = ctypes.Union if of.kind == Kind.UNION else ctypes.Structure
                fields = [(name, self._ctype(n)) for name, n in self._members(of).items()]
                made = type(of.name, (base,), {"_fields_": fields})
                if ctypes.sizeof(made) != of.size_or_target:
                    raise TypeError(f"struct {of.name} has bit-fields or is packed")
                return made
        return self._ctype(of.size_or_target)


def filled(ctype: CType, values: Mapping[str, Any]) -> Any:
    """A struct with these members. One that is itself a struct is given as a mapping too."""
    types = dict(ctype._fields_)
    members = {
        name: filled(types[name], value) if isinstance(value, Mapping) else types[name](value)
        for name, value in values.items()
    }
    return ctype(**members)


def locate(ctype: CType, path: str) -> tuple[int, CType]:
    """The offset and type of a member such as "id.tuple.lport"."""

    def descend(found: tuple[int, CType], name: str) -> tuple[int, CType]:
        offset, outer = found
        return offset + getattr(outer, name).offset, dict(outer._fields_)[name]

    return reduce(descend, path.split("."), (0, ctype))


def unpacker(ctype: CType, *paths: str, size: int | None = None) -> struct.Struct:
    """Reads these members, in the struct's order, far faster than ctypes does. A member that is
    no number comes as bytes, as does a span such as "tuple.laddr:tuple.netns"."""
    layout, at = "=", 0
    for path in paths:
        first, _, last = path.partition(":")
        start, _ = locate(ctype, first)
        offset, member = locate(ctype, last or first)
        end = offset + ctypes.sizeof(member)
        if last or issubclass(member, ctypes.Structure | ctypes.Union | ctypes.Array):
            code = f"{end - start}s"
        else:
            code = {"l": "q", "L": "Q"}.get(member._type_, member._type_)
        layout += f"{start - at}x{code}"
        at = end
    return struct.Struct(f"{layout}{(size or ctypes.sizeof(ctype)) - at}x")
