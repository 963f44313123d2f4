"""Listeners' queues, by polling. Without a function hook, no probe sees a full accept queue."""

from collections import Counter
from collections.abc import Iterator

from cmtrace.events import Event, Reject
from cmtrace.host import sock_diag
from cmtrace.model.batch import Backlog, Batch
from cmtrace.session.session import Session
from cmtrace.session.tracer import Tracer
from cmtrace.tcp.backlogs import Backlogs
from cmtrace.tcp.causes import full_accept_queue
from cmtrace.tcp.listeners import Listener
from cmtrace.tcp.watched import Rota, Watched

#: A namespace in which a queue was nearly full is polled at each of the next sweeps.
_CROWDED_SWEEPS = 30
#: Of the others, this many are polled at each sweep.
_IN_TURN = 4


class QueuePoller(Tracer):
    def __init__(self, session: Session, watched: Watched, hooks_see_queues: bool) -> None:
        self._session, self._watched = session, watched
        self._backlogs = Backlogs(watched, session.maps["busy_listeners"])
        #: Each listener's drops, by inode, as far as they have been dealt with.
        self._drops: dict[int, int] = {}
        #: By namespace: which life of it was read, and its counters then.
        self._counters: dict[int, tuple[int, tuple[int, int]]] = {}
        #: Overflows that the namespace has counted, and that no listener has been charged with.
        self._unclaimed: dict[int, int] = {}
        self._closed: dict[int, list[Listener]] = {}
        self._crowded: Counter[int] = Counter()
        self._rota = Rota(watched.by_netns)
        self._poll_all = False
        filters = session.filters
        if reports := not hooks_see_queues and "reject" in filters.events and not filters.slow_ns:
            watched.subscribe(self._follow)
            for netns in watched.by_netns:
                self._keep(netns, self._watched.counters(netns))
        self._reports = reports

    def release(self) -> None:
        self._poll_all = True

    def sweep(self, batch: Batch, enabled: bool) -> None:
        if self._reports:
            self._watched.refresh()
            overflows = list(self._overflows())
            batch.events += overflows if enabled else []

    def backlogs(self) -> list[Backlog]:
        return self._backlogs.now()

    def _follow(self, listener: Listener) -> None:
        entry = listener.entry
        if listener.closed_ns:
            self._closed.setdefault(listener.netns, []).append(listener)
        else:
            self._drops[listener.inode] = entry.drops
            if entry.queue_depth > entry.queue_limit:
                self._crowded[listener.netns] = _CROWDED_SWEEPS

    def _overflows(self) -> Iterator[Event]:
        """One reject for each listener that has turned requests away since the last call."""
        present = self._watched.by_netns
        self._crowded -= Counter(self._crowded.keys())
        for netns in self._session.maps["crowded_namespaces"].take_keys():
            self._crowded[netns] = _CROWDED_SWEEPS
        others = present if self._poll_all else self._rota.take(_IN_TURN)
        due = {netns for netns in (*self._crowded, *others) if netns in present}

        for netns in due | self._closed.keys():
            counters = self._watched.counters(netns)
            if counters != self._kept(netns) or self._unclaimed.get(netns):
                yield from self._charge(netns)
        for netns, closed in self._closed.items():
            for listener in closed:
                if listener.inode not in present.get(netns, ()):
                    self._drops.pop(listener.inode, None)
            if netns not in present:
                self._counters.pop(netns, None)
                self._unclaimed.pop(netns, None)
        self._closed.clear()
        self._poll_all = False

    def _charge(self, netns: int) -> Iterator[Event]:
        # A listener's counter has other drops in it too, so the namespace's overflows cap it. They
        # are read last, so that they cover every drop that was seen.
        queues = [(each, each.entry) for each in self._closed.get(netns, ())]
        queues += self._watched.read(netns, self._watched.by_netns.get(netns, {}).values())
        queues.sort(key=lambda queue: queue[1].queue_depth <= queue[1].queue_limit)
        counters = self._watched.counters(netns)
        somaxconn = self._watched.inside(netns, sock_diag.somaxconn)
        fresh = counters[0] - self._kept(netns)[0] if counters else 0
        allowed = fresh + self._unclaimed.get(netns, 0)
        for listener, figures in queues:
            depth, limit = figures.queue_depth, figures.queue_limit
            count = figures.drops - self._drops.get(listener.inode, 0)
            self._drops[listener.inode] = figures.drops
            if counters:
                count = min(count, allowed)
                allowed -= count
            elif depth <= limit:
                count = 0  # the namespace is gone, and only a queue still full shows why
            if count > 0:
                event = self._watched.event(Reject, listener, ok=False, cause="accept_queue_full")
                event.count = count
                event.detail = full_accept_queue(max(depth, limit + 1), limit, somaxconn)
                yield event
        self._unclaimed[netns] = min(allowed, fresh)
        if fresh:
            self._crowded[netns] = _CROWDED_SWEEPS
        self._keep(netns, counters)

    def _keep(self, netns: int, counters: tuple[int, int] | None) -> None:
        if counters:
            self._counters[netns] = self._session.netns_lives.life(netns), counters

    def _kept(self, netns: int) -> tuple[int, int]:
        life, counters = self._counters.get(netns, (None, (0, 0)))
        return counters if life == self._session.netns_lives.life(netns) else (0, 0)
