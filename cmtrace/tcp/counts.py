"""Empties the tables in which the kernel counts events: the tallies and the folds."""

import ctypes
import time
from collections.abc import Iterator
from typing import Any

from cmtrace.events import Event
from cmtrace.loader.btf import Btf, locate
from cmtrace.model.batch import Batch, Timing
from cmtrace.model.options import Counting
from cmtrace.session.session import Session
from cmtrace.tcp.decode import TcpDecoder

#: The members of struct identity that each field needs. The outcome's fields need none.
_MEMBERS = {
    **{name: (f"owner.{name}", "owner.flags") for name in ("pid", "comm", "uid")},
    **dict.fromkeys(("cgroup", "container", "pod_uid"), ("owner.cgroup", "owner.flags")),
    **{name: (f"tuple.{name}",) for name in ("netns", "laddr", "raddr", "lport", "rport")},
    "port": ("outcome.port",),
}
#: A connect or accept is counted by this duration where it has one, and by no other.
_COUNTING_PHASES = ("none", "handshake", "accept_queue")


class Counts:
    def __init__(self, session: Session, types: Btf, decoder: TcpDecoder) -> None:
        self._session, self._decoder = session, decoder
        self._record = types.struct("record")
        self._phases = {n: name.lower() for n, name in types.names("phase").items()}
        self._counting = session.options.counting
        names = ("tallies", "other_tallies") if self._counting else ("folds",)
        self._maps = [session.maps[name] for name in names]
        if self._counting:
            session.maps["tally_mask"].store(0, _mask(types.struct("identity"), self._counting))

    def sweep(self, batch: Batch) -> None:
        if all(table.is_empty() for table in self._maps):
            return
        epoch = self._session.turn_epoch()
        if self._counting:
            self._add_tallies("tallies", epoch, batch)
            self._add_tallies("other_tallies", epoch, batch)
        else:
            samples = {bytes(key): sample for key, sample in self._take("fold_samples", epoch)}
            for key, fold in self._take("folds", epoch):
                if fold.folded:
                    batch.events.append(self._unfold(fold, samples[bytes(key)]))

    def _take(self, name: str, epoch: int) -> Iterator[tuple[Any, Any]]:
        table = self._session.maps[name]
        for key, value in table.items():
            if key.epoch <= epoch:
                table.delete(key)
                yield key, value

    def _add_tallies(self, name: str, epoch: int, batch: Batch) -> None:
        other, now = name == "other_tallies", time.monotonic_ns()
        kept = self._counting.fields if self._counting and not other else ()
        events: dict[bytes, Event] = {}
        for key, tally in self._take(name, epoch):
            if (identity := bytes(key.id)) not in events:
                record = self._decoder.as_sent(self._record(now, id=key.id))
                event = events[identity] = self._decoder.decode([record], explain=False)[0]
                event.count = 0
                for field in _MEMBERS.keys() - kept:
                    setattr(event, field, None)
            event = events[identity]
            phase = self._phases[key.phase]
            if phase in _COUNTING_PHASES:
                event.count += tally.count
            if phase != "none":
                figures = (key.bucket_ns, tally.count, tally.sum_ns, tally.max_ns)
                batch.counted_timings.append(Timing(event, phase, *figures, other))
        (batch.other if other else batch.events).extend(e for e in events.values() if e.count)

    def _unfold(self, fold: Any, sample: Any) -> Event:
        record = self._decoder.as_sent(sample)
        (event,) = self._decoder.decode([record], explain=False)
        event.count = fold.folded
        for field in ("laddr", "raddr", "lport", "rport"):
            if getattr(fold, f"{field}_differs"):
                setattr(event, field, None)
        event.port = {"server": event.lport, "client": event.rport}.get(event.role or "")
        self._decoder.explain(event, record)
        return event


def _mask(identity: Any, counting: Counting) -> bytes:
    mask = bytearray(ctypes.sizeof(identity))

    def cover(member: str, byte: bytes) -> None:
        offset, ctype = locate(identity, member)
        mask[offset : offset + ctypes.sizeof(ctype)] = byte * ctypes.sizeof(ctype)

    cover("outcome", b"\xff")
    cover("outcome.port", b"\0")
    for field in counting.fields:
        for member in _MEMBERS.get(field, ()):
            cover(member, b"\xff")
    return bytes(mask)
