"""What a protocol gives to a live trace."""

from typing import Protocol

from cmtrace.batch import Batch
from cmtrace.kernel.blind_spots import BlindSpot
from cmtrace.kernel.probes import Probes
from cmtrace.kernel.ring import Ring


class Tracer(Protocol):
    """Made from a Session, with its probes attached. It applies every filter but the cause's."""

    name: str
    #: The choice of --hooks that is in use.
    hooks: str
    #: Sentences for the banner: what these hooks and this engine cannot see, or what they cost.
    notes: list[str]
    probes: Probes
    ring: Ring

    def blind_spots(self) -> list[BlindSpot]:
        """What these hooks would show on another kernel, or with more privilege."""

    def hook_module(self, name: str) -> None:
        """A module has been loaded, or loaded again, since the probes were attached."""

    def read(self, batch: Batch) -> None:
        """Adds one read of the ring. Called several times a second, even if the ring is empty."""

    def release(self) -> None:
        """The trace is about to pause, resume or end: whatever waits for a later hook is due."""

    def sweep(self, batch: Batch, enabled: bool) -> None:
        """Adds what is counted or polled. Called each second, and after a switch or the last
        read; `enabled` says whether the trace was on since the call before."""

    def close(self) -> None: ...
