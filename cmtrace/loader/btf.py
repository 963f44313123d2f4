"""BTF, the kernel's type format. Layouts are written once, in C, and read from there."""

import ctypes
import struct
from collections.abc import Mapping
from enum import IntEnum
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from cmtrace.errors import Unavailable

KERNEL_BTF = Path("/sys/kernel/btf/vmlinux")

#: A ctypes type that is made at run time.
CType = Any

Kind = IntEnum(
    "Kind",
    "INT PTR ARRAY STRUCT UNION ENUM FWD TYPEDEF VOLATILE CONST RESTRICT FUNC FUNC_PROTO VAR "
    "DATASEC FLOAT DECL_TAG TYPE_TAG ENUM64",
)
_FIXED_WORDS: dict[int, int] = {Kind.INT: 1, Kind.ARRAY: 3, Kind.VAR: 1, Kind.DECL_TAG: 1}
_WORDS_PER_MEMBER: dict[int, int] = {Kind.STRUCT: 3, Kind.UNION: 3, Kind.DATASEC: 3, Kind.ENUM64: 3}
_WORDS_PER_MEMBER |= {Kind.ENUM: 2, Kind.FUNC_PROTO: 2}
_UNSIGNED = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}
_SIGNED = {1: ctypes.c_int8, 2: ctypes.c_int16, 4: ctypes.c_int32, 8: ctypes.c_int64}
#: Of an ELF section: where its name is, where its data is, and the data's length.
_SECTION = "=I20xQQ"
_MAX_NAME, _MAX_DEPTH, _MAX_SIZE = 512, 64, 1 << 20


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


class BadTypes(Unavailable):
    def __init__(self, fault: str) -> None:
        super().__init__(f"the installed probes are damaged ({fault})", "install cmtrace again")


def _unpack(layout: str, data: bytes, at: int = 0) -> tuple[int, ...]:
    if at + struct.calcsize(layout) > len(data):
        raise BadTypes("an offset lies past their end")
    return struct.unpack_from(layout, data, at)


def _string(data: bytes, start: int) -> str:
    name, ended, _ = data[start : start + _MAX_NAME].partition(b"\0")
    if not ended:
        raise BadTypes("a name has no end")
    return name.decode(errors="replace")


def _elf_section(elf: bytes, wanted: str) -> bytes:
    table, size, count, names_index = _unpack("=40xQ10xHHH", elf)
    _, names, _ = _unpack(_SECTION, elf, table + names_index * size)
    for number in range(count):
        name, at, length = _unpack(_SECTION, elf, table + number * size)
        if _string(elf, names + name) == wanted:
            if at + length > len(elf):
                raise BadTypes("they are cut short")
            return elf[at : at + length]
    raise BadTypes(f"they have no {wanted} section")


