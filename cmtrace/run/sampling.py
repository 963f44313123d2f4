"""Hands a view what is open now, as often as a small share of a CPU allows."""

import time
from collections.abc import Callable

from cmtrace.host.recent import timed
from cmtrace.model.batch import Batch, View

_PERIOD_S, _SHARE_OF_A_CPU = 1, 0.003
#: One slow sample, on a host that is short of CPU, must not leave the view stale for minutes.
_LONGEST_PERIOD_S = 30


class Sampling(View):
    """It runs in the trace's own thread, as a trace is not safe to ask from another."""

    def __init__(self, sample: Callable[[], None]) -> None:
        self._sample = sample
        sample()
        self._due_at = time.monotonic() + _PERIOD_S

    def add(self, batch: Batch) -> None:
        if (now := time.monotonic()) >= self._due_at:
            _, cost_s = timed(self._sample)
            self._due_at = now + min(max(_PERIOD_S, cost_s / _SHARE_OF_A_CPU), _LONGEST_PERIOD_S)
