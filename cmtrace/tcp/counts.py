"""Empties the tables in which the kernel counts events: the tallies and the folds."""

import ctypes
from collections.abc import Collection
from typing import Any

from cmtrace.events import Event
from cmtrace.host.clock import kernel_ns
from cmtrace.loader.btf import Btf, locate, unpacker
from cmtrace.model.batch import OTHER_PORT, Batch, Timing
from cmtrace.model.options import Counting
from cmtrace.session.cgroup_names import Cgroup
from cmtrace.session.session import Session
from cmtrace.tcp.decode import TcpDecoder
from cmtrace.tcp.named_clients import NamedClients

#: The members of struct identity that each field needs. The outcome's fields need none.
_MEMBERS = {
    **{name: (f"owner.{name}", "owner.flags") for name in ("pid", "comm", "uid")},
    **dict.fromkeys(Cgroup._fields, ("owner.cgroup", "owner.flags")),
    **{name: (f"tuple.{name}",) for name in ("netns", "laddr", "raddr", "lport", "rport")},
    "port": ("outcome.port",),
}
#: In a table, a connect or accept is counted by this duration where it has one, and by no other.
_COUNTING_PHASES = ("none", "handshake", "accept_queue")
_TALLIES = ("tallies", "failure_tallies", "other_tallies")


class Counts:
    def __init__(self, session: Session, types: Btf, decoder: TcpDecoder) -> None:
        self._session, self._types, self._decoder = session, types, decoder
        self._phases = {n: name.lower() for n, name in types.names("phase").items()}
        self._counting = session.options.counting
        self._maps = [session.maps[name] for name in (_TALLIES if self._counting else ["folds"])]
        key, tally = types.struct("tally_key"), types.struct("tally")
        self._read_key = unpacker(key, "id", "bucket_ns", "phase", "other_port").unpack
        self._read_epoch = unpacker(key, "epoch").unpack
        self._read_tally = unpacker(tally, "count", "sum_ns", "max_ns").unpack
        self._record = types.struct("record")
        counting = self._counting or Counting(())
        self._fields = counted_by(session, (*counting.fields, *counting.labelling.fields))
        self._counting_phases = ("none",) if counting.max_ports else _COUNTING_PHASES
        self._clients = NamedClients(session, counting.labelling.expire_ns)
        group_by(session, types, "EVENTS", self._fields)
        group_by(session, types, "UNLABELLED", counted_by(session, counting.fields))

    def sweep(self, batch: Batch) -> None:
        if self._counting and self._counting.labelling.fields:
            self._clients.forget_idle()
        if all(table.is_empty() for table in self._maps):
            return
        epoch = self._session.turn_epoch()
        if self._counting:
            for name in _TALLIES:
                kept = None if name == "other_tallies" else self._fields
                self._add_tallies(self._take(name, epoch), kept, batch)
            return
        samples, fold_type = self._take("fold_samples", epoch), self._session.maps["folds"].value
        for key, raw in self._take("folds", epoch).items():
            if (fold := fold_type.from_buffer_copy(raw)).folded:
                batch.events += self._unfold(fold, self._record.from_buffer_copy(samples[key]))

    def _take(self, name: str, epoch: int) -> dict[bytes, bytes]:
        table = self._session.maps[name]
        due = {key: value for key, value in table.raw_items() if self._read_epoch(key)[0] <= epoch}
        table.delete_all(list(due))
        return due

    def _add_tallies(
        self, tallies: dict[bytes, bytes], kept: Collection[str] | None, batch: Batch
    ) -> None:
        """`kept` has the fields that they were counted by, or is None for the table of others."""
        rows = [(*self._read_key(key), *self._read_tally(value)) for key, value in tallies.items()]
        groups = list(dict.fromkeys((row[0], row[3]) for row in rows))
        identities = [identity for identity, _ in groups]
        events, other = events_of(self._types, self._decoder, identities, kept or ()), kept is None
        event_of = dict(zip(groups, events, strict=True))
        for identity, bucket_ns, number, other_port, count, sum_ns, max_ns in rows:
            event, phase = event_of[identity, other_port], self._phases[number]
            if other_port:
                event.port = OTHER_PORT
            if phase in self._counting_phases:
                event.count += count
            if phase != "none":
                timing = Timing(event, phase, bucket_ns, count, sum_ns, max_ns, other)
                batch.counted_timings.append(timing)
        (batch.other if other else batch.events).extend(event for event in events if event.count)

    def _unfold(self, fold: Any, sample: Any) -> list[Event]:
        """Empty if the event waits for its rule."""
        record = self._decoder.as_sent(sample)
        (event,) = self._decoder.decode([record], explain=False)
        event.count = fold.folded
        for field in ("laddr", "raddr", "lport", "rport"):
            if getattr(fold, f"{field}_differs"):
                setattr(event, field, None)
        event.port = {"server": event.lport, "client": event.rport}.get(event.role or "")
        event.flow = event.snat_addr = event.snat_port = None
        if fold.nat_differs:
            event.nat_addr = event.nat_port = None
        return [event] if self._decoder.explain(event, record) else []


def counted_by(session: Session, fields: Collection[str]) -> set[str]:
    """A view's fields, and those from which Python finds names or judges the filters on them."""
    needed = set(fields)
    if session.selection.second_tests:
        needed |= {"comm", *Cgroup._fields}
    # An event that has no `comm` has no owner, and takes these from its namespace.
    if not {"container_name", "pod", "pod_namespace"}.isdisjoint(fields):
        needed |= {"comm", "netns", *Cgroup._fields}
    return needed | {"netns"} if "netns_name" in fields else needed


def events_of(
    types: Btf, decoder: TcpDecoder, identities: list[bytes], fields: Collection[str]
) -> list[Event]:
    """One for each struct identity that was counted by these fields, with a `count` of 0."""
    record = types.struct("record")
    head = bytes(record(kernel_ns()))[: record.id.offset]
    events = decoder.decode([head + each for each in identities], explain=False)
    unknown = _MEMBERS.keys() - set(fields)
    for event in events:
        event.count = 0
        for field in unknown:
            setattr(event, field, None)
    return events


def group_by(session: Session, types: Btf, mask: str, fields: Collection[str]) -> None:
    """Sets one of enum mask: a struct identity with ones in the members that these fields need."""
    identity = types.struct("identity")
    ones = bytearray(ctypes.sizeof(identity))

    def cover(member: str, byte: bytes) -> None:
        offset, ctype = locate(identity, member)
        ones[offset : offset + ctypes.sizeof(ctype)] = byte * ctypes.sizeof(ctype)

    cover("outcome", b"\xff")
    cover("outcome.port", b"\0")
    for field in fields:
        for member in _MEMBERS.get(field, ()):
            cover(member, b"\xff")
    session.maps["tally_mask"].store(types.enum("mask")[mask], bytes(ones))
