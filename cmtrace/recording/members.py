"""Unpacks gzip member by member. Nothing is given out before its checksum has been seen to hold."""

import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from cmtrace.errors import CmtraceError
from cmtrace.recording.decoding import HEADER_START, HEADER_TRACE
from cmtrace.recording.sources import Source

MAGIC = b"\x1f\x8b\x08"
#: The magic number, and flags whose reserved bits are clear.
MEMBER_START = re.compile(MAGIC + rb"[\0-\x1f]")
#: A file may expand to this many times its size, or to this many bytes if that is more.
MAX_EXPANSION, FREE_EXPANSION = 200, 32 << 20
_GZIP, _BARE_DEFLATE, _WINDOW = 31, -15, 1 << 15
#: The bytes before and after a member's deflate data, as cmtrace writes it.
_HEAD, _TRAILER = 10, 8
#: The bytes before deflate data that is stored as it is, as a header's is.
_STORED = 5
#: zlib copies the input that it leaves over, so it gets little at a time.
_BITE = 1 << 14
#: This many blocks of a member are kept while it is checked. A larger one is unpacked twice.
_KEPT_BLOCKS = 8


class Gap(NamedTuple):
    """Bytes of the file that gave nothing."""

    start: int
    end: int
    #: A recording ends here, in the middle of a member.
    cut: bool
    #: The events that follow may be of another recording, whose header lay in the gap.
    may_hide_header: bool


class _Unfinished(zlib.error):
    """The file ended before the member did."""


class _Unpacking:
    """The text of one member, unchecked until it ends."""

    def __init__(self, source: Source, start: int, bare: bool = False) -> None:
        """A `bare` one has no head or trailer, and may refer to text that was never there."""
        self._source, self._bare = source, bare
        self.start = self.end = start

    def __iter__(self) -> Iterator[bytes]:
        self.end = self.start
        stream = zlib.decompressobj(_GZIP)
        if self._bare:
            stream = zlib.decompressobj(_BARE_DEFLATE, bytes(_WINDOW))
        while not stream.eof:
            size = self._source.shared.block_size
            packed = self._source.read(self.end, min(size, _BITE))
            text = stream.decompress(packed, size)
            if not (packed or text):
                raise _Unfinished
            left_over = stream.unused_data if stream.eof else stream.unconsumed_tail
            self.end += len(packed) - len(left_over)
            yield text


class Members:
    """Can be iterated again, and then does not check a large member a second time."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._large_and_sound: set[int] = set()
        self._expanded = 0

    def __iter__(self) -> Iterator[bytes | Gap]:
        at = self._expanded = 0
        bad_from, unfinished = None, False
        while self._source.read(at, 1):
            member = _Unpacking(self._source, at)
            try:
                text = self._checked(member)
                if bad_from is not None:
                    yield self._gap(bad_from, at)
                    bad_from = None
                yield from filter(None, text)
            except zlib.error as error:
                if bad_from is None:
                    bad_from, unfinished = at, isinstance(error, _Unfinished)
                self._count(member.end - at)  # or false starts could each read the whole file
                # A bad member may have run on into the next, so the search starts inside it.
                at = self._next_start(at + 1)
            else:
                at = member.end
                self._source.forget(at)
        if bad_from is not None:
            cut = unfinished and self._is_cut(bad_from, at)
            yield Gap(bad_from, at, cut, may_hide_header=False)

    def _checked(self, member: _Unpacking) -> Iterable[bytes]:
        if member.start in self._large_and_sound:
            return self._counted(member)
        kept, room = [], _KEPT_BLOCKS * self._source.shared.block_size
        for text in self._counted(member):
            room -= len(text)
            if room >= 0:
                kept.append(text)
        if room >= 0:
            return kept
        self._large_and_sound.add(member.start)
        return member

    def _counted(self, member: _Unpacking) -> Iterator[bytes]:
        for text in member:
            self._count(len(text))
            yield text

    def _count(self, size: int) -> None:
        self._expanded += size
        if self._expanded > max(FREE_EXPANSION, MAX_EXPANSION * self._source.reached):
            raise CmtraceError(
                f"{self._source.name} expands to over {MAX_EXPANSION} times its size, which no "
                "recording does: if you trust it, read it with `zcat FILE | cmtrace -r -`"
            )

    def _next_start(self, at: int) -> int:
        """Or else the end of the file."""
        carried = b""
        while block := self._source.read(at, _BITE):
            if found := MEMBER_START.search(carried + block):
                return at - len(carried) + found.start()
            at, carried = at + len(block), (carried + block)[-len(MAGIC) :]
        return at

    def _gap(self, start: int, end: int) -> Gap:
        if self._source.exactly(end + _HEAD + _STORED, len(HEADER_START)) == HEADER_START:
            return Gap(start, end, self._is_cut(start, end), may_hide_header=False)
        return Gap(start, end, False, not self._is_member_of_events(start, end))

    def _is_member_of_events(self, start: int, end: int) -> bool:
        """After a few changed bits, deflate data nearly always still ends where it should."""
        if end - start <= _HEAD + _TRAILER:
            return False
        member = _Unpacking(self._source, start + _HEAD, bare=True)
        with suppress(zlib.error):
            for text in self._counted(member):
                if member.end > end or HEADER_TRACE.search(text):
                    return False
            stored = not self._source.read(start + _HEAD, 1)[0] & 0b110  # as a header is
            return member.end == end - _TRAILER and not stored
        return False

    def _is_cut(self, start: int, end: int) -> bool:
        """A damaged member can look unfinished too, but its last four bytes still give its size."""
        if not MAGIC.startswith(self._source.exactly(start, min(len(MAGIC), end - start))):
            return False
        if end - start <= _HEAD + _TRAILER:
            return True
        size = int.from_bytes(self._source.exactly(end - 4, 4), "little")
        likely = (end - start) // 2 <= size <= (end - start) * MAX_EXPANSION
        return not (likely or self._is_member_of_events(start, end))
