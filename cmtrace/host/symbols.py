"""Names for addresses in the kernel's code.

/proc/kallsyms has megabytes and cannot be searched, so only the lines near an address are kept.
"""

import re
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
