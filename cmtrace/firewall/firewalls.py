"""Which rule dropped a packet, asked without waiting for the answer."""

import os
from pathlib import Path
from typing import Any
lazy from concurrent.futures import Future  # it brings logging, which slows a start

from cmtrace.firewall.finding import Finding
from cmtrace.firewall.packet import Packet
lazy from cmtrace.firewall.worker import ENDED, Question, Worker

__all__ = ["Finding", "Firewalls"]


class Firewalls:
    """Those of all namespaces. Nothing is imported, started or read until the first question.

    A namespace is a path such as /proc/PID/ns/net, and a time is by time.monotonic_ns(). A future
    never raises, and its callbacks may run in another thread, inside the namespace.
    """

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._pid = os.getpid()
        self._closed = False

    @property
    def reads(self) -> int:
        """How many times a ruleset has been read."""
        return self._worker.reads if self._worker else 0

    def rule_for(self, namespace: Path, packet: Packet, dropped_ns: int) -> Future[Finding]:
        return self._ask(namespace, packet, dropped_ns, about_nat=False)

    def targets_for(self, namespace: Path, packet: Packet, sent_ns: int) -> Future[tuple[str, ...]]:
        """Where DNAT or a redirect may send this SYN, at the hook "prerouting" or "output"."""
        return self._ask(namespace, packet, sent_ns, about_nat=True)

    def close(self) -> None:
        """Answers what is still open, at once. In a forked child all of that is the parent's."""
        self._closed = True
        if os.getpid() != self._pid:
            self._worker = None
        elif self._worker:
            self._worker.close()

    def _ask(self, namespace: Path, packet: Packet, moment_ns: int, about_nat: bool) -> Future[Any]:
        question = Question(namespace, packet, moment_ns, about_nat, Future())
        if self._closed:
            question.give_up(ENDED)
        else:
            self._worker = self._worker or Worker()
            self._worker.ask(question)
        return question.future
