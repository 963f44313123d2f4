"""Marks the failures after which their process reached the same port at another address at once.

bpf/tcp/fallbacks.h notes what each process did next. That may not have happened yet as a failure is
read, so its batch waits a moment, which keeps the events in order.
"""

import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from cmtrace.events import NS_PER_S, Event
from cmtrace.host.clock import kernel_ns
from cmtrace.loader.btf import Btf
from cmtrace.model.addresses import address_text
from cmtrace.model.memo import Memo
from cmtrace.session.session import Session

FALLBACK = "fallback"
OF_ATTEMPTS = frozenset({"connect", "reject", "message"})
_MS, _STEP_S = 1_000_000, 0.005
#: How long the failures that were judged one by one stand for those that were only counted.
_PRECEDENT_NS = 3 * NS_PER_S


def _is_ipv6(address: Any) -> bool:
    return ":" in (address_text(bytes(address)) or "")


class Fallbacks:
    def __init__(self, session: Session, types: Btf, in_a_hurry: Callable[[], bool]) -> None:
        self._attempts, self._clock = session.maps["failed_attempts"], session.clock
        self._in_a_hurry = in_a_hurry
        limits = types.constants("fallback")
        self._at_once_ns, self._in_all_ns = limits["AT_ONCE_MS"] * _MS, limits["IN_ALL_MS"] * _MS
        #: When a failure of each sort was last judged to be a fallback, and when not.
        self._judged_ns: Memo[Hashable, dict[bool, int]] = Memo(lambda _: {True: 0, False: 0})

    def mark(self, events: Iterable[Event]) -> None:
        for event in [e for e in events if not e.ok and e.event in OF_ATTEMPTS]:
            if key := int(event.flow or "0", 16) or event.conn:
                fell_back, now = self._await_verdict(event, key), kernel_ns()
                for port in (event.port, None):
                    self._judged_ns[event.event, event.cause, port][fell_back] = now
            else:
                fell_back = self._has_precedent(event)
            if fell_back:
                event.harmless = FALLBACK

    def _has_precedent(self, counted: Event) -> bool:
        """Whether all like it that were lately judged were fallbacks."""
        judged = self._judged_ns.get((counted.event, counted.cause, counted.port))
        return judged is not None and judged[True] > kernel_ns() - _PRECEDENT_NS > judged[False]

    def _await_verdict(self, event: Event, key: int) -> bool:
        while True:
            now, attempt = kernel_ns(), self._attempts.get(key)
            first = attempt and (
                attempt if attempt.round == key else self._attempts.get(attempt.round)
            )
            if first and first.reached_ns:
                return self._is_fallback(attempt, first)
            if now >= self._deadline_ns(event, attempt, first) or self._in_a_hurry():
                return False
            time.sleep(_STEP_S)

    def _deadline_ns(self, event: Event, attempt: Any, first: Any) -> int:
        if not first:
            # The attempt outlives its dropped SYN. Happy Eyeballs gives it up, if it is IPv6's.
            is_local = event.event != "connect" and (event.conn or event.peer_comm)
            may_race = is_local and ":" in (event.laddr or "") and event.cause != "no_listener"
            return event.time_ns - self._clock.offset_ns + (self._in_all_ns if may_race else _MS)
        if first.retried_ns > attempt.failed_ns:
            return int(attempt.began_ns + self._in_all_ns)
        return int(attempt.failed_ns + self._at_once_ns)

    def _is_fallback(self, attempt: Any, first: Any) -> bool:
        in_time = first.reached_ns - attempt.began_ns <= self._in_all_ns
        if not in_time or bytes(attempt.address) == bytes(first.reached):
            return False
        # Among several servers, one that fails is a fault, though another takes the request.
        to_ipv4 = _is_ipv6(attempt.address) and not _is_ipv6(first.reached)
        return to_ipv4 or not first.has_other_servers
