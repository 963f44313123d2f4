"""The fields that each kind of event has to itself, from a record's elapsed time and facts."""

import time
from collections.abc import Callable
from typing import Any

from cmtrace.events import NS_PER_S, Accept, Close, Connect, Event, Listen, Message, State
from cmtrace.kernel.btf import CType, unpacker
from cmtrace.tcp.verdicts import Sign, Verdict

_CLOCK_MONOTONIC_COARSE = 6
_TOTALS = ("bytes_sent", "bytes_received", "unacked_bytes", "retransmits", "rtt_us", "idle_jiffies")

Filler = Callable[[Any, int | None, bytes], None]


class OwnFields:
    def __init__(self, facts: CType) -> None:
        self._totals = unpacker(facts, *(f"totals.{name}" for name in _TOTALS)).unpack_from
        self._backlog = unpacker(facts, "attempt.queue_limit").unpack_from
        self._retries = unpacker(facts, "attempt.retries").unpack_from
        self._jiffy_ns = round(time.clock_getres(_CLOCK_MONOTONIC_COARSE) * NS_PER_S)

    def of(self, verdict: Verdict) -> tuple[dict[str, object], Filler]:
        """Those that the verdict settles, and what sets the rest from each record."""
        match verdict.kind:
            case "state":
                return {"old_state": verdict.old_state, "new_state": verdict.new_state}, self._state
            case "connect" if verdict.has(Sign.RETRIED) and not verdict.has(Sign.AT_ONCE):
                return {}, self._retried_connect
            case "connect":
                return {"retries": 0}, self._connect
            case "accept":
                return {}, self._accept
            case "listen" if not verdict.has(Sign.FAILED):
                return {}, self._listen
            case "message":
                direction = "sent" if verdict.has(Sign.SENT) else "received"
                return {"message": verdict.segment, "direction": direction}, self._message
            case "close":
                closed_by = "local" if verdict.has(Sign.CLOSED_LOCALLY) else "remote"
                fill = self._listener_close if verdict.has(Sign.LISTENER) else self._close
                return {"closed_by": closed_by}, fill
        return {}, self._nothing

    def _nothing(self, event: Event, elapsed_ns: int | None, facts: bytes) -> None:
        pass

    def _state(self, event: State, elapsed_ns: int | None, facts: bytes) -> None:
        event.elapsed_ns = elapsed_ns

    def _connect(self, event: Connect, elapsed_ns: int | None, facts: bytes) -> None:
        event.handshake_ns = elapsed_ns

    def _retried_connect(self, event: Connect, elapsed_ns: int | None, facts: bytes) -> None:
        event.handshake_ns = elapsed_ns
        (event.retries,) = self._retries(facts)

    def _accept(self, event: Accept, elapsed_ns: int | None, facts: bytes) -> None:
        event.queue_ns = elapsed_ns

    def _listen(self, event: Listen, elapsed_ns: int | None, facts: bytes) -> None:
        (event.backlog,) = self._backlog(facts)

    def _message(self, event: Message, elapsed_ns: int | None, facts: bytes) -> None:
        (event.retries,) = self._retries(facts)

    def _listener_close(self, event: Close, elapsed_ns: int | None, facts: bytes) -> None:
        event.duration_ns = elapsed_ns

    def _close(self, event: Close, elapsed_ns: int | None, facts: bytes) -> None:
        sent, received, event.unacked_bytes, event.retransmits, rtt_us, idle = self._totals(facts)
        event.duration_ns = elapsed_ns
        event.bytes_sent, event.bytes_received = sent, received
        event.rtt_ns = rtt_us * 1000 or None
        event.idle_ns = idle * self._jiffy_ns
