"""From records to events. This is the hot path: all that records share is worked out once."""

import ctypes
import errno
import struct
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from cmtrace.events import KINDS, NS_PER_S, TYPES, Event, format_second
from cmtrace.kernel.btf import Btf, locate, unpacker
from cmtrace.kernel.names import Memo, Owner, address_text
from cmtrace.kernel.session import Session
from cmtrace.tcp import details
from cmtrace.tcp.listeners import Listeners
from cmtrace.tcp.verdicts import PHASES, ROLES, SEGMENTS, STATES, Sign, Verdict, cause_of

_CLOCK_MONOTONIC_COARSE = 6
_OWN_PHASES = PHASES[: PHASES.index("setup")]
_TOTALS = ("bytes_sent", "bytes_received", "unacked_bytes", "retransmits", "rtt_us", "idle_jiffies")

#: Gives the fields of one kind of event, from a record's elapsed time and facts.
OwnFields = Callable[[int | None, bytes], tuple[object, ...]]


class Outcome(NamedTuple):
    """All that follows from a record's verdict."""

    make: Callable[..., Event]
    role: str | None
    ok: bool
    errno: str | None
    cause: str | None
    own_fields: OwnFields
    #: Whether the event needs a detail, phases or ancestors.
    has_more: bool
    verdict: Verdict


