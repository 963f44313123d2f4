"""The live source: runs each protocol's tracers, and gives their events in batches."""

import io
import os
import select
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import repeat, takewhile
from operator import attrgetter

from cmtrace.errors import Unavailable
from cmtrace.events import NS_PER_S, Event, Lost, Socket, make
from cmtrace.host import modules
from cmtrace.host.blind_spots import of_capabilities, of_cgroups
from cmtrace.host.clock import kernel_ns
from cmtrace.loader.bpf import wait_for_running_programs
from cmtrace.model import matching, shortages
from cmtrace.model.batch import Backlog, Batch, Health
from cmtrace.model.filters import Filters, Group
from cmtrace.model.options import Options
from cmtrace.session import protocols, unmatched
from cmtrace.session.protocols import Protocol
from cmtrace.session.session import Session
from cmtrace.session.tracer import ProbeTracer, Tracer

POLL_NS = 100_000_000
SWEEP_NS = NS_PER_S
_NEVER = 1 << 63

#: Every trace that holds something of the kernel's.
_open: set[Live] = set()
#: A fork waits for this, as a child could not finish what another thread has half closed.
_freeing = threading.RLock()


def _close_inherited() -> None:
    """Probes stay attached for as long as any process has their descriptors."""
    _freeing.release()
    while _open:
        _open.pop().close_after_fork()


os.register_at_fork(
    before=_freeing.acquire, after_in_parent=_freeing.release, after_in_child=_close_inherited
)


