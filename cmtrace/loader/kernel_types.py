"""The types of the running kernel and its modules, which libbpf reads from their BTF."""

import ctypes
from contextlib import suppress

from cmtrace.errors import Unavailable
from cmtrace.host.syscalls import U16, U32, c_struct
from cmtrace.loader import libbpf
from cmtrace.loader.btf import KERNEL_BTF, Kind

_Type = c_struct("btf_type", name_off=U32, vlen=U16, kind=U16, size=U32)
_EnumMember = c_struct("btf_enum", name_off=U32, val=U32)


def _number_in(btf: int, name: str, kind: Kind) -> int:
    return max(int(libbpf.library().btf__find_by_name_kind(btf, name.encode(), kind)), 0)


class KernelTypes:
    """Without libbpf or BTF, as the BCC engine may be, it finds nothing."""

    def __init__(self) -> None:
        #: By module, with None for the kernel itself, on which the others build.
        self._loaded: dict[str | None, int] = {}
        # The kernel's own types never change, so these answers outlast release().
        self._structs: dict[str, bool] = {}
        self._enums: dict[str, dict[int, str]] = {}

    def has_struct(self, name: str) -> bool:
        """In the kernel itself, not in a module."""
        if name not in self._structs:
            self._structs[name] = self.number(name, Kind.STRUCT) > 0
        return self._structs[name]

    def number(self, name: str, kind: Kind) -> int:
        """That of a type in the kernel itself, or 0."""
        return _number_in(btf, name, kind) if (btf := self._load(None)) else 0

    def enum(self, name: str) -> dict[int, str]:
        """The members' names by their values. Empty if the kernel has no such enum."""
        if name not in self._enums:
            self._enums[name] = self.module_enum(name, None)
        return self._enums[name]

    def module_enum(self, name: str, module: str | None) -> dict[int, str]:
        if not (found := self._find(name, Kind.ENUM, module)):
            return {}
        btf, address = found
        count, name_at = _Type.from_address(address).vlen, libbpf.library().btf__name_by_offset
        members = (_EnumMember * count).from_address(address + ctypes.sizeof(_Type))
        return {member.val: name_at(btf, member.name_off).decode() for member in members}

    def release(self) -> None:
        """Frees some megabytes. A later question reads the types again."""
        while self._loaded:
            libbpf.library().btf__free(self._loaded.popitem()[1])

    def _find(self, name: str, kind: Kind, module: str | None = None) -> tuple[int, int] | None:
        """The BTF that has the type, and the type's address."""
        if not (btf := self._load(module) or self._load(None)):
            return None
        number = _number_in(btf, name, kind)
        return (btf, libbpf.library().btf__type_by_id(btf, number)) if number else None

    def _load(self, module: str | None) -> int | None:
        path = KERNEL_BTF.with_name(module) if module else KERNEL_BTF
        if module not in self._loaded and path.exists():
            with suppress(Unavailable), libbpf.keeping_warnings():
                base = self._load(None) if module else None
                if btf := libbpf.library().btf__parse_raw_split(bytes(path), base):
                    self._loaded[module] = btf
        return self._loaded.get(module)
