"""The thread that answers questions about rulesets, in a bounded share of the time."""

import errno
import resource
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cmtrace.firewall.finding import Finding, Unreadable
from cmtrace.firewall.packet import Packet
from cmtrace.host import processes
from cmtrace.host.namespaces import run_inside

# These are most of the package, so only the worker's thread waits for them.
lazy from cmtrace.firewall.facts import Answers
lazy from cmtrace.firewall.rulesets import Ruleset
lazy from cmtrace.firewall.tools import Tools

MAX_WAITING = 16_384
#: It may work for this long at a stretch, and in the long run for this share of the time.
_BURST_S, _SHARE = 5.0, 0.2
#: How long one namespace keeps the others waiting, unless a single answer takes longer.
_TURN_S = 0.2
#: How long an answer waits for counters that cannot be read again yet.
_MAX_DELAY_NS = 1_000_000_000
#: A ruleset that nobody asks about is forgotten, and the thread ends with the last.
_KEEP_S, _MAX_RULESETS = 120.0, 64
GONE, ENDED = "its namespace is gone", "the trace ended first"


@dataclass(eq=False)
class Question:
    namespace: Path
    packet: Packet
    moment_ns: int
    about_nat: bool
    future: Future[Any]
    not_before_ns: int = 0

    @property
    def key(self) -> tuple[int, int]:
        return self.packet.netns, self.packet.ip_version

    def answer(self, answer: object) -> None:
        with suppress(InvalidStateError):  # it was cancelled, or answered by close()
            self.future.set_result(answer)

    def give_up(self, why: str) -> None:
        self.answer(() if self.about_nat else Finding(unread=why))


def _cpu_s() -> float:
    """With that of the tools that have ended."""
    tools = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + tools.ru_utime + tools.ru_stime


def _why(error: Exception, doing: str) -> str:
    if isinstance(error, Unreadable):
        return str(error)
    if not isinstance(error, OSError):
        return f"cmtrace failed on it ({error!r:.200})"
    if doing == "entering" and error.errno in (errno.ENOENT, errno.ESRCH, errno.EINVAL):
        return GONE
    if error.errno == errno.EPERM:
        return "it needs CAP_SYS_ADMIN" if doing == "entering" else "it needs CAP_NET_ADMIN"
    if error.errno == errno.EACCES and doing == "entering":
        return "it needs CAP_SYS_PTRACE"
    return f"{doing} it failed ({error.strerror})"


class Worker:
    def __init__(self) -> None:
        self.reads = 0
        self._changed = threading.Condition()
        #: A question stays here until it has its answer.
        self._waiting: list[Question] = []
        self._running = self._closed = False
        self._tools: Tools | None = None
        #: With when each was last used, the least recent first.
        self._rulesets: dict[tuple[int, int], tuple[Ruleset, float]] = {}
        #: When all work so far would have ended, had it kept to its share from its start.
        self._paid_until = 0.0

    def ask(self, question: Question) -> None:
        with self._changed:
            refusal = ENDED if self._closed else None
            if len(self._waiting) >= MAX_WAITING:
                refusal = "too many drops came at once"
            if not (refusal or self._running):
                try:
                    threading.Thread(target=self._run, name="firewall", daemon=True).start()
                    self._running = True
                except RuntimeError:
                    refusal = "no thread could be started"
            if not refusal:
                self._waiting.append(question)
                self._changed.notify()
        if refusal:
            question.give_up(refusal)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            waiting, self._waiting = self._waiting, []
            self._changed.notify()
        if self._tools:
            self._tools.stop()
        for question in waiting:
            question.give_up(ENDED)

    def _run(self) -> None:
        while questions := self._next_turn():
            began, cpu_before_s = time.monotonic(), _cpu_s()
            try:
                run_inside(questions[0].namespace, lambda: self._take_turn(questions))
            except (OSError, RuntimeError) as error:
                for question in questions:
                    question.give_up(_why(error, "entering"))
            # Each is too much at times: one has the waits for a CPU, the other all threads' work.
            cost_s = min(time.monotonic() - began, _cpu_s() - cpu_before_s)
            self._paid_until = max(self._paid_until, began) + cost_s / _SHARE

    def _next_turn(self) -> list[Question]:
        """Those of one namespace. None ends the thread."""
        while True:
            self._forget()
            with self._changed:
                self._waiting = [each for each in self._waiting if not each.future.done()]
                if self._closed or not (self._waiting or self._rulesets):
                    self._rulesets.clear()
                    self._running = False
                    return []
                now_ns = time.monotonic_ns()
                rest_s = self._paid_until - _BURST_S / _SHARE - now_ns / 1e9
                due = [each for each in self._waiting if each.not_before_ns <= now_ns]
                if due and rest_s <= 0:
                    first = due[0].namespace, due[0].key
                    return [each for each in due if (each.namespace, each.key) == first]
                waits_s = [(each.not_before_ns - now_ns) / 1e9 for each in self._waiting]
                self._changed.wait(max(rest_s, min(waits_s, default=_KEEP_S / 4)))

    def _forget(self) -> None:
        for key, (_, used) in [*self._rulesets.items()]:
            if used < time.monotonic() - _KEEP_S or len(self._rulesets) > _MAX_RULESETS:
                del self._rulesets[key]

    def _ruleset(self, key: tuple[int, int]) -> Ruleset:
        self._tools = self._tools or Tools()
        ruleset, _ = self._rulesets.pop(key, None) or (Ruleset(self._tools, key[1], self._count), 0)
        self._rulesets[key] = ruleset, time.monotonic()
        return ruleset

    def _count(self) -> None:
        self.reads += 1

    def _take_turn(self, questions: Sequence[Question]) -> None:
        """Runs in the namespace."""
        is_there = processes.netns("thread-self") == questions[0].packet.netns
        ends = time.monotonic() + _TURN_S
        known: Answers = {}
        for question in questions:
            try:
                if not is_there:
                    raise Unreadable(GONE)
                self._answer(question, self._ruleset(question.key), known)
            except Exception as error:  # a ruleset is anybody's input, and must not end a trace
                question.give_up(_why(error, "reading"))
            if self._closed or time.monotonic() > ends:
                return

    def _answer(self, question: Question, ruleset: Ruleset, known: Answers) -> None:
        if question.about_nat:
            return question.answer(ruleset.nat_targets(question.packet, question.moment_ns, known))
        judgement = ruleset.judge(question.packet, question.moment_ns, known)
        if judgement.wants_reading:
            wait_ns = ruleset.recount_at_ns - time.monotonic_ns()
            if wait_ns <= 0:
                ruleset.recount()
                judgement = ruleset.judge(question.packet, question.moment_ns, known)
            elif wait_ns <= _MAX_DELAY_NS and not question.not_before_ns:
                question.not_before_ns = ruleset.recount_at_ns
                return None
        return question.answer(judgement.finding)