class Live:
    """The probes are attached when this is made, and no event is missed from then on."""

    #: How many runs the events come from. Recordings can have several.
    runs = 1

    def __init__(
        self,
        filters: Filters,
        options: Options,
        tell: Callable[[str], None] = lambda _: None,
        duration_ns: int | None = None,
    ) -> None:
        """`tell` is given what cannot wait for the notes, such as that BCC is compiling."""
        self.tracers: list[Tracer] = []
        #: For each protocol that has probes, the tracer that has them.
        self.probing: dict[str, ProbeTracer] = {}
        #: What this trace cannot see, or what it costs. It grows if a module is loaded.
        self.notes: list[str] = []
        #: Those of the notes that say that a filter matched nothing at the start.
        self.unmatched: list[str] = []
        asked_for = protocols.asked_for(filters)
        self._protocols = asked_for or list(protocols.registered().values())
        #: The names of the protocols that are traced.
        self.traced: list[str] = []
        self._arrivals = modules.Arrivals(name for p in self._protocols for name in p.modules)
        self._look_at = 0
        self._last_tests = filters.tests("decoded")
        # Python finds some NAT that the programs have not seen. Not in counts for metrics, where an
        # address may be only a stand-in.
        if not (options.counting and options.counting.labelling.fields):
            self._last_tests += Filters(exclude_addr=filters.exclude_addr).tests("address")
        self._lost = 0
        self._stopping = self._closed = False
        # Keeps close() from taking the descriptor that stop() writes to. A handler may re-enter.
        self._stop_lock = threading.RLock()
        # Held while a batch is made, so that close() in another thread frees nothing under it.
        self._in_use = threading.RLock()
        self._ready: list[Batch] = []
        self._readers: dict[int, Callable[[], None]] = {}
        self.session = Session(filters, options, tell)
        self._resources = ExitStack()
        self._resources.callback(self.session.close)
        _open.add(self)
        try:
            self._attach(bool(asked_for))
        except BaseException:
            self._free()
            raise
        self.started = self.session.clock.now()
        #: When the trace ends, on the kernel's clock. It counts from now, however late it is read.
        self.deadline_ns = kernel_ns() + duration_ns if duration_ns else None
        self.session.state.until_ns = self.deadline_ns or 0
        self.session.state.enabled = not options.paused

    def __enter__(self) -> Live:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Safe in any thread: batches() just ends. Not for a handler that has interrupted that."""
        self._closed = True
        self.stop()
        with self._in_use:
            self._free()

    def close_after_fork(self) -> None:
        """Drops a child's descriptors and mappings. It writes to none: the parent shares them."""
        self._stopping = self._closed = True
        # The threads that may have held the locks do not exist in the child.
        self._stop_lock, self._in_use = threading.RLock(), threading.RLock()
        self._free()

    def stop(self) -> None:
        """Ends batches() once it has given all that is pending. Safe in a handler or a thread."""
        with self._stop_lock:
            if not self._stopping:
                self._stopping = True
                with suppress(ValueError):  # a signal handler has just closed it
                    os.eventfd_write(self._wake.fileno(), 1)

    def is_over(self) -> bool:
        """Whether it has been stopped, or its duration has passed."""
        return self._stopping or kernel_ns() >= (self.deadline_ns or _NEVER)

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
        found = [backlog for tracer in self.tracers for backlog in tracer.backlogs()]
        self._named(Batch([each.listener for each in found if each.listener]))
        return found

    def sockets(self, healthy_too: bool = False) -> list[Socket]:
        """Those that are open now, with one time. It needs the option `lists_sockets`."""
        now = self.session.clock.now()
        rows = [row for tracer in self.tracers for row in tracer.sockets()]
        groups: list[Group] = ["decoded"] if healthy_too else ["outcome", "decoded"]
        tests = self.session.filters.but(slow_ns=None).tests(*groups)
        rows = matching.select(rows, tests)
        for row in rows:
            row.time = now
        rows = self._named(Batch(rows)).events
        return [row for row in rows if isinstance(row, Socket)]

    def open_counts(self) -> list[Event]:
        """Counted sockets, as last seen. It needs the option `counts_sockets`."""
        counts = [each for tracer in self.tracers for each in tracer.open_counts()]
        return matching.select(self._named(Batch(counts)).events, self._last_tests)

    def pending_attempts(self) -> list[Event]:
        """Each set-up that is still under way, as the stall that it would be."""
        found = [each for tracer in self.tracers for each in tracer.pending_attempts()]
        return self._named(Batch(found)).events

    def shortages(self) -> list[str]:
        return [shortages.warning(*each) for each in self.session.refusals().items()]

    def health(self) -> Health:
        session, state = self.session, self.session.state
        untracked = session.refusals().total()
        return Health(state.lost, untracked, session.missed_runs(), state.lost_evidence)

    def batches(
        self, interval_ns: int | None = None, duration_ns: int | None = None
    ) -> Iterator[Batch]:
        """With `interval_ns`, a batch with `interval_end` follows all events of each interval.

        `duration_ns` counts from this call, and cannot put off the deadline.
        """
        # Not a generator, which a child could not resume if a thread was in it at the fork.
        steps = map(self._next_unless_closed, repeat(self._batches(interval_ns, duration_ns)))
        return filter(None, takewhile(lambda batch: batch is not None, steps))

    def _next_unless_closed(self, batches: Iterator[Batch]) -> Batch | None:
        with self._in_use:
            return None if self._closed else next(batches, None)

    def _batches(self, interval_ns: int | None, duration_ns: int | None) -> Iterator[Batch]:
        started = kernel_ns()
        sweep_at, interval_at = started + SWEEP_NS, started + (interval_ns or _NEVER)
        end_at = min(started + (duration_ns or _NEVER), self.deadline_ns or _NEVER)
        while not self._stopping:
            self._wait(min(sweep_at, interval_at, end_at))
            yield from self.pending()
            now = kernel_ns()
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
        self.session.follow_names()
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

    def _attach(self, asked_for: bool) -> None:
        self._poller = self._resources.enter_context(select.epoll())
        wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._wake = self._resources.enter_context(io.FileIO(wake))
        self._poller.register(wake, select.EPOLLIN | select.EPOLLET)
        for protocol in [p for p in self._protocols if asked_for or p.present(self.session)]:
            if asked_for or not protocol.brought_by:
                self._start(protocol)
            else:
                with self._noting(f"{protocol.name.upper()} is not traced"):
                    self._start(protocol)
        self.session.kernel_types.release()
        self._host_notes = [*map(str, (*of_capabilities(), *of_cgroups()))]
        self._gather_notes()
        self.unmatched = unmatched.find(self.session.filters, self.session.cgroups)
        self._note(*self.unmatched)
        if ring := self.session.cgroups.ring:
            self._poller.register(ring.fd, select.EPOLLIN | select.EPOLLET)

    def _free(self) -> None:
        with _freeing:
            _open.discard(self)
            self._resources.close()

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
        if self._stopping or (now := kernel_ns()) < self._look_at:
            return
        self._look_at = now + POLL_NS // 2
        hooked = dict(self.probing)
        for name in self._arrivals.since_last_look():
            for protocol in self._protocols:
                title = protocol.name.upper()
                if name in protocol.modules and protocol.name in hooked:
                    with self._noting(f"{name} was loaded, and is not traced"):
                        hooked[protocol.name].hook_module(name)
                if name in protocol.brought_by and protocol.name not in self.traced:
                    with self._noting(f"{title} is not traced"):
                        self._start(protocol)
                        self._note(f"{name} was loaded, so {title} is traced from now on")
            self.session.kernel_types.release()
            self._gather_notes()

    def _wait(self, until_ns: int) -> None:
        crowded = any(tracer.ring.crowded() for tracer in self.probing.values())
        timeout_ns = 0 if crowded else min(max(until_ns - kernel_ns(), 0), POLL_NS)
        for fd, _ in self._poller.poll(timeout_ns / NS_PER_S):
            if on_readable := self._readers.get(fd):
                on_readable()

    def _sweep(self, enabled: bool) -> Batch:
        batch = Batch()
        self.session.follow_names()
        for tracer in self.tracers:
            tracer.sweep(batch, enabled)
        batch = self._finish(batch, counted=bool(self.session.options.counting))
        self.session.cgroups.renew_some()
        self.session.selection.list_container_namespaces()
        return batch

    def _finish(self, batch: Batch, counted: bool = False) -> Batch:
        batch.events.sort(key=attrgetter("time"))
        return self._named(batch, counted).select(self._last_tests)

    def _named(self, batch: Batch, counted: bool = False) -> Batch:
        """With the names of namespaces, and without what the filters on names do not want."""
        session, events = self.session, batch.events
        if batch.counted_timings:
            events = events + [timing.event for timing in batch.counted_timings]
        if events and session.probes:
            session.netns_names.name(events, counted, session.options.ancestors)
        return batch.select(session.selection.second_tests)
