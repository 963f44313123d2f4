"""Completes the event of a failure with what Python can find out, and gives it its sentence.

Reading a ruleset may take seconds. An event that needs one waits here, while the others pass.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple
lazy from concurrent import futures  # it is slow to import, and seldom needed

from cmtrace.events import Event
from cmtrace.firewall.firewalls import Finding, Firewalls
from cmtrace.host.clock import kernel_ns
from cmtrace.tcp import causes, firewall, other_end
from cmtrace.tcp.case import Case
from cmtrace.tcp.lookups import Lookups

#: How long a batch waits for new answers, which keeps events in order where rulesets are small.
#: And how long the end of a trace waits.
_SHORT_WAIT_S, _LAST_WAIT_S = 0.05, 10
#: The causes for which the server has a `reject`, and after which the client fails at once.
_ANSWERED = ("no_listener", "firewall_reject")


class _Waiting(NamedTuple):
    case: Case
    answers: list[futures.Future[Any]]
    take_in: Callable[[Case, list[Any]], None]


def _take_finding(case: Case, findings: list[Finding]) -> None:
    unread = Finding(unread="the trace ended before the ruleset had been read")
    firewall.take_in(case, findings[0] if findings else unread)


def _take_targets(case: Case, answers: list[tuple[str, ...]]) -> None:
    if targets := next(filter(None, answers), None):
        case.nat_targets, case.peer = targets, None


def _own_time_ns(time_ns: int) -> int:
    """In a time namespace, Python's monotonic clock is not the kernel's."""
    return time_ns - kernel_ns() + time.monotonic_ns()


class Inquiry:
    def __init__(self, lookups: Lookups, function_hooks: bool) -> None:
        self.lookups, self._function_hooks = lookups, function_hooks
        self.firewalls = Firewalls()
        self._waiting: list[_Waiting] = []
        self._behind = False

    def explain(self, case: Case, rule: causes.Rule | None) -> bool:
        """`rule` is the one for the kernel's evidence. Gives False if the event has been kept."""
        outcome = case.outcome
        case.place_drop(outcome.hook)
        other_end.find(case)
        if waiting := self._ask_for_rule(case) or self._ask_for_nat(case):
            self._waiting.append(waiting)
            return False
        _conclude(case, rule if case.outcome is outcome else causes.rule_for(case.outcome))
        return True

    def answered(self, final: bool) -> list[Event]:
        """The kept events that are complete now; or if this call is `final`, all of them."""
        if self._waiting and (final or not (self._behind or self.lookups.in_a_hurry())):
            answers = [answer for each in self._waiting for answer in each.answers]
            futures.wait(answers, _LAST_WAIT_S if final else _SHORT_WAIT_S)
        events, still = [], []
        for each in self._waiting:
            results = [answer.result() for answer in each.answers if answer.done()]
            if len(results) < len(each.answers) and not final:
                still.append(each)
                continue
            each.take_in(each.case, results)
            _conclude(each.case, causes.rule_for(each.case.outcome))
            events.append(each.case.event)
        self._waiting, self._behind = still, bool(still)
        return events

    def close(self) -> None:
        self.firewalls.close()

    def _ask_for_rule(self, case: Case) -> _Waiting | None:
        if not {"filtered_packet", "drop_site"} <= case.sections.keys():
            return None
        if case.outcome.has("conntrack_full") or case.outcome.kind == "socket":
            return None
        packet = firewall.dropped_packet(case)
        if path := self.lookups.path_of(packet.netns, case.event.pid):
            dropped_ns = _own_time_ns(case.sections["drop_site"].dropped_ns)
            return _Waiting(
                case, [self.firewalls.rule_for(path, packet, dropped_ns)], _take_finding
            )
        firewall.take_in(case, Finding(unread="its namespace is gone, or closed to cmtrace"))
        return None

    def _ask_for_nat(self, case: Case) -> _Waiting | None:
        """A reset of a SYN ends its conntrack entry, and only a function hook has seen that."""
        outcome, path = case.outcome, case.path
        refused = outcome.kind == "connect" and outcome.has("reset_received") and not outcome.drop
        if self._function_hooks or not (refused and path) or case.event.nat_addr:
            return None
        sent_ns = _own_time_ns(case.time_ns)
        answers = [
            self.firewalls.targets_for(namespace, firewall.entering_syn(entry), sent_ns)
            for entry in path.entries
            if (namespace := self.lookups.path_of(entry.netns, case.event.pid))
        ]
        return _Waiting(case, answers, _take_targets) if answers else None


def _peer_cause(case: Case) -> str | None:
    """The two ends of a request that was turned away have one cause."""
    event, outcome = case.event, case.outcome
    if event.event == "connect" and outcome.has("arrived") and not outcome.has("drop_of_reply"):
        return event.cause
    return event.cause if event.event == "reject" and event.cause in _ANSWERED else None


def _conclude(case: Case, rule: causes.Rule | None) -> None:
    event = case.event
    event.cause = rule.cause if rule else None
    if peer := case.peer:
        event.peer_netns, event.peer_cause = peer.netns, peer.cause or _peer_cause(case)
        event.peer_pid, event.peer_comm = peer.owner.pid, peer.owner.comm
    event.detail = causes.detail(rule, case)
