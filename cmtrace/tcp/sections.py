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

#: Sets attributes of an object from the section that starts at this offset of a record.
Copier = Callable[[Any, bytes, int], None]
Converter = Callable[[Any], object]


def _known(number: int) -> int | None:
    return number if number >= 0 else None


class Sections:
    def __init__(self, types: Btf, converters: Mapping[str, Converter]) -> None:
        """`converters` turn the bytes of a struct in a section into a value, by its name."""
        self._types = types
        self._converters = {"address": Memo(address_text).__getitem__, **converters}
        self._names = {number: name for name, number in types.constants("section").items()}
        self.head_bytes: int = types.struct("record").sections.offset
        self._read_head = unpacker(types.struct("section_head"), "type", "length").unpack_from
        self._skip = ctypes.sizeof(types.struct("section_head"))
        self._least_bytes = {
            number: self._skip + ctypes.sizeof(types.struct(name))
            for number, name in self._names.items()
        }
        self._whole = Memo(self._copier)
        self._fillers = Memo(self._filler_of_kind)

    def filler(self, kind: type[Event]) -> Callable[[Event, bytes], None]:
        """It sets each field of an event for which its record has a member of that name."""
        return self._fillers[kind]

    def well_formed(self, record: bytes) -> bytes:
        """Without any torn sections. A connect copies those of a drop without a lock, while another
        CPU may be writing the next drop's."""
        return record[: max((end for _, _, end in self._each(record)), default=self.head_bytes)]

    def read(self, record: bytes) -> dict[str, Any]:
        """Each section by its name, with its members as attributes."""
        found = {}
        for name, start, _ in self._each(record):
            found[name] = SimpleNamespace()
            self._whole[name](found[name], record, start)
        return found

    def _each(self, record: bytes) -> Iterator[tuple[str, int, int]]:
        """The name of each section, the start of its struct, and its end."""
        at = self.head_bytes
        while at + self._skip <= len(record):
            number, length = self._read_head(record, at)
            if not self._least_bytes.get(number, length + 1) <= length <= len(record) - at:
                return
            yield self._names[number], at + self._skip, at + length
            at += length

    def _filler_of_kind(self, kind: type[Event]) -> Callable[[Event, bytes], None]:
        # The head gives the fields that every event has had from the first, such as `port`.
        fields = set(kind.__struct_fields__) - set(Event.__match_args__)
        copiers = Memo(partial(self._copier_to_event, fields))
        read_head, head_bytes, skip = self._read_head, self.head_bytes, self._skip

        def fill(event: Event, record: bytes) -> None:
            at = head_bytes
            while at < len(record):
                number, length = read_head(record, at)
                copiers[number](event, record, at + skip)
                at += length

        return fill

    def _copier_to_event(self, fields: Collection[str], number: int) -> Copier:
        name = self._names[number]
        return self._copier_of_phases() if name == "phases" else self._copier(name, fields)

    def _copier(self, name: str, only: Collection[str] | None = None) -> Copier:
        ctype = self._types.struct(name)
        members = {member: t for member, t in ctype._fields_ if only is None or member in only}
        converters = {m: convert for m, t in members.items() if (convert := self._converter(t))}
        # The function is written out, as dataclasses does it. A loop over setattr() makes a close
        # a fifth dearer to print.
        steps = [f"[{', '.join(f'to.{member}' for member in members)}] = unpack(record, at)"]
        steps += [f"to.{member} = convert_{member}(to.{member})" for member in converters]
        scope: dict[str, Any] = {f"convert_{m}": convert for m, convert in converters.items()}
        scope["unpack"] = unpacker(ctype, *members).unpack_from
        exec(f"def copy(to, record, at): {'; '.join(steps)}", scope)
        copy: Copier = scope["copy"]
        return copy

    def _converter(self, ctype: CType) -> Converter | None:
        if issubclass(ctype, ctypes.Structure):
            return self._converters[ctype.__name__]
        if issubclass(ctype, ctypes.Array):
            return decode_name if ctypes.sizeof(ctype._type_) == 1 else None
        return _known if ctype(-1).value < 0 else None

    def _copier_of_phases(self) -> Copier:
        count = len(self._types.struct("phases")().ns)
        names = [self._types.names("phase")[number].lower() for number in range(count)]
        unpack = struct.Struct(f"{count}q").unpack_from

        def copy(event: Event, record: bytes, offset: int) -> None:
            spent = zip(names, unpack(record, offset), strict=True)
            event.phases_ns = phases = {name: ns for name, ns in spent if ns >= 0}
            event.setup_ns = phases.pop("setup", None)
            event.runqueue_ns = phases.pop("runqueue", None)

        return copy
