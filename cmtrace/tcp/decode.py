"""From records to events. This is the hot path: all that records share is worked out once."""

import ctypes
import errno
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from cmtrace.events import KINDS, NS_PER_S, TYPES, Event, format_second, make
from cmtrace.kernel.btf import Btf, locate, unpacker
from cmtrace.kernel.names import Owner, address_text
from cmtrace.kernel.session import Session
from cmtrace.memo import Memo
from cmtrace.tcp import details
from cmtrace.tcp.fields import Filler, OwnFields
from cmtrace.tcp.listeners import Listeners
from cmtrace.tcp.verdicts import PHASES, ROLES, SEGMENTS, STATES, Sign, Verdict, cause_of

_OWN_PHASES = PHASES[: PHASES.index("setup")]


class Pattern(NamedTuple):
    """All that follows from a record's owner, verdict and service port."""

    #: Gives a new event that has those fields.
    copy: Callable[[], Event]
    fill: Filler
    #: Set if the event needs a detail or phases.
    unfinished: Verdict | None


class Decoder:
    def __init__(
        self,
        session: Session,
        types: Btf,
        listeners: Listeners,
        drops: dict[int, str],
        phases: bool,
    ) -> None:
        self._session, self._listeners = session, listeners
        self._drops, self._phases = drops, phases
        self._record = types.struct("record")
        self._verdict = types.struct("verdict")
        owner_bytes, verdict_bytes = map(ctypes.sizeof, (types.struct("owner"), self._verdict))
        self._pattern_parts = struct.Struct(f"={owner_bytes}s{verdict_bytes}sH").unpack
        self._facts = locate(self._record, "facts")[1]
        self.record_bytes = ctypes.sizeof(self._record) if phases else self._record.phases_ns.offset
        self._own_fields = OwnFields(self._facts)
        self._phases_ns = struct.Struct(f"{ctypes.sizeof(self._facts)}x{len(PHASES) - 1}Q")
        self._layouts = Memo(self._layout)
        self._places = Memo(_name_place)
        self._patterns = Memo(self._pattern)
        self.verdicts = Memo(self._name_verdict)

    def decode(self, records: bytes, stride: int, explain: bool = True) -> list[Event]:
        patterns, places, offset_ns = self._patterns, self._places, self._session.clock.offset_ns
        start_ns = end_ns = 0
        events = []
        unpacked = self._layouts[stride].iter_unpack(records)
        for time_ns, conn, elapsed_ns, pattern, place, lport, rport, facts in unpacked:
            if not start_ns <= time_ns < end_ns:
                prefix, second_ns, start_ns, end_ns = _stretch_of_time(time_ns, offset_ns)
            copy, fill, unfinished = patterns[pattern]
            event = copy()
            event.time = f"{prefix}{time_ns - second_ns}Z"
            event.conn = conn or None
            event.netns, event.laddr, event.raddr = places[place]
            event.lport = lport or None
            event.rport = rport or None
            fill(event, elapsed_ns or None, facts)
            if unfinished and explain:
                self.complete(event, unfinished, time_ns, facts)
            events.append(event)
        return events

    def decode_one(self, record: Any) -> Event:
        """A struct record from a map, without what complete() adds."""
        return self.decode(bytes(record), ctypes.sizeof(record), explain=False)[0]

    def complete(self, event: Event, verdict: Verdict, time_ns: int, facts: bytes) -> None:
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
        members = ["time_ns", "conn", "elapsed_ns", "id.owner:id.port"]
        members += ["id.place.laddr:id.place.netns", "id.place.lport", "id.place.rport"]
        facts = "facts:phases_ns" if self._phases else "facts"
        return unpacker(self._record, *members, facts, size=stride)

    def _name_verdict(self, raw: bytes) -> Verdict:
        given = self._verdict.from_buffer_copy(raw)
        drop = given.drop_reason
        return Verdict(
            kind=KINDS[given.kind],
            signs=Sign(given.signs),
            error=errno.errorcode.get(given.error, str(given.error)) if given.error else None,
            drop=self._drops.get(drop, f"reason {drop}") if drop else None,
            role=ROLES[given.role],
            segment=SEGMENTS[given.segment],
            old_state=STATES[given.states >> 4],
            new_state=STATES[given.states & 15],
        )

    def _pattern(self, raw: bytes) -> Pattern:
        owner, raw_verdict, port = self._pattern_parts(raw)
        verdict = self.verdicts[raw_verdict]
        fixed, fill = self._own_fields.of(verdict)
        event = make(
            TYPES[verdict.kind],
            proto="tcp",
            **self._session.owners.named[owner]._asdict(),
            role=verdict.role,
            port=port or None,
            ok=not verdict.has(Sign.FAILED),
            errno=None if verdict.has(Sign.ORPHANED) else verdict.error,
            cause=cause_of(verdict),
            **fixed,
        )
        if self._session.options.ancestors and event.pid:
            event.ancestors = self._session.owners.ancestors[owner]
        has_more = verdict.has(Sign.FAILED | Sign.RETRIED)
        has_more |= self._phases and verdict.kind == "connect"
        copy = event.__copy__  # type: ignore[attr-defined]
        return Pattern(copy, fill, verdict if has_more else None)


def _stretch_of_time(time_ns: int, offset_ns: int) -> tuple[str, int, int, int]:
    """Makes format_time quicker: while the nanoseconds keep their number of digits, all the text
    before those is the same. Gives that text, the second's start, and the stretch's two ends."""
    seconds, ns = divmod(time_ns + offset_ns, NS_PER_S)
    digits, second_ns = len(str(ns)), time_ns - ns
    prefix = f"{format_second(seconds)}.{'0' * (9 - digits)}"
    return prefix, second_ns, second_ns + 10 ** (digits - 1), second_ns + 10**digits


def _name_place(raw: bytes) -> tuple[int | None, str | None, str | None]:
    laddr, raddr, netns = struct.unpack("16s16sI", raw)
    return netns or None, address_text(laddr), address_text(raddr)
