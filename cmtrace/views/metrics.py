"""`serve`: Prometheus metrics, with label sets that a port scan cannot grow."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from cmtrace.events import NS_PER_S, Event, Lost
from cmtrace.model.batch import OTHER_PORT, Batch, Health, View
from cmtrace.model.options import NO_LABELS, Labelling
from cmtrace.model.problems import needs_attention
from cmtrace.model.text import endpoint
from cmtrace.views.histogram import Histogram
from cmtrace.views.http import Server
from cmtrace.views.metrics_gauges import Gauges, OpenNow
from cmtrace.views.metrics_labels import OTHER, Labels
from cmtrace.views.metrics_series import CappedCounter

#: 10 us to 100 s. Each is an edge of our own buckets, so the counts are exact.
_EDGES_NS = [digits * 10**power for power in range(3, 10) for digits in (10, 25, 50)] + [10**11]
_OPENINGS = ("connect", "accept")
_ATTEMPTS = (*_OPENINGS, "reject")
Histograms = defaultdict[tuple[str, str], Histogram]


def _histograms(name: str, meaning: str, label: str, histograms: Histograms) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=("proto", label))
    for labels, histogram in histograms.items():
        samples = histogram.samples
        buckets = [
            (repr(edge / NS_PER_S), sum(n for start, n in samples.items() if start < edge))
            for edge in _EDGES_NS
        ]
        buckets.append(("+Inf", samples.total()))
        family.add_metric(labels, buckets, histogram.sum_ns / NS_PER_S)
    return family


def _counters(
    name: str, meaning: str, names: list[str], samples: Iterable[tuple[Labels, int]]
) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=names)
    for labels, count in samples:
        family.add_metric(labels, count)
    return family


def _cause(event: Event) -> str:
    """A port's successful accepts are one series, whether or not they were retried."""
    return "" if event.ok and event.event == "accept" else event.cause or ""


class Metrics(View, Collector):
    def __init__(
        self,
        max_ports: int,
        health: Callable[[], Health],
        about: Mapping[str, str],
        labelling: Labelling = NO_LABELS,
    ) -> None:
        self._max_ports, self._read_health, self._about = max_ports, health, about
        self._lock = threading.Lock()
        self._ports: set[int] = set()
        self._events: Counter[Labels] = Counter()
        self._problems = CappedCounter(("proto", "event", "cause"), labelling)
        self._connections = CappedCounter(("proto", "role"), labelling)
        self._expire_at = 0.0
        self._dialled: set[int] = set()
        self._gauges = Gauges(max_ports, labelling.max_series, self._dialled)
        self._open_now = OpenNow()
        self._handshakes: Histograms = defaultdict(Histogram)
        self._phases: Histograms = defaultdict(Histogram)
        self._stop_serving: Callable[[], None] = lambda: None

    def serve(self, address: str, port: int) -> str:
        """Gives the address and port in use."""
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        server = Server(make_wsgi_app(registry), address, port)
        self._stop_serving = server.close
        return endpoint(address, server.port)

    def add(self, batch: Batch) -> None:
        now = time.monotonic()
        with self._lock:
            if now >= self._expire_at:
                self._expire_at = now + 1
                self._problems.expire(now)
                self._connections.expire(now)
            for other, events in ((False, batch.events), (True, batch.other)):
                for event in events:
                    if type(event) is not Lost:
                        self._count(event, other, now)
            for timing in batch.timings():
                proto = timing.event.proto or ""
                if timing.event.ok:
                    self._phases[proto, timing.phase].add(timing)
                    if timing.phase == "handshake":
                        self._handshakes[proto, self._port(timing.event, timing.other)].add(timing)

    def show(self, open_now: OpenNow) -> None:
        with self._lock:
            self._open_now = open_now

    def finish(self) -> None:
        self._stop_serving()

    abandon = finish

    def collect(self) -> list[Metric]:
        with self._lock:
            return [*self._traffic(), *self._gauges.of(self._open_now), *self._health()]

    def _count(self, event: Event, other: bool, now: float) -> None:
        port = self._port(event, other)
        proto, outcome = event.proto or "", "ok" if event.ok else "failed"
        self._events[proto, event.event, outcome, _cause(event), port] += event.count
        if needs_attention(event):
            self._problems.add(event, port, now, other)
        if event.ok and event.event in _OPENINGS:
            self._connections.add(event, port, now, other)
        if event.event in _ATTEMPTS and event.port and event.port in self._ports:
            self._dialled.add(event.port)

    def _port(self, event: Event, other: bool) -> str:
        if other or event.port == OTHER_PORT:
            return OTHER
        if not event.port:
            return ""
        # Half of the room is kept for ports that work, which a scan of closed ones cannot take.
        if len(self._ports) < (self._max_ports if event.ok else (self._max_ports + 1) // 2):
            self._ports.add(event.port)
        return str(event.port) if event.port in self._ports else OTHER

    def _traffic(self) -> Iterator[Metric]:
        names = ["proto", "event", "outcome", "cause", "port"]
        yield _counters("cmtrace_events", "Connection events.", names, self._events.items())
        meaning = "Events that failed, stalled or were retried, apart from harmless ones."
        yield _counters("cmtrace_problems", meaning, self._problems.names, self._problems.samples())
        meaning, opened = "Connects and accepts that succeeded.", self._connections
        yield _counters("cmtrace_connections", meaning, opened.names, opened.samples())
        meaning = "From the first SYN or REQ to success."
        yield _histograms("cmtrace_handshake_seconds", meaning, "port", self._handshakes)
        meaning = "Each phase of a successful connection's set-up."
        yield _histograms("cmtrace_phase_seconds", meaning, "phase", self._phases)

    def _health(self) -> Iterator[Metric]:
        health = self._read_health()
        for name, meaning, value in (
            ("lost_events", "Events that found the buffer full.", health.lost),
            ("untracked", "Entries that a full map refused.", health.untracked),
            ("missed_probes", "Runs of a probe that the kernel skipped.", health.missed),
            ("lost_evidence", "Connects whose cause may have been lost.", health.lost_evidence),
        ):
            yield CounterMetricFamily(f"cmtrace_{name}", meaning, value)
        about = GaugeMetricFamily("cmtrace_info", "How this tracer runs.", labels=[*self._about])
        about.add_metric([*self._about.values()], 1)
        yield about
