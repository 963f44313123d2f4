"""Names for addresses in the kernel's code, and addresses for names.

/proc/kallsyms has megabytes and cannot be searched, so only the lines near an address are kept.
"""

import re
from bisect import bisect
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

_SYMBOLS = Path("/proc/kallsyms")
#: No function is longer than a block, so its symbol is in the address's block or the one before.
_BLOCK_BITS = 16


@lru_cache(maxsize=16)
def _lines_near(block: int) -> bytes:
    digits = (64 - _BLOCK_BITS) // 4
    wanted = re.compile(rb"\n(?:%0*x|%0*x).*" % (digits, block - 1, digits, block))
    lines = []
    with suppress(OSError), _SYMBOLS.open("rb") as symbols:
        while chunk := symbols.read(1 << 18):
            lines += wanted.findall(b"\n" + chunk + symbols.readline())
    return b"".join(lines)


@lru_cache(maxsize=1024)
def function_at(address: int) -> str | None:
    """Without the compiler's suffix, such as .isra.0. None where the kernel hides addresses."""
    if address >> _BLOCK_BITS < 2:  # hidden addresses read as 0
        return None
    limit = b"%016x" % address
    symbols = map(bytes.split, _lines_near(address >> _BLOCK_BITS).split(b"\n"))
    before = [symbol for symbol in symbols if symbol and symbol[0] <= limit]
    if not before:
        return None
    _, kind, name, *_ = max(before, key=lambda symbol: symbol[0])
    return name.decode().partition(".")[0] or None if kind in b"tTwW" else None


def are_visible() -> bool:
    """The kernel shows every address as 0 to those who may not know them."""
    with suppress(OSError), _SYMBOLS.open("rb") as symbols:
        code = (line for line in symbols if line.split()[1] in b"tT")
        return int(next(code, b"0").split()[0], 16) != 0
    return False


def extents(functions: Collection[str]) -> Iterator[tuple[str, range]]:
    """The addresses of each, and of each part or copy that the compiler has made of it."""
    listing = b"\n" + _SYMBOLS.read_bytes()
    starts = sorted(re.findall(rb"\n(\w{16}) ", listing))
    names = "|".join(functions).encode()
    # Any other module may use the same name for something else.
    wanted = rb"\n(\w{16}) [tT] (%s)(?:\.\S+)?(?:\t\[ipv6\])?(?=\n)" % names
    for start, name in re.findall(wanted, listing):
        if (following := bisect(starts, start)) < len(starts):
            yield name.decode(), range(int(start, 16), int(starts[following], 16))
