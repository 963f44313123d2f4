"""From a file's bytes to blocks of whole lines, in bounded memory."""

import codecs
import itertools
import re
from collections.abc import Iterator

from cmtrace.recording import foreign
from cmtrace.recording.members import MAGIC, MEMBER_START, Gap, Members
from cmtrace.recording.sources import Source

MAX_LINE = 1 << 20
#: A crash or a bad disk leaves runs of NUL bytes. They count towards this, and not the line.
MAX_HOLE = 1 << 28
#: The shortest run that counts as a hole, which can cover a whole line.
HOLE = b"\0" * 32
_EVENT_OR_MEMBER = re.compile(rb'(?P<event>"event"\s?:)|' + MEMBER_START.pattern)
Pieces = Iterator[bytes | Gap]


class TooLong(Exception):
    pass


class Lines:
    """A file's lines in UTF-8, gzip or not, and a Gap wherever some are lost."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._members = Members(source)
        #: The first bytes of the text, by which a file of another kind can be named.
        self.start = b""

    def __iter__(self) -> Pieces:
        """Only the last block may lack its newline. No line is joined across a gap."""
        self.start, rest, hole = b"", bytearray(), 0
        for block in _utf8(iter(self._members) if self._is_gzip() else self._plain()):
            if isinstance(block, Gap):
                rest.clear()
                yield block
                continue
            self.start += block[: foreign.START - len(self.start)]
            end = block.rfind(b"\n") + 1
            head = block.index(b"\n") if end else len(block)
            if len(rest) + head > MAX_LINE:
                line = _without_hole(rest + block[:head])
                hole += len(rest) + head - len(line)
                if len(line) > MAX_LINE or hole > MAX_HOLE:
                    raise TooLong
                rest, block, end = line, block[head:], max(end - head, 0)
            if end:
                yield b"".join((rest, memoryview(block)[:end]))
                rest, hole = bytearray(), 0
            rest += block[end:]
        if rest:
            yield bytes(rest)

    def _plain(self) -> Pieces:
        at = 0
        while block := self.source.read(at):
            at += len(block)
            self.source.forget(at)
            yield block

    def _is_gzip(self) -> bool:
        """The magic number may be what is damaged, so a later member counts too."""
        seen = self.source.exactly(0, len(MAGIC))
        if seen and MAGIC.startswith(seen):
            return True
        while len(seen) < MAX_LINE and (block := self.source.read(len(seen))):
            searched = max(len(seen) - len('"event" :'), 0)
            seen += block
            if foreign.advice(seen[: foreign.START]):
                return False
            if found := _EVENT_OR_MEMBER.search(seen, searched):
                return not found["event"]
        return self.source.path.suffix == ".gz" and b"\0\0" in seen


def _without_hole(line: bytearray) -> bytearray:
    first = line.find(HOLE)
    return line if first < 0 else line[:first] + HOLE + line[line.rindex(0) + 1 :]


def _utf8(pieces: Pieces) -> Pieces:
    """Without the byte-order mark, by which UTF-16 is known."""
    start = b""
    for piece in pieces:
        if isinstance(piece, Gap):
            pieces = itertools.chain([piece], pieces)
            break
        if len(start := start + piece) >= len(codecs.BOM_UTF8):
            break
    if not start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return itertools.chain([start.removeprefix(codecs.BOM_UTF8)], pieces)
    decode = codecs.getincrementaldecoder("utf-16")("replace").decode
    pieces = itertools.chain([start], pieces)
    return (piece if isinstance(piece, Gap) else decode(piece).encode() for piece in pieces)
