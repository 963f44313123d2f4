"""The fields that say what NAT made of a connection."""

from cmtrace.events import Event
from cmtrace.loader.btf import Btf, unpacker
from cmtrace.loader.ring import Ring
from cmtrace.model.addresses import address_text
from cmtrace.model.filters import Filters
from cmtrace.model.matching import select
from cmtrace.model.memo import Memo
from cmtrace.model.paths import Endpoint
from cmtrace.session.session import Session

#: A conn, and its addresses and ports beyond NAT.
_Late = tuple[int, bytes, bytes, int, int]


def set_translation(event: Event, local: Endpoint, remote: Endpoint) -> None:
    """Takes this end and the other as they are on the other side of NAT."""
    of_local = local if local != (event.laddr, event.lport) else (None, None)
    of_remote = remote if remote != (event.raddr, event.rport) else (None, None)
    nat, snat = (of_remote, of_local) if event.role == "client" else (of_local, of_remote)
    event.nat_addr, event.nat_port = nat
    event.snat_addr, event.snat_port = snat


class LateTranslations:
    """Without function hooks, NAT shows only as the server's end opens. The client's connect is in
    the ring by then, so its translation follows in a ring of its own."""

    RING_BYTES = 1 << 19
    _MOST_KEPT = 1 << 16

    def __init__(self, session: Session, types: Btf) -> None:
        self._ring = Ring(session.maps["late_translations"])
        self._exclusions = Filters(exclude_port=session.filters.exclude_port).tests("address")
        members = [f"tuple.{name}" for name in ("laddr", "raddr", "lport", "rport")]
        self._read = unpacker(types.struct("late_translation"), "conn", *members).unpack
        self._addresses = Memo(address_text)
        #: By conn. One may be taken before its connect is read, so it is kept for a second turn.
        self._older: dict[int | None, _Late] = {}
        self._newer: dict[int | None, _Late] = {}

    def apply(self, events: list[Event], ring_is_drained: bool) -> list[Event]:
        due = self._ring.produced()
        while self._ring.consumed() < due and (records := self._ring.read()):
            self._newer |= {late[0]: late for late in map(self._read, records)}
        if not (self._older or self._newer):
            return events
        for event in events:
            if event.nat_addr or event.snat_addr:
                continue
            if late := self._newer.get(event.conn) or self._older.get(event.conn):
                _, laddr, raddr, lport, rport = late
                local, remote = (self._addresses[laddr], lport), (self._addresses[raddr], rport)
                set_translation(event, local, remote)
        if ring_is_drained or len(self._newer) > self._MOST_KEPT:
            self._older, self._newer = self._newer, {}
        return select(events, self._exclusions)

    def close(self) -> None:
        self._ring.close()
