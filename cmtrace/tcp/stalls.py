"""Has the programs look for stalls. Their events come through the ring, like any other."""

from functools import partial

from cmtrace.events import NS_PER_S
from cmtrace.model.batch import Batch
from cmtrace.session.session import Session
from cmtrace.session.tracer import Tracer
from cmtrace.tcp.hooks import WATCH
from cmtrace.tcp.walk import Pass, Rounds, Walk

_PASSES_IN_A_STALL = 6
_LONGEST_PERIOD_S = 1
_SHARE_OF_A_CPU = 0.015


class StallWatcher(Tracer):
    def __init__(self, session: Session, walk: Walk) -> None:
        self._session, self._walk = session, walk
        period_s = min(session.options.stall_ns / NS_PER_S / _PASSES_IN_A_STALL, _LONGEST_PERIOD_S)
        self._rounds = Rounds(self._begin, period_s, _SHARE_OF_A_CPU)
        # So that sockets which were leaked before the start are known when they close.
        self.look_now()

    def look_now(self) -> None:
        self._rounds.hurry()

    def read(self, batch: Batch) -> None:
        if self._session.state.enabled:
            self._rounds.advance()

    def close(self) -> None:
        self._walk.close()

    def _begin(self) -> Pass:
        state = self._walk.state
        # A pass that was cut short has not counted them all.
        mode = "WATCHED" if state.watched or self._rounds.is_under_way() else "HINDERED"
        state.watched = 0
        state.round += 1
        return Pass(self._walk, mode, partial(self._walk.request, WATCH))
