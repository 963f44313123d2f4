"""The programs read the monotonic clock; events show the wall's."""

import time

from cmtrace.events import NS_PER_S, format_time
from cmtrace.host.clock import kernel_ns

_STEP_NS = 1_000_000
_CLOCK_MONOTONIC_COARSE = 6


def jiffy_ns() -> int:
    """The length of the kernel's tick."""
    return round(time.clock_getres(_CLOCK_MONOTONIC_COARSE) * NS_PER_S)


class Clock:
    def __init__(self) -> None:
        self.offset_ns = 0
        self.follow_steps()

    def follow_steps(self) -> None:
        """Takes the new offset if the wall clock has been set."""
        before, wall, after = kernel_ns(), time.time_ns(), kernel_ns()
        disturbed = after - before > _STEP_NS / 10
        if not self.offset_ns or (not disturbed and abs(wall - after - self.offset_ns) > _STEP_NS):
            self.offset_ns = wall - after

    def text(self, monotonic_ns: int) -> str:
        return format_time(monotonic_ns + self.offset_ns)

    def now(self) -> str:
        return self.text(kernel_ns())