class Decoder:
    def __init__(
        self,
        session: Session,
        types: Btf,
        listeners: Listeners,
        drops: dict[int, str],
        phases: bool,
    ) -> None:
        self._session, self._listeners, self._drops, self._phases = (
            session,
            listeners,
            drops,
            phases,
        )
        self._record = types.struct("record")
        self._verdict = types.struct("verdict")
        self._facts = locate(self._record, "facts")[1]
        self.record_bytes = ctypes.sizeof(self._record) if phases else self._record.phases_ns.offset
        self._totals = unpacker(self._facts, *(f"totals.{name}" for name in _TOTALS)).unpack_from
        self._backlog = unpacker(self._facts, "attempt.queue_limit").unpack_from
        self._retries = unpacker(self._facts, "attempt.retries").unpack_from
        self._phases_ns = struct.Struct(f"{ctypes.sizeof(self._facts)}x{len(PHASES) - 1}Q")
        self._jiffy_ns = round(time.clock_getres(_CLOCK_MONOTONIC_COARSE) * NS_PER_S)
        self._layouts = Memo(self._layout)
        self._places = Memo(_name_place)
        self.outcomes = Memo(self._judge)

    def decode(self, records: bytes, stride: int, explain: bool = True) -> list[Event]:
        owners, places, outcomes = self._session.owners.named, self._places, self.outcomes
        offset_ns = self._session.clock.offset_ns
        second, second_text = 0, ""
        events = []
        for record in self._layouts[stride].iter_unpack(records):
            time_ns, conn, elapsed_ns, owner, place, lport, rport, verdict, port, facts = record
            make, role, ok, error, cause, own_fields, has_more, named = outcomes[verdict]
            pid, comm, uid, cgroup, container, pod_uid = owners[owner]
            netns, laddr, raddr = places[place]

            # format_time, less a call: the 1 in front keeps the nanoseconds' leading zeroes.
            ns = time_ns + offset_ns - second
            if not 0 <= ns < NS_PER_S:
                seconds, ns = divmod(time_ns + offset_ns, NS_PER_S)
                second, second_text = seconds * NS_PER_S, format_second(seconds)
            # fmt: off
            event = make(
                f"{second_text}.{str(NS_PER_S + ns)[1:]}Z", "tcp", conn or None,
                pid, comm, uid, cgroup, container, pod_uid,
                netns, laddr, lport or None, raddr, rport or None, role, port or None,
                ok, error, cause, None, *own_fields(elapsed_ns or None, facts),
            )
            # fmt: on
            if has_more and explain:
                self.complete(event, named, time_ns, owner, facts)
            events.append(event)
        return events

    def decode_one(self, record: Any) -> Event:
        """A struct record from a map, without what complete() adds."""
        return self.decode(bytes(record), ctypes.sizeof(record), explain=False)[0]

    def complete(
        self, event: Event, verdict: Verdict, time_ns: int, owner: bytes, facts: bytes
    ) -> None:
        if self._session.options.ancestors and event.pid:
            event.ancestors = self._session.owners.ancestors[owner]
        if self._phases and verdict.kind == "connect":
            self._add_phases(event, verdict, facts)
        if event.cause or not event.ok or (verdict.kind == "connect" and verdict.has(Sign.RETRIED)):
            event.detail = details.detail(self._case(event, verdict, time_ns, facts))

    def _add_phases(self, event: Event, verdict: Verdict, facts: bytes) -> None:
        *parts, setup_ns, runqueue_ns = self._phases_ns.unpack(facts)
        if setup_ns:
            event.setup_ns = setup_ns
            event.phases_ns = {name: ns for name, ns in zip(_OWN_PHASES, parts, strict=True) if ns}
            event.runqueue_ns = runqueue_ns if verdict.has(Sign.RUNQUEUE_KNOWN) else None

    def _case(self, event: Event, verdict: Verdict, time_ns: int, raw_facts: bytes) -> details.Case:
        facts = self._facts.from_buffer_copy(raw_facts)
        if verdict.has(Sign.AT_ONCE):
            port = (event.netns or 0, event.lport or 0)
            binder = self._session.owners.named[bytes(facts.conflict.holder)]
        else:
            port, binder = (facts.attempt.netns, facts.attempt.port), Owner()
        return details.Case(event, verdict, facts, time_ns, self._listeners.on_port(*port), binder)

    def _layout(self, stride: int) -> struct.Struct:
        place = ("id.place.laddr:id.place.netns", "id.place.lport", "id.place.rport")
        facts = "facts:phases_ns" if self._phases else "facts"
        members = (
            "time_ns",
            "conn",
            "elapsed_ns",
            "id.owner",
            *place,
            "id.verdict",
            "id.port",
            facts,
        )
        return unpacker(self._record, *members, size=stride)

    def _judge(self, raw: bytes) -> Outcome:
        given = self._verdict.from_buffer_copy(raw)
        verdict = Verdict(
            kind=KINDS[given.kind],
            signs=Sign(given.signs),
            error=errno.errorcode.get(given.error, str(given.error)) if given.error else None,
            drop=self._drops.get(given.drop_reason, f"reason {given.drop_reason}")
            if given.drop_reason
            else None,
            role=ROLES[given.role],
            segment=SEGMENTS[given.segment],
            old_state=STATES[given.states >> 4],
            new_state=STATES[given.states & 15],
        )
        return Outcome(
            make=TYPES[verdict.kind],
            role=verdict.role,
            ok=not verdict.has(Sign.FAILED),
            errno=None if verdict.has(Sign.ORPHANED) else verdict.error,
            cause=cause_of(verdict),
            own_fields=self._own_fields(verdict),
            has_more=verdict.has(Sign.FAILED | Sign.RETRIED)
            or self._session.options.ancestors
            or (self._phases and verdict.kind == "connect"),
            verdict=verdict,
        )

    def _own_fields(self, verdict: Verdict) -> OwnFields:
        old, new, retries = verdict.old_state, verdict.new_state, self._retries
        match verdict.kind:
            case "state":
                return lambda elapsed, _: (old, new, elapsed)
            case "connect" if verdict.has(Sign.RETRIED) and not verdict.has(Sign.AT_ONCE):
                return lambda elapsed, facts: (elapsed, *retries(facts))
            case "connect":
                return lambda elapsed, _: (elapsed, 0)
            case "accept":
                return lambda elapsed, _: (elapsed,)
            case "listen" if verdict.has(Sign.FAILED):
                return lambda *_: (None,)
            case "listen":
                return lambda _, facts: self._backlog(facts)
            case "message":
                direction = "sent" if verdict.has(Sign.SENT) else "received"
                return lambda _, facts: (verdict.segment, direction, *retries(facts))
            case "close":
                return self._close_fields(verdict)
        return lambda *_: ()

    def _close_fields(self, verdict: Verdict) -> OwnFields:
        closed_by = "local" if verdict.has(Sign.CLOSED_LOCALLY) else "remote"
        totals, jiffy_ns = self._totals, self._jiffy_ns
        if verdict.has(Sign.LISTENER):
            return lambda elapsed, _: (closed_by, elapsed, *[None] * len(_TOTALS))

        def fields(elapsed: int | None, facts: bytes) -> tuple[object, ...]:
            sent, received, unacked, retransmits, rtt_us, idle = totals(facts)
            return (
                closed_by,
                elapsed,
                sent,
                received,
                unacked,
                retransmits,
                rtt_us * 1000 or None,
                idle * jiffy_ns,
            )

        return fields


def _name_place(raw: bytes) -> tuple[int | None, str | None, str | None]:
    laddr, raddr, netns = struct.unpack("16s16sI", raw)
    return netns or None, address_text(laddr), address_text(raddr)
