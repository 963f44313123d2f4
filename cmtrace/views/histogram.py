"""Durations in the buckets of cmtrace/model/buckets.py, with their percentiles."""

import math
from collections import Counter
from collections.abc import Iterator

from cmtrace.model.batch import Timing
from cmtrace.model.buckets import bucket_end
from cmtrace.model.text import duration

_BAR = 40


class Histogram:
    def __init__(self) -> None:
        self.samples: Counter[int] = Counter()
        self.sum_ns = 0
        self._largest: dict[int, int] = {}

    def add(self, timing: Timing) -> None:
        self._add(timing.bucket_ns, timing.samples, timing.max_ns)
        self.sum_ns += timing.sum_ns

    def merge(self, other: Histogram) -> None:
        for bucket_ns, samples in other.samples.items():
            self._add(bucket_ns, samples, other._largest[bucket_ns])
        self.sum_ns += other.sum_ns

    @property
    def max_ns(self) -> int:
        return max(self._largest.values())

    def percentile(self, percent: int) -> int:
        """By nearest rank. A bucket's middle is within 9% of all that is in it."""
        rank = math.ceil(self.samples.total() * percent / 100)
        for start_ns, samples in sorted(self.samples.items()):
            rank -= samples
            if rank == 0:
                return self._largest[start_ns]
            if rank < 0:
                return min((start_ns + bucket_end(start_ns)) // 2, self._largest[start_ns])
        raise ValueError("an empty histogram has no percentile")

    def buckets(self) -> list[dict[str, int]]:
        return [
            {"from_ns": start_ns, "to_ns": bucket_end(start_ns), "count": samples}
            for start_ns, samples in sorted(self.samples.items())
        ]

    def _add(self, bucket_ns: int, samples: int, max_ns: int) -> None:
        self.samples[bucket_ns] += samples
        self._largest[bucket_ns] = max(max_ns, self._largest.get(bucket_ns, 0))


def _edge(step: int) -> int:
    """0, 1, 2, 5, 10, 20, 50 and so on."""
    return int((1, 2, 5)[(step - 1) % 3] * 10 ** ((step - 1) // 3)) if step else 0


def _step_of(ns: int) -> int:
    digits = str(ns)
    return 3 * len(digits) - 2 + (digits[0] >= "2") + (digits[0] >= "5") if ns > 0 else 0


def _label(ns: int) -> str:
    for unit, size in (("s", 10**9), ("ms", 10**6), ("us", 10**3), ("ns", 1)):
        if ns >= size:
            return f"{ns // size} {unit}"
    return duration(ns)


def bars(buckets: list[dict[str, int]]) -> Iterator[str]:
    """Coarser than the buckets, and with a run of empty rows drawn as one."""
    steps: Counter[int] = Counter()
    for bucket in buckets:
        steps[_step_of(bucket["from_ns"])] += bucket["count"]
    for step in range(min(steps), max(steps) + 1):
        if steps[step] or (steps[step - 1] and steps[step + 1]):
            bar = "#" * math.ceil(_BAR * steps[step] / max(steps.values()))
            span = f"{_label(_edge(step)):>7} to {_label(_edge(step + 1)):>6}"
            yield f"{span} {steps[step]:>10,} |{bar}"
        elif steps[step - 1]:
            yield f"{'...':>10}"
