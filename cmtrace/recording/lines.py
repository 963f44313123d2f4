"""From a file's bytes to blocks of whole lines, in bounded memory."""

import codecs
import itertools
import zlib
from collections.abc import Iterator

BLOCK = 1 << 17
MAX_LINE = 1 << 20
_GZIP_MAGIC, _GZIP_WINDOW = b"\x1f\x8b", 31


class Broken(Exception):
    """Nothing after this point can be read."""


class TooLong(Exception):
    pass


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    start = b""
    while len(start) < len(codecs.BOM_UTF8) and (block := next(blocks, b"")):
        start += block
    return start, itertools.chain([start], blocks)


def _gunzip(blocks: Iterator[bytes]) -> Iterator[bytes]:
    member = None
    for block in blocks:
        while block:
            member = member or zlib.decompressobj(_GZIP_WINDOW)
            try:
                if plain := member.decompress(block, BLOCK):
                    yield plain
            except zlib.error:
                raise Broken("its gzip data is damaged") from None
            block = member.unconsumed_tail
            if member.eof:
                block, member = member.unused_data, None
    if member:
        yield member.flush()
        if not member.eof:
            raise Broken("it is cut short")


def plain_text(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """UTF-8, whether the file is gzip or not, and whatever byte-order mark it has."""
    start, blocks = _peek(blocks)
    if start and _GZIP_MAGIC.startswith(start[:2]):
        start, blocks = _peek(_gunzip(blocks))
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield from (text.encode() for text in codecs.iterdecode(blocks, "utf-16", "replace"))
    else:
        yield next(blocks).removeprefix(codecs.BOM_UTF8)
        yield from blocks


def whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Only the last block may lack its newline."""
    rest = b""
    try:
        for block in blocks:
            end = block.rfind(b"\n") + 1
            if len(rest) + (block.index(b"\n") if end else len(block)) > MAX_LINE:
                raise TooLong
            if end:
                yield rest + memoryview(block)[:end]
                rest = b""
            rest += block[end:]
    except Broken:
        if rest:
            yield rest
        raise
    if rest:
        yield rest
