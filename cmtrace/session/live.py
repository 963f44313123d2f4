"""The live source: runs each protocol's tracers, and gives their events in batches."""

import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter

from cmtrace.errors import Unavailable
from cmtrace.events import NS_PER_S, Lost, make
from cmtrace.host import modules
from cmtrace.host.blind_spots import of_capabilities, of_cgroups
from cmtrace.loader.bpf import wait_for_running_programs
from cmtrace.model.batch import Backlog, Batch, Health
from cmtrace.model.filters import Filters
from cmtrace.model.options import Options
from cmtrace.session import protocols
from cmtrace.session.protocols import Protocol
from cmtrace.session.session import Session
from cmtrace.session.tracer import ProbeTracer, Tracer

POLL_NS = 100_000_000
SWEEP_NS = NS_PER_S


class Live:
    """The probes are attached when this is made, and no event is missed from then on."""

    #: How many runs the events come from. Recordings can have several.
    runs = 1

    def __init__(
        self, filters: Filters, options: Options, tell: Callable[[str], None] = lambda _: None
    ) -> None:
        """`tell` is given what cannot wait for the notes, such as that BCC is compiling."""
        self.tracers: list[Tracer] = []
        #: For each protocol that has probes, the tracer that has them.
        self.probing: dict[str, ProbeTracer] = {}
        #: What this trace cannot see, or what it costs. It grows if a module is loaded.
        self.notes: list[str] = []
        asked_for = protocols.asked_for(filters)
        self._protocols = asked_for or list(protocols.registered().values())
        #: The names of the protocols that are traced.
        self.traced: list[str] = []
        self._arrivals = modules.Arrivals(name for p in self._protocols for name in p.modules)
        self._look_at = 0
        self._last_tests = filters.tests("decoded")
        self._lost = 0
        self._stopping = False
        # Keeps close() from taking the descriptor that stop() writes to. A handler may re-enter.
        self._stop_lock = threading.RLock()
        self._ready: list[Batch] = []
        self._readers: dict[int, Callable[[], None]] = {}
        with ExitStack() as stack:
            self.session = Session(filters, options, tell)
            stack.callback(self.session.close)
            self._poller = stack.enter_context(select.epoll())
            self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            stack.callback(os.close, self._wake)
            self._poller.register(self._wake, select.EPOLLIN | select.EPOLLET)
            self._resources = stack
            for protocol in asked_for or [p for p in self._protocols if p.present(self.session)]:
                if asked_for or not protocol.brought_by:
                    self._start(protocol)
                else:
                    with self._noting(f"{protocol.name.upper()} is not traced"):
                        self._start(protocol)
            self.session.kernel_types.release()
            self._resources = stack.pop_all()
        self._host_notes = [*map(str, (*of_capabilities(), *of_cgroups()))]
        self._gather_notes()
        self.started = self.session.clock.now()
        self.session.state.enabled = not options.paused

    def __enter__(self) -> "Live":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._stop_lock:
            self._stopping = True
        self._resources.close()

    def stop(self) -> None:
        """Ends batches() once it has given all that is pending. Safe in a handler or a thread."""
        with self._stop_lock:
            if not self._stopping:
                self._stopping = True
                os.eventfd_write(self._wake, 1)

    def watch(self, fd: int, on_readable: Callable[[], None]) -> None:
        """Has batches() serve another descriptor while it waits."""
        self._readers[fd] = on_readable
        self._poller.register(fd, select.EPOLLIN)

    def unwatch(self, fd: int) -> None:
        del self._readers[fd]
        with suppress(ValueError):
            self._poller.unregister(fd)

    def switch(self, enabled: bool) -> None:
        """Pauses or resumes. It has taken effect on every CPU when this returns."""
        was_enabled = bool(self.session.state.enabled)
        if enabled == was_enabled:
            return
        for tracer in self.tracers:
            tracer.release()
        self.session.state.enabled = enabled
        wait_for_running_programs()
        self._ready.append(self._sweep(was_enabled))

    def collect(self) -> None:
        """Has pending() give the kernel's counts now, instead of at the next second."""
        self._ready.append(self._sweep(bool(self.session.state.enabled)))

    def backlogs(self) -> list[Backlog]:
        return [backlog for tracer in self.tracers for backlog in tracer.backlogs()]

    def health(self) -> Health:
        state = self.session.state
        return Health(state.lost, state.untracked, self.session.missed_runs(), state.lost_evidence)

    def batches(
        self, interval_ns: int | None = None, duration_ns: int | None = None
    ) -> Iterator[Batch]:
        """With `interval_ns`, a batch with `interval_end` follows all events of each interval."""
        started = time.monotonic_ns()
        never = 1 << 63
        sweep_at, end_at = started + SWEEP_NS, started + (duration_ns or never)
        interval_at = started + (interval_ns or never)
        while not self._stopping:
            self._wait(min(sweep_at, interval_at, end_at))
            yield from self.pending()
            now = time.monotonic_ns()
            if now >= end_at:
                break
            if now >= min(sweep_at, interval_at):
                batch = self._sweep(bool(self.session.state.enabled))
                sweep_at = now + SWEEP_NS
                if interval_ns and now >= interval_at:
                    batch.interval_end = self.session.clock.text(now)
                    interval_at += (1 + (now - interval_at) // interval_ns) * interval_ns
                yield batch
        self.switch(False)
        yield from self.pending()
        if interval_ns:
            yield Batch(interval_end=self.session.clock.now())

    def pending(self) -> Iterator[Batch]:
        """What the rings hold now, in at least one batch. Later records cannot prolong it."""
        self.session.clock.follow_steps()
        self._hook_new_modules()
        due = [(tracer.ring, tracer.ring.produced()) for tracer in self.probing.values()]
        while True:
            batch = Batch()
            for tracer in self.tracers:
                tracer.read(batch)
            yield self._finish(batch)
            if all(ring.consumed() >= position for ring, position in due):
                break
        while self._ready:
            yield self._ready.pop(0)
        if lost := self.session.state.lost - self._lost:
            self._lost += lost
            yield Batch([make(Lost, time=self.session.clock.now(), ok=False, count=lost)])

    def _start(self, protocol: Protocol) -> None:
        for tracer in protocol.start(self.session):
            self._resources.callback(tracer.close)
            self.tracers.append(tracer)
            if isinstance(tracer, ProbeTracer):
                self.probing[protocol.name] = tracer
                # Edge-triggered, so that a ring with a few records in it does not end the wait.
                self._poller.register(tracer.ring.fd, select.EPOLLIN | select.EPOLLET)
        self.traced.append(protocol.name)

    @contextmanager
    def _noting(self, loss: str) -> Iterator[None]:
        """What fails in the block does not end the trace."""
        try:
            yield
        except Unavailable as error:
            self._note(f"{loss}: {error}")

    def _note(self, *notes: str) -> None:
        self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]

    def _gather_notes(self) -> None:
        for tracer in self.probing.values():
            self._note(*tracer.notes, *map(str, tracer.blind_spots()))
        self._note(*self.session.notes, *self._host_notes)

    def _hook_new_modules(self) -> None:
        if self._stopping or (now := time.monotonic_ns()) < self._look_at:
            return
        self._look_at = now + POLL_NS // 2
        hooked = dict(self.probing)
        for name in self._arrivals.since_last_look():
            for protocol in self._protocols:
                title = protocol.name.upper()
                if name in protocol.modules and protocol.name in hooked:
                    with self._noting(f"{name} was loaded, and is not traced"):
                        hooked[protocol.name].hook_module(name)
                if name == protocol.brought_by and protocol.name not in self.traced:
                    with self._noting(f"{title} is not traced"):
                        self._start(protocol)
                        self._note(f"{name} was loaded, so {title} is traced from now on")
            self.session.kernel_types.release()
            self._gather_notes()

    def _wait(self, until_ns: int) -> None:
        crowded = any(tracer.ring.crowded() for tracer in self.probing.values())
        timeout_ns = 0 if crowded else min(max(until_ns - time.monotonic_ns(), 0), POLL_NS)
        for fd, _ in self._poller.poll(timeout_ns / NS_PER_S):
            if on_readable := self._readers.get(fd):
                on_readable()

    def _sweep(self, enabled: bool) -> Batch:
        batch = Batch()
        for tracer in self.tracers:
            tracer.sweep(batch, enabled)
        self.session.selection.list_container_namespaces()
        return self._finish(batch)

    def _finish(self, batch: Batch) -> Batch:
        batch.events.sort(key=attrgetter("time"))
        return batch.select(self._last_tests)