class Btf:
    """The types in one of our objects. Whatever is wrong with them raises BadTypes."""

    def __init__(self, elf: bytes) -> None:
        self._data = _elf_section(elf, ".BTF")
        header, types, types_length, strings = _unpack("4xIIII", self._data)
        at, self._strings = header + types, header + strings
        self._types = [Type("void", 0, 0, ())]
        self._ctypes: dict[int, CType] = {}
        while at < header + types + types_length:
            name, info, size = _unpack("III", self._data, at)
            kind, members = info >> 24 & 31, info & 0xFFFF
            count = _FIXED_WORDS.get(kind) or members * _WORDS_PER_MEMBER.get(kind, 0)
            words = _unpack(f"{count}I", self._data, at + 12)
            self._types.append(Type(self._name(name), kind, size, words))
            at += 12 + 4 * count
        self._ids = {(t.kind, t.name): number for number, t in enumerate(self._types)}

    def struct(self, name: str) -> CType:
        return self._ctype(self._id(Kind.STRUCT, name))

    def enum(self, name: str) -> dict[str, int]:
        """The members, without the word that they start with: LISTEN for KIND_LISTEN."""
        words = self._types[self._id(Kind.ENUM, name)].words
        names = (self._name(offset).partition("_")[2] for offset in words[::2])
        return dict(zip(names, words[1::2], strict=True))

    def names(self, enum: str) -> dict[int, str]:
        return {number: name for name, number in self.enum(enum).items()}

    def constants(self, family: str) -> dict[str, int]:
        """Those that DEFINE_CONSTANT in bpf/engine.h has declared."""
        enums = [n for kind, n in self._ids if kind == Kind.ENUM and n.startswith(f"{family}_")]
        return {name: number for enum in enums for name, number in self.enum(enum).items()}

    def maps(self) -> dict[str, MapDefinition]:
        section = self._types[self._id(Kind.DATASEC, ".maps")]
        variables = [self._type(number, Kind.VAR) for number in section.words[::3]]
        return {v.name: self._map(self._type(v.size_or_target, Kind.STRUCT)) for v in variables}

    def _id(self, kind: Kind, name: str) -> int:
        if (kind, name) not in self._ids:
            raise BadTypes(f"they have no {kind.name.lower()} {name!r}")
        return self._ids[kind, name]

    def _type(self, number: int, kind: Kind | None = None) -> Type:
        if number >= len(self._types) or kind not in (None, self._types[number].kind):
            raise BadTypes(f"type {number} is missing, or of the wrong kind")
        return self._types[number]

    def _name(self, offset: int) -> str:
        return _string(self._data, self._strings + offset)

    def _members(self, of: Type) -> dict[str, int]:
        return dict(zip(map(self._name, of.words[::3]), of.words[1::3], strict=True))

    def _map(self, definition: Type) -> MapDefinition:
        """Each member points to a type; a number is the length of an array."""
        targets = {
            name: self._type(pointer, Kind.PTR).size_or_target
            for name, pointer in self._members(definition).items()
        }
        map_type, entries = (
            self._type(targets.get(name, 0), Kind.ARRAY).words[2]
            for name in ("type", "max_entries")
        )
        key, value = (self._ctype(targets[n]) if n in targets else None for n in ("key", "value"))
        return MapDefinition(map_type, entries, key, value)

    def _ctype(self, number: int, depth: int = 0) -> CType:
        if depth > _MAX_DEPTH:
            raise BadTypes(f"type {number} contains itself, or is nested too deeply")
        if number not in self._ctypes:
            made = self._convert(self._type(number), depth + 1)
            # ctypes can use up all memory over a huge type, or over very many empty ones.
            if not 0 < ctypes.sizeof(made) <= _MAX_SIZE:
                raise BadTypes(f"type {number} takes {ctypes.sizeof(made):,} bytes")
            self._ctypes[number] = made
        return self._ctypes[number]

    def _convert(self, of: Type, depth: int) -> CType:
        match of.kind:
            case Kind.INT | Kind.ENUM if of.size_or_target in _UNSIGNED:
                signed = of.kind == Kind.INT and of.words[0] >> 24 & 1
                return (_SIGNED if signed else _UNSIGNED)[of.size_or_target]
            case Kind.PTR:
                return ctypes.c_uint64
            case Kind.ARRAY:
                return self._ctype(of.words[0], depth) * of.words[2]
            case Kind.STRUCT | Kind.UNION:
                base = ctypes.Union if of.kind == Kind.UNION else ctypes.Structure
                fields = [(name, self._ctype(n, depth)) for name, n in self._members(of).items()]
                if any(name.startswith("_") and name.endswith("_") for name, _ in fields):
                    raise BadTypes(f"struct {of.name!r} has a member with a name of Python's own")
                made = type(of.name, (base,), {"_fields_": fields})
                offsets = tuple(getattr(made, name).offset * 8 for name, _ in fields)
                if ctypes.sizeof(made) != of.size_or_target or offsets != of.words[2::3]:
                    raise BadTypes(f"struct {of.name!r} has bit-fields, or is packed or padded")
                return made
            case Kind.TYPEDEF | Kind.VOLATILE | Kind.CONST | Kind.RESTRICT | Kind.TYPE_TAG:
                return self._ctype(of.size_or_target, depth)
        raise BadTypes(f"{of.name!r} is not a number, an array or a struct")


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
