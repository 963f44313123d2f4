"""From records to events. This is the hot path: all that records share is worked out once."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from cmtrace.drops import UNTOLD
from cmtrace.events import TYPES, Event, Socket, make, stretch_of_time
from cmtrace.loader.btf import Btf, unpacker
from cmtrace.model.addresses import address_text
from cmtrace.model.memo import Memo
from cmtrace.session.clock import Clock
from cmtrace.session.owners import Owners
from cmtrace.tcp import causes
from cmtrace.tcp.case import Case, Peer
from cmtrace.tcp.inquiry import Inquiry
from cmtrace.tcp.outcome import Outcome, OutcomeNames
from cmtrace.tcp.sections import Copier, Sections

#: The field that a record's `elapsed_ns` is, for each kind of event that has one.
_ELAPSED = {
    "connect": "handshake_ns",
    "accept": "queue_ns",
    "close": "duration_ns",
    "state": "elapsed_ns",
    "stall": "stalled_ns",
}
_FLOW_BYTES = 6
_HEAD = ["time_ns", "conn", "flow", "elapsed_ns", "id.owner:id.outcome.new_state"]
_HEAD += ["id.outcome.port", "id.tuple.laddr:id.tuple.netns", "id.tuple.lport", "id.tuple.rport"]


class _Pattern(NamedTuple):
    """All that follows from a record's owner and outcome, whatever its port."""

    #: Gives a new event that has those fields.
    copy: Callable[[], Event]
    elapsed_field: str
    copiers: Mapping[int, Copier]
    #: Set if the event needs a sentence.
    outcome: Outcome | None
    rule: causes.Rule | None


class TcpDecoder:
    def __init__(
        self,
        types: Btf,
        clock: Clock,
        owners: Owners,
        outcomes: OutcomeNames,
        inquiry: Inquiry,
    ) -> None:
        self._clock, self._owners, self._outcomes, self._inquiry = clock, owners, outcomes, inquiry
        self._sections = Sections(types, {"owner": owners.named.__getitem__})
        self.head_bytes = self._sections.head_bytes
        self._read_head = unpacker(types.struct("record"), *_HEAD, size=self.head_bytes).unpack_from
        self._owner_bytes = ctypes.sizeof(types.struct("owner"))
        self._addresses = Memo(_name_addresses)
        self._patterns = Memo(self._pattern)
        owners.on_rename(self._patterns.clear)

    def decode(self, records: Iterable[bytes], explain: bool = True) -> list[Event]:
        """Leaves out those that the inquiry keeps until it has an answer."""
        patterns, addresses, offset_ns = self._patterns, self._addresses, self._clock.offset_ns
        read_head, head_bytes = self._read_head, self.head_bytes
        events = []
        start_ns = end_ns = 0
        for record in records:
            time_ns, conn, flow, elapsed_ns, pattern, port, where, lport, rport = read_head(record)
            if not start_ns <= time_ns < end_ns:
                prefix, second_ns, start_ns, end_ns = stretch_of_time(time_ns, offset_ns)
            copy, elapsed_field, copiers, outcome, _ = patterns[pattern]
            event = copy()
            event.time = f"{prefix}{time_ns - second_ns}Z"
            event.conn = conn or None
            event.netns, event.laddr, event.raddr = addresses[where]
            event.port = port or None
            event.lport = lport or None
            event.rport = rport or None
            if flow:
                event.flow = flow.to_bytes(_FLOW_BYTES, "big").hex()
            if elapsed_ns:
                setattr(event, elapsed_field, elapsed_ns)
            at, end = head_bytes, self._sections.sound_length(record) if outcome else len(record)
            while at < end:
                at = copiers[record[at]](event, record, at)
            if not (outcome and explain) or self.explain(event, record):
                events.append(event)
        return events

    def as_sent(self, record: Any) -> bytes:
        """A struct record from a map, as the ring would have it."""
        return bytes(record)[: self.head_bytes + record.length]

    def explain(self, event: Event, record: bytes, peer: Peer | None = None) -> bool:
        """Gives the event its sentence, which is about the addresses that it has now. Gives False
        if that must wait, and the inquiry has kept the event. A socket's never waits."""
        time_ns, _, _, _, pattern, *_ = self._read_head(record)
        *_, outcome, rule = self._patterns[pattern]
        if not outcome:
            return True
        sections = self._sections.read(record)
        if earlier := sections.get("earlier_drops"):
            reason = self._outcomes.drop_reason(earlier.reason)
            earlier.reason = "no reason given" if reason in UNTOLD else reason
        case = Case(event, outcome, sections, time_ns, self._inquiry.lookups, peer)
        return self._inquiry.explain(case, rule)

    def _pattern(self, raw: bytes) -> _Pattern:
        owner, outcome = raw[: self._owner_bytes], self._outcomes.read(raw[self._owner_bytes :])
        rule = causes.rule_for(outcome)
        event = make(
            TYPES.get(outcome.kind, Socket),
            proto="tcp",
            **self._owners.fields(owner),
            role=outcome.role,
            ok=not outcome.has("failed"),
            errno=None if outcome.has("orphaned") else outcome.error,
            cause=rule.cause if rule else None,
            drop_reason=outcome.given_reason,
            harmless=outcome.harmless,
            **_own_fields(outcome),
        )
        troubled = outcome.has("failed") or (outcome.kind != "message" and outcome.has("retried"))
        troubled |= outcome.has("lossy") or outcome.kind == "stall"
        copy = event.__copy__  # type: ignore[attr-defined]
        elapsed_field, copiers = _ELAPSED.get(outcome.kind, ""), self._sections.copiers[type(event)]
        return _Pattern(copy, elapsed_field, copiers, outcome if troubled else None, rule)


def _own_fields(outcome: Outcome) -> dict[str, object]:
    """Of the fields that only this kind of event has, those that no section gives."""
    match outcome.kind:
        case "connect" | "accept":
            return {"retries": 0}
        case "close":
            return {"closed_by": "local" if outcome.has("closed_locally") else "remote"}
        case "state":
            return {"old_state": outcome.old_state, "new_state": outcome.new_state}
        case "stall" | "socket":
            return {"state": outcome.old_state}
        case "message":
            direction = "sent" if outcome.has("sent") else "received"
            return {"message": outcome.segment, "direction": direction, "retries": 0}
    return {}


def _name_addresses(raw: bytes) -> tuple[int | None, str | None, str | None]:
    laddr, raddr, netns = struct.unpack("16s16sI", raw)
    return netns or None, address_text(laddr), address_text(raddr)
