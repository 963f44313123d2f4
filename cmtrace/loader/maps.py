"""BPF maps. We make them, not the engine, so that objects and engines can share them."""

import ctypes
import errno
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ctypes import create_string_buffer
from typing import Any

from cmtrace.loader.bpf import Bpf, MapBatch, MapCreate, MapElement, bpf, object_name
from cmtrace.loader.btf import CType, MapDefinition

HASH, ARRAY, LRU_HASH, LPM_TRIE = 1, 2, 9, 11
NO_PREALLOC, READ_ONLY_FOR_PROGRAMS, MMAPABLE = 1, 1 << 7, 1 << 10
_NOEXIST = 1
_BATCH = 512
_NO_ROOM = (errno.E2BIG, errno.ENOSPC, errno.ENOMEM)


def _size(ctype: CType) -> int:
    return ctypes.sizeof(ctype) if ctype else 0


def _encode(ctype: CType, item: Any) -> bytes:
    return bytes(ctype(item) if isinstance(item, int) else item).ljust(_size(ctype), b"\0")


def _split(buffer: Any, size: int, count: int) -> list[bytes]:
    raw = ctypes.string_at(buffer, count * size)
    return [raw[at : at + size] for at in range(0, count * size, size)]


def _decode(ctype: CType, raw: Any) -> Any:
    item = ctype.from_buffer_copy(raw)
    return item if isinstance(item, ctypes.Structure) else item.value


class Map:
    """Keys and values are numbers or ctypes structs; bytes will do for a struct."""

    def __init__(self, name: str, definition: MapDefinition, flags: int = 0) -> None:
        map_type, self.capacity, self.key, self.value = definition
        request = MapCreate(
            map_name=object_name(name),
            map_type=map_type,
            key_size=_size(self.key),
            value_size=_size(self.value),
            max_entries=self.capacity,
            map_flags=flags,
        )
        self.fd = bpf(Bpf.MAP_CREATE, request)

    def get(self, key: Any) -> Any:
        value = create_string_buffer(_size(self.value))
        try:
            bpf(Bpf.MAP_LOOKUP_ELEM, self._element(key, value=value))
        except FileNotFoundError:
            return None
        return _decode(self.value, value)

    def store(self, key: Any, value: Any, *, replace: bool = True) -> bool:
        """Gives False if the map is full."""
        raw = create_string_buffer(_encode(self.value, value))
        request = self._element(key, value=raw, flags=0 if replace else _NOEXIST)
        try:
            bpf(Bpf.MAP_UPDATE_ELEM, request)
        except OSError as error:
            if error.errno not in (errno.EEXIST, *_NO_ROOM):
                raise
            return error.errno == errno.EEXIST
        return True

    def store_all(self, keys: bytes, values: bytes) -> int:
        """Both are packed one after another. Gives how many the map had no room for."""
        count = len(keys) // _size(self.key)
        buffers = {"keys": create_string_buffer(keys), "values": create_string_buffer(values)}
        request = MapBatch(map_fd=self.fd, count=count, **buffers)
        try:
            bpf(Bpf.MAP_UPDATE_BATCH, request)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
        return count - int(request.count)

    def delete(self, key: Any) -> None:
        with suppress(FileNotFoundError):
            bpf(Bpf.MAP_DELETE_ELEM, self._element(key))

    def is_empty(self) -> bool:
        first_key = create_string_buffer(_size(self.key))
        try:
            bpf(Bpf.MAP_GET_NEXT_KEY, MapElement(map_fd=self.fd, value=first_key))
        except FileNotFoundError:
            return True
        return False

    def items(self) -> Iterator[tuple[Any, Any]]:
        """It is safe to delete entries meanwhile."""
        for key, value in self.raw_items():
            yield _decode(self.key, key), _decode(self.value, value)

    def raw_items(self) -> Iterator[tuple[bytes, bytes]]:
        key_size, value_size = _size(self.key), _size(self.value)
        keys, values = (create_string_buffer(_BATCH * size) for size in (key_size, value_size))
        position, more = create_string_buffer(8), True
        request = MapBatch(map_fd=self.fd, out_batch=position, keys=keys, values=values)
        while more:
            request.count = _BATCH
            try:
                bpf(Bpf.MAP_LOOKUP_BATCH, request)
            except FileNotFoundError:
                more = False
            request.in_batch = position
            found = _split(keys, key_size, request.count), _split(values, value_size, request.count)
            yield from zip(*found, strict=True)

    def delete_all(self, keys: Sequence[bytes]) -> None:
        """For keys that nothing else deletes."""
        if keys:
            joined = create_string_buffer(b"".join(keys))
            bpf(Bpf.MAP_DELETE_BATCH, MapBatch(map_fd=self.fd, keys=joined, count=len(keys)))

    def take_keys(self) -> list[Any]:
        """Empties a map that serves as a set."""
        keys = [key for key, _ in self.raw_items()]
        self.delete_all(keys)
        return [_decode(self.key, key) for key in keys]

    def freeze(self) -> None:
        bpf(Bpf.MAP_FREEZE, MapElement(map_fd=self.fd))

    def shared_value(self) -> tuple[Any, mmap.mmap]:
        """The first value of an MMAPABLE array, in place, and the mapping that holds it."""
        memory = mmap.mmap(self.fd, _size(self.value))
        return self.value.from_buffer(memory), memory

    def close(self) -> None:
        os.close(self.fd)

    def _element(self, key: Any, **more: object) -> Any:
        return MapElement(map_fd=self.fd, key=_encode(self.key, key), **more)
