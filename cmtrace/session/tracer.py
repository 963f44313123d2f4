"""One source of a live trace's events."""

from cmtrace.events import Event
from cmtrace.host.blind_spots import BlindSpot
from cmtrace.loader.probes import Probes
from cmtrace.loader.ring import Ring
from cmtrace.model.batch import Backlog, Batch


class Tracer:
    """It applies every filter but those of the group "decoded". One that only polls needs no
    more than sweep()."""

    def read(self, batch: Batch) -> None:
        """Adds what has arrived. It is called several times a second."""

    def sweep(self, batch: Batch, enabled: bool) -> None:
        """Adds what is counted or polled. It is called each second, and when the trace pauses,
        resumes or ends; `enabled` says whether the trace was on since the call before."""

    def release(self) -> None:
        """The trace is about to pause, resume or end: whatever waits for a later hook is due."""

    def backlogs(self) -> list[Backlog]:
        return []

    def sockets(self) -> list[Event]:
        """Those that are open, as far as the filters on owners and addresses want them."""
        return []

    def open_counts(self) -> list[Event]:
        """The open connections, each row with a `count`."""
        return []

    def pending_attempts(self) -> list[Event]:
        """As far as the filters on owners and addresses want them."""
        return []

    def close(self) -> None:
        """Frees what the session does not own."""


class ProbeTracer(Tracer):
    """It has attached BPF programs, whose records read() takes from a ring."""

    #: The choice of --hooks that is in use.
    hooks: str
    #: Sentences for the banner: what these hooks and this engine cannot see, or what they cost.
    notes: list[str]
    probes: Probes
    ring: Ring

    def blind_spots(self) -> list[BlindSpot]:
        """What these hooks would show on another kernel, or with more privilege."""
        return self.probes.blind_spots()

    def hook_module(self, name: str) -> None:
        """One of its protocol's modules has been loaded, or loaded again, since it started."""

    def close(self) -> None:
        self.ring.close()
