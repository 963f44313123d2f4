"""Keeps one namespace's ruleset, and knows which drops it is good for."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from cmtrace.firewall import elimination, reading
from cmtrace.firewall.facts import Answers, Facts
from cmtrace.firewall.finding import Finding
from cmtrace.firewall.packet import Packet
from cmtrace.firewall.reading import Fingerprint
from cmtrace.firewall.rules import BaseChain
from cmtrace.firewall.tools import Tools
from cmtrace.firewall.view import Case

_MAX_JUDGEMENTS = 1024
#: A ruleset that has not changed is read again only for its counters and dynamic sets. That is done
#: at most so often, and in so much of the time.
_RECOUNT_NS, _RECOUNTING_SHARE = 1_000_000_000, 0.1
#: A tool that was missing or failed gets another try.
_RETRY_NS = 10_000_000_000


class Judgement(NamedTuple):
    finding: Finding
    wants_reading: bool
    rests_on: Answers


@dataclass
class Snapshot:
    chains: list[BaseChain]
    fingerprint: Fingerprint
    #: When its reading began and ended.
    read_ns: int
    read_until_ns: int
    #: Other rules are known to have been in force at this time, and these at `checked_ns`.
    superseded_ns: int
    checked_ns: int
    judgements: dict[object, Judgement] = field(default_factory=dict)


def _any_source_port(packet: Packet) -> Packet:
    """The packets of a flood differ only in that."""
    tracking = packet.tracking
    if tracking and tracking.original:
        tracking = tracking._replace(original=tracking.original._replace(sport=-1))
    return packet._replace(addresses=packet.addresses._replace(sport=-1), tracking=tracking)


class Ruleset:
    """Its methods must run in the namespace."""

    def __init__(self, tools: Tools, ip_version: int, on_read: Callable[[], None]) -> None:
        self._tools, self._version, self._on_read = tools, ip_version, on_read
        self._latest: Snapshot | None = None
        #: For a drop that is asked about after a change, and to compare counters with.
        self._previous: Snapshot | None = None
        self.recount_at_ns = 0

    def _read(self, fingerprint: Fingerprint, began_ns: int) -> Snapshot:
        self._on_read()
        old, self._previous = self._latest, None
        chains = reading.Reader(self._tools, self._version).base_chains()
        superseded_ns = 0
        if old and old.fingerprint.namespace == fingerprint.namespace:
            superseded_ns = old.superseded_ns if old.fingerprint == fingerprint else old.checked_ns
        if reading.fingerprint(self._version).rules != fingerprint.rules:
            superseded_ns = began_ns
        self._previous = old
        ended_ns = time.monotonic_ns()
        self._latest = Snapshot(chains, fingerprint, began_ns, ended_ns, superseded_ns, began_ns)
        return self._latest

    def _snapshot_for(self, moment_ns: int) -> Snapshot:
        latest, previous = self._latest, self._previous
        if latest and moment_ns <= latest.checked_ns:
            if previous and previous.superseded_ns < moment_ns <= latest.superseded_ns:
                return previous if moment_ns <= previous.checked_ns else latest
            return latest
        now_ns = time.monotonic_ns()
        fingerprint = reading.fingerprint(self._version)
        if not latest or latest.fingerprint != fingerprint:
            self.recount_at_ns = 0
            return self._read(fingerprint, now_ns)
        failed = any(chain.table.unread for chain in latest.chains)
        if failed and now_ns > latest.read_ns + _RETRY_NS:
            return self._read(fingerprint, now_ns)
        latest.checked_ns = now_ns
        return latest

    def recount(self) -> None:
        began_ns = time.monotonic_ns()
        self._read(reading.fingerprint(self._version), began_ns)
        took_ns = time.monotonic_ns() - began_ns
        self.recount_at_ns = began_ns + max(_RECOUNT_NS, int(took_ns / _RECOUNTING_SHARE))

    def judge(self, packet: Packet, dropped_ns: int, known: Answers) -> Judgement:
        snapshot, previous = self._snapshot_for(dropped_ns), self._previous
        case = Case(packet, Facts(known), (dropped_ns - snapshot.read_ns) / 1e9)
        current = dropped_ns > snapshot.superseded_ns
        earlier = []
        if previous and previous.fingerprint == snapshot.fingerprint:
            earlier = previous.chains if previous.read_until_ns < dropped_ns else []
        circumstances = case.read_after_drop, current, bool(earlier)
        exact, general = (packet, circumstances), (_any_source_port(packet), circumstances)
        for key in (general, exact):
            if (made := snapshot.judgements.get(key)) and Facts(known).agree_with(made.rests_on):
                return made

        finding = elimination.judge(case, snapshot.chains, earlier, current)
        in_doubt = bool(finding.candidates) and not finding.unread
        made = Judgement(finding, case.wants_reading and in_doubt, case.facts.used)
        if not case.used_age:
            if len(snapshot.judgements) >= _MAX_JUDGEMENTS:
                snapshot.judgements.clear()
            snapshot.judgements[exact if case.used_source_port else general] = made
        return made

    def nat_targets(self, packet: Packet, sent_ns: int, known: Answers) -> tuple[str, ...]:
        snapshot = self._snapshot_for(sent_ns)
        case = Case(packet, Facts(known), (sent_ns - snapshot.read_ns) / 1e9)
        return elimination.nat_targets(case, snapshot.chains)
