"""The sections that follow a record's head. All that is known of them comes from the object's BTF,
so one that is added to the C needs no code here."""

import ctypes
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from cmtrace.events import Event
from cmtrace.loader.btf import Btf, CType, unpacker
from cmtrace.model.addresses import address_text
from cmtrace.model.memo import Memo
from cmtrace.model.text import decode_name

#: Sets attributes of an object from the section at this offset of a record, and gives its end.
Copier = Callable[[Any, bytes, int], int]
Converter = Callable[[Any], object]


class Sections:
    def __init__(self, types: Btf, converters: Mapping[str, Converter]) -> None:
        """`converters` turn the bytes of a struct in a section into a value, by its name."""
        self._types = types
        self._converters = {"address": Memo(address_text).__getitem__, **converters}
        self._names = {number: name for name, number in types.constants("section").items()}
        self.head_bytes: int = types.struct("record").sections.offset
        self._read_head = unpacker(types.struct("section_head"), "type", "length").unpack_from
        self._skip = ctypes.sizeof(types.struct("section_head"))
        self._lengths = {
            number: self._skip + -(-ctypes.sizeof(types.struct(name)) // 8) * 8
            for number, name in self._names.items()
        }
        self._whole = Memo(self._copier)
        #: By kind of event, and then by a section's number, which is its first byte. Each sets the
        #: fields for which the section has a member of that name.
        self.copiers: Mapping[type[Event], Mapping[int, Copier]] = Memo(self._copiers_to)

    def sound_length(self, record: bytes) -> int:
        """Without any torn sections. A connect copies those of a drop without a lock, while another
        CPU may be writing the next drop's."""
        return self.head_bytes + sum(self._lengths[number] for number, _ in self._each(record))

    def read(self, record: bytes) -> dict[str, Any]:
        """Each section by its name, with its members as attributes."""
        found = {}
        for number, at in self._each(record):
            section = found[self._names[number]] = SimpleNamespace()
            self._whole[number](section, record, at)
        return found

    def _each(self, record: bytes) -> Iterator[tuple[int, int]]:
        """The number and offset of each section."""
        at = self.head_bytes
        while at + self._skip <= len(record):
            number, length = self._read_head(record, at)
            if length != self._lengths.get(number) or at + length > len(record):
                return
            yield number, at
            at += length

    def _copiers_to(self, kind: type[Event]) -> Mapping[int, Copier]:
        # The head gives the fields that every event has had from the first, such as `port`.
        fields = set(kind.__struct_fields__) - set(Event.__match_args__)
        return Memo(partial(self._copier_to_event, fields))

    def _copier_to_event(self, fields: Collection[str], number: int) -> Copier:
        is_phases = self._names[number] == "phases"
        return self._copier_of_phases(number) if is_phases else self._copier(number, fields)

    def _copier(self, number: int, only: Collection[str] | None = None) -> Copier:
        ctype = self._types.struct(self._names[number])
        members = {member: t for member, t in ctype._fields_ if only is None or member in only}
        scope: dict[str, Any] = {"unpack": unpacker(ctype, *members).unpack_from}
        # The function is written out, as dataclasses does it. A loop over setattr() makes a close
        # a fifth dearer to print.
        targets = ", ".join(f"to.{member}" for member in members)
        steps = [f"[{targets}] = unpack(record, at + {self._skip})"]
        for member, member_type in members.items():
            if convert := self._converter(member_type):
                scope[f"convert_{member}"] = convert
                steps.append(f"to.{member} = convert_{member}(to.{member})")
            elif not issubclass(member_type, ctypes.Array) and member_type(-1).value < 0:
                steps.append(f"if to.{member} < 0: to.{member} = None")
        steps.append(f"return at + {self._lengths[number]}")
        exec("\n    ".join(["def copy(to, record, at):", *steps]), scope)
        copy: Copier = scope["copy"]
        return copy

    def _converter(self, ctype: CType) -> Converter | None:
        if issubclass(ctype, ctypes.Structure):
            return self._converters[ctype.__name__]
        is_text = issubclass(ctype, ctypes.Array) and ctypes.sizeof(ctype._type_) == 1
        return decode_name if is_text else None

    def _copier_of_phases(self, number: int) -> Copier:
        count = len(self._types.struct("phases")().ns)
        names = [self._types.names("phase")[phase].lower() for phase in range(count)]
        unpack, length = struct.Struct(f"{self._skip}x{count}q").unpack_from, self._lengths[number]

        def copy(event: Event, record: bytes, at: int) -> int:
            spent = zip(names, unpack(record, at), strict=True)
            event.phases_ns = phases = {name: ns for name, ns in spent if ns >= 0}
            event.setup_ns = phases.pop("setup", None)
            event.runqueue_ns = phases.pop("runqueue", None)
            return at + length

        return copy
