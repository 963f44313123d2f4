"""Answers that are kept for longer the more they cost, so a large host is asked less often."""

import time
from collections.abc import Callable, Hashable
from typing import Any

#: Renewing one answer may use this share of the time.
_SHARE = 0.02
_SWEEP_S = 0.5


def timed[T](work: Callable[[], T]) -> tuple[T, float]:
    """Its result, and the CPU time that it took. It may use a thread, while others run too."""
    began, working = time.monotonic(), time.process_time()
    result = work()
    return result, min(time.process_time() - working, time.monotonic() - began)


class Recent:
    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[float, Any]] = {}
        self._sweep_at = 0.0

    def get[T](self, key: Hashable, ask: Callable[[], T], at_least_s: float = 0) -> T:
        now = time.monotonic()
        if now > self._sweep_at:
            self._kept = {other: kept for other, kept in self._kept.items() if kept[0] >= now}
            self._sweep_at = now + _SWEEP_S
        if key not in self._kept or self._kept[key][0] < now:
            answer, cost_s = timed(ask)
            self._kept[key] = time.monotonic() + max(at_least_s, cost_s / _SHARE), answer
        kept: T = self._kept[key][1]
        return kept
