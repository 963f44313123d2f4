"""Has the programs look for stalls. Their events come through the ring, like any other."""

import ctypes
import time
from functools import partial

from cmtrace.events import NS_PER_S
from cmtrace.loader.maps import Map
from cmtrace.model.batch import Batch
from cmtrace.session.session import Session
from cmtrace.session.tracer import Tracer
from cmtrace.tcp.hooks import WATCH
from cmtrace.tcp.walk import Pass, Rounds, Walk

_PASSES_IN_A_STALL = 6
_LONGEST_PERIOD_S = 1
#: Of a CPU.
_WALKING_SHARE, _REVISITING_SHARE = 0.015, 0.005


class _Revisit:
    """Once through the sockets that had a hindrance when last seen."""

    def __init__(self, walk: Walk, watched: Map) -> None:
        self._walk = walk
        self._addresses = [] if watched.is_empty() else [key for key, _ in watched.raw_items()]

    def advance(self, for_s: float = float("inf")) -> bool:
        state, until_s = self._walk.state, time.thread_time() + for_s
        while self._addresses and time.thread_time() < until_s:
            piece = self._addresses[-len(state.sockets) :]
            del self._addresses[-len(piece) :]
            ctypes.memmove(state.sockets, packed := b"".join(piece), len(packed))
            state.found = len(piece)
            while state.found:
                self._walk.request(WATCH, True)
        return not self._addresses


class StallWatcher(Tracer):
    def __init__(self, session: Session, walk: Walk) -> None:
        self._session, self._walk = session, walk
        period_s = min(session.options.stall_ns / NS_PER_S / _PASSES_IN_A_STALL, _LONGEST_PERIOD_S)
        revisit = partial(_Revisit, walk, session.maps["watched_sockets"])
        self._rounds = [
            Rounds(revisit, period_s, _REVISITING_SHARE),
            Rounds(self._search, period_s, _WALKING_SHARE),
        ]
        # So that sockets which were leaked before the start are known when they close.
        self.look_now()

    def look_now(self) -> None:
        for rounds in self._rounds:
            rounds.hurry()

    def read(self, batch: Batch) -> None:
        for rounds in self._rounds if self._session.state.enabled else ():
            rounds.advance()

    def close(self) -> None:
        self._walk.close()

    def _search(self) -> Pass:
        self._walk.state.round += 1
        return Pass(self._walk, False, partial(self._walk.request, WATCH, False))
