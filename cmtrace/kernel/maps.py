"""BPF maps. We make them, not the engine, so that objects and engines can share them."""

import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from cmtrace.kernel.btf import CType, MapDefinition
from cmtrace.kernel.syscalls import Bpf, Buffer, bpf, buffer, pack, syscall

HASH, ARRAY, LPM_TRIE = 1, 2, 11
NO_PREALLOC, READ_ONLY_FOR_PROGRAMS, MMAPABLE = 1, 1 << 7, 1 << 10
_NOEXIST = 1
_BATCH = 512


def _size(ctype: CType) -> int:
    return ctypes.sizeof(ctype) if ctype else 0


def _encode(ctype: CType, item: Any) -> Buffer:
    return buffer(bytes(ctype(item) if isinstance(item, int) else item).ljust(_size(ctype), b"\0"))


def _decode(ctype: CType, raw: Buffer, index: int = 0) -> Any:
    item = ctype.from_buffer_copy(raw, index * _size(ctype))
    return item if isinstance(item, ctypes.Structure) else item.value


class Map:
    """Keys and values are numbers or ctypes structs; bytes will do for a struct."""

    def __init__(self, name: str, definition: MapDefinition, flags: int = 0) -> None:
        map_type, self.capacity, self.key, self.value = definition
        shape = (map_type, _size(self.key), _size(self.value), self.capacity, flags)
        self.fd = bpf(Bpf.MAP_CREATE, "IIIII8x16s", *shape, name.encode()[:15])

    def get(self, key: Any) -> Any:
        value = buffer(_size(self.value))
        try:
            bpf(Bpf.MAP_LOOKUP_ELEM, "IQQ", self.fd, _encode(self.key, key), value)
        except FileNotFoundError:
            return None
        return _decode(self.value, value)

    def store(self, key: Any, value: Any, *, replace: bool = True) -> bool:
        """Gives False if the map is full."""
        entry = (_encode(self.key, key), _encode(self.value, value))
        try:
            bpf(Bpf.MAP_UPDATE_ELEM, "IQQQ", self.fd, *entry, 0 if replace else _NOEXIST)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.E2BIG, errno.ENOSPC, errno.ENOMEM):
                raise
            return error.errno == errno.EEXIST
        return True

    def delete(self, key: Any) -> None:
        with suppress(FileNotFoundError):
            bpf(Bpf.MAP_DELETE_ELEM, "IQ", self.fd, _encode(self.key, key))

    def is_empty(self) -> bool:
        try:
            bpf(Bpf.MAP_GET_NEXT_KEY, "IQQ", self.fd, 0, buffer(_size(self.key)))
        except FileNotFoundError:
            return True
        return False

    def items(self) -> Iterator[tuple[Any, Any]]:
        """It is safe to delete entries meanwhile."""
        keys, values = buffer(_BATCH * _size(self.key)), buffer(_BATCH * _size(self.value))
        position, first, more = buffer(8), True, True
        while more:
            request = pack(
                "QQQQII", 0 if first else position, position, keys, values, _BATCH, self.fd
            )
            try:
                syscall("bpf", Bpf.MAP_LOOKUP_BATCH, request, len(request))
            except FileNotFoundError:
                more = False
            first = False
            for index in range(struct.unpack_from("32xI", request)[0]):
                yield _decode(self.key, keys, index), _decode(self.value, values, index)

    def freeze(self) -> None:
        bpf(Bpf.MAP_FREEZE, "I", self.fd)

    def shared_value(self) -> tuple[Any, mmap.mmap]:
        """The first value of an MMAPABLE array, in place, and the mapping that holds it."""
        memory = mmap.mmap(self.fd, mmap.PAGESIZE)
        return self.value.from_buffer(memory), memory

    def close(self) -> None:
        os.close(self.fd)
