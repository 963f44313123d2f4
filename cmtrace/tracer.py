"""What a protocol gives to a live trace."""

from typing import Protocol

from cmtrace.batch import Batch
from cmtrace.kernel.probes import Probes
from cmtrace.kernel.ring import Ring


class Tracer(Protocol):
    """Made from a Session, with its probes attached. It applies every filter but the cause's."""

    name: str
    #: The choice of --hooks that is in use.
    hooks: str
    #: Sentences for the banner: what this run cannot see, or what it costs.
    notes: list[str]
    probes: Probes
    ring: Ring

    def read(self, batch: Batch) -> None:
        """Adds one read of the ring. Called several times a second, even if the ring is empty."""

    def release(self) -> None:
        """The trace is about to pause, resume or end: whatever waits for a later hook is due."""

    def sweep(self, batch: Batch, enabled: bool) -> None:
        """Adds what is counted or polled. Called each second, and after a switch or the last
        read; `enabled` says whether the trace was on since the call before."""

    def close(self) -> None: ...
