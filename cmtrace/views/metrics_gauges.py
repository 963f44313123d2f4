"""What is open now, as gauges: the connections, the stalled ones, and the listeners' queues."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from cmtrace.events import Event
from cmtrace.model.batch import Backlog
from cmtrace.views.metrics_labels import OTHER, Labels

#: From here up, Linux gives out ports to whoever asks for any.
_FIRST_EPHEMERAL_PORT = 32768


class OpenNow(NamedTuple):
    #: Connections, each row with a `count`.
    counts: Sequence[Event] = ()
    backlogs: Sequence[Backlog] = ()


class _Reading(NamedTuple):
    #: Its labels but the port.
    kind: Labels
    port: int | None
    value: float


def _fullness(queue: Backlog) -> float:
    """Linux lets in one more than the backlog, which may be 0."""
    return min(queue.depth / max(queue.limit, 1), 1)


class Gauges:
    def __init__(self, max_ports: int, max_series: int, in_use: Collection[int]) -> None:
        """`in_use` has the ports whose attempts the counters label. It may grow."""
        self._max_ports, self._max_series, self._in_use = max_ports, max_series, in_use

    def of(self, now: OpenNow) -> Iterator[Metric]:
        opened = [
            _Reading((row.proto or "", getattr(row, "state", None) or ""), row.port, row.count)
            for row in now.counts
        ]
        meaning = "Connections that are open, and past their handshake."
        yield self._gauge("open_connections", meaning, ["proto", "state"], opened, operator.add)

        stalled = [_Reading((r.cause or "",), r.port, r.count) for r in now.counts if not r.ok]
        meaning = "Open connections that make no progress."
        yield self._gauge("stalled_connections", meaning, ["cause"], stalled, operator.add)

        queues = [_Reading((), q.port, _fullness(q)) for q in now.backlogs if q.readable]
        meaning = "How full the fullest accept queue on the port is, from 0 to 1."
        yield self._gauge("accept_queue_ratio", meaning, [], queues, max)

    def _gauge(
        self,
        name: str,
        meaning: str,
        kind: list[str],
        readings: list[_Reading],
        combine: Callable[[float, float], float],
    ) -> Metric:
        ports = sorted(self._services(readings), key=lambda port: (port not in self._in_use, port))
        ranks: dict[int | None, int] = {p: n for n, p in enumerate(ports[: self._max_ports])}
        series: dict[Labels, float] = {}
        for reading in sorted(readings, key=lambda each: ranks.get(each.port, len(ranks))):
            labels = (*reading.kind, str(reading.port or ""))
            has_room = labels in series or len(series) < self._max_series
            if reading.port and not (reading.port in ranks and has_room):
                labels = (*reading.kind, OTHER)
            series[labels] = combine(series.get(labels, 0), reading.value)
        family = GaugeMetricFamily(f"cmtrace_{name}", meaning, labels=[*kind, "port"])
        for labels, value in series.items():
            family.add_metric(labels, value)
        return family

    def _services(self, readings: list[_Reading]) -> set[int]:
        """A port that may be a random one counts as a service's only once it has been dialled."""
        ports = {reading.port for reading in readings if reading.port}
        return {port for port in ports if port < _FIRST_EPHEMERAL_PORT or port in self._in_use}
