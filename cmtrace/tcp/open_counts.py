"""How many TCP connections are open, and stalled, for `top` and `serve`."""

from functools import partial

from cmtrace.events import Event
from cmtrace.loader.btf import Btf
from cmtrace.model.batch import Batch
from cmtrace.session.session import Session
from cmtrace.session.tracer import Tracer
from cmtrace.tcp import counts
from cmtrace.tcp.decode import TcpDecoder
from cmtrace.tcp.hooks import COUNT
from cmtrace.tcp.walk import Pass, Rounds, Walk

_PERIOD_S = 0.9
#: Of a CPU: for a screen that someone watches, and for scrapes, which are far apart.
_WATCHED_SHARE, _SCRAPED_SHARE = 0.005, 0.0025


class OpenCounter(Tracer):
    """The kernel counts them, by the fields that it counts events by."""

    def __init__(self, session: Session, types: Btf, walk: Walk, decoder: TcpDecoder) -> None:
        self._session, self._types, self._decoder = session, types, decoder
        self._table = session.maps["open_counts"]
        self._fields = counts.counted_by(session, session.options.counts_sockets or ())
        counts.group_by(session, types, "SOCKETS", self._fields)
        begin = partial(Pass, walk, True, partial(walk.request, COUNT))
        share = _WATCHED_SHARE if session.options.interactive else _SCRAPED_SHARE
        self._rounds = Rounds(begin, _PERIOD_S, share)
        self._rounds.hurry()
        self._take()

    def read(self, batch: Batch) -> None:
        if self._rounds.advance():
            self._take()

    def open_counts(self) -> list[Event]:
        return self._latest

    def _take(self) -> None:
        found = dict(self._table.raw_items())
        self._table.delete_all(list(found))
        self._latest = counts.events_of(self._types, self._decoder, list(found), self._fields)
        for event, count in zip(self._latest, found.values(), strict=True):
            event.count = self._table.value.from_buffer_copy(count).value
