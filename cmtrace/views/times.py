"""The ways in which text shows an event's time: the choices of --time-format."""

import time
from datetime import datetime
from functools import lru_cache

from cmtrace.events import NS_PER_S, parse_second, parse_time

TIME_FORMATS = ("clock", "iso", "relative", "delta")


@lru_cache(maxsize=64)
def _local_second(second: str) -> str:
    """Such as 2026-03-01T14:02:11+01:00."""
    try:
        return datetime.fromtimestamp(parse_second(second)).astimezone().isoformat()
    except ValueError, OverflowError:
        return f"{second}+00:00"


def local_date(when: str) -> str:
    return _local_second(when[:19])[:10]


def local_clock(when: str, digits: int = 3) -> str:
    return _local_second(when[:19])[11:19] + when[19 : 20 + digits]


def today() -> str:
    return time.strftime("%Y-%m-%d")


class Times:
    def __init__(self, style: str) -> None:
        self.style = style
        self.width = 32 if style == "iso" else 12
        self._origin_ns: int | None = None

    def text(self, when: str) -> str:
        if self.style == "clock":
            return local_clock(when)
        if self.style == "iso":
            local = _local_second(when[:19])
            return local[:19] + when[19:26] + local[19:]
        ns = parse_time(when)
        origin_ns = ns if self._origin_ns is None else self._origin_ns
        self._origin_ns = ns if self.style == "delta" else origin_ns
        return f"{(ns - origin_ns) / NS_PER_S:{'+' * (self.style == 'delta')}12.6f}"
