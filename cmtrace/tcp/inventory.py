"""The TCP sockets that are open now, as rows of `sockets`. See bpf/tcp/inventory.h."""

from collections.abc import Callable

from cmtrace.events import Event, Socket
from cmtrace.host import sock_diag
from cmtrace.loader.btf import Btf, unpacker
from cmtrace.loader.ring import Ring
from cmtrace.model.matching import select
from cmtrace.session.owners import Owner
from cmtrace.session.session import Session
from cmtrace.session.tracer import Tracer
from cmtrace.tcp.case import Peer
from cmtrace.tcp.causes import full_accept_queue
from cmtrace.tcp.decode import TcpDecoder
from cmtrace.tcp.hooks import LIST
from cmtrace.tcp.translations import set_translation
from cmtrace.tcp.walk import Pass, Walk
from cmtrace.tcp.watched import Watched

#: Holds the records of one request.
RING_BYTES = 1 << 18


class Lister(Tracer):
    def __init__(
        self,
        session: Session,
        types: Btf,
        walk: Walk,
        decoder: TcpDecoder,
        watched: Watched,
        judge: Callable[[], None],
    ) -> None:
        """`judge` brings what the programs know of stalls up to date."""
        self._session, self._walk, self._decoder = session, walk, decoder
        self._watched, self._judge = watched, judge
        self._ring = Ring(session.maps["inventory_ring"])
        members = ("flow", "id.outcome.evidence", "id.outcome.role")
        self._read = unpacker(types.struct("record"), *members, size=decoder.head_bytes).unpack_from
        bits = types.constants("evidence")
        self._hidden, self._by_address = 1 << bits["HIDDEN"], 1 << bits["HIDDEN_BY_ADDRESS"]
        self._client = types.enum("role")["CLIENT"]
        watched.subscribe(lambda listener: None)  # only then does it keep its list

    def sockets(self) -> list[Event]:
        self._judge()
        return self._listeners() + select(
            self._connections(self._records()), self._session.selection.address_tests
        )

    def close(self) -> None:
        self._ring.close()

    def _records(self) -> list[bytes]:
        records: list[bytes] = []

        def take() -> None:
            self._walk.request(LIST)
            while more := self._ring.read():
                records.extend(more)

        Pass(self._walk, True, take).advance()
        return records

    def _connections(self, records: list[bytes]) -> list[Event]:
        """Of the sockets that the filters hide, only the other ends of these are decoded."""
        heads = list(map(self._read, records))
        hiding = self._hidden | self._by_address
        flows = {flow for flow, evidence, _ in heads if flow and not evidence & hiding}
        needed = [n for n, head in enumerate(heads) if head[0] in flows or not head[1] & hiding]
        events = self._decoder.decode([records[n] for n in needed], explain=False)
        ends = {
            (heads[n][0], heads[n][2] == self._client): event
            for n, event in zip(needed, events, strict=True)
        }
        shown = []
        for n, event in zip(needed, events, strict=True):
            flow, evidence, role = heads[n]
            if evidence & self._hidden:
                continue
            if other := ends.get((flow, role != self._client)) if flow else None:
                _introduce(event, other)
            if event.cause:
                self._decoder.explain(event, records[n], _as_peer(other) if other else None)
            shown.append(event)
        return shown

    def _listeners(self) -> list[Event]:
        self._watched.refresh()
        rows: list[Event] = []
        for netns, listeners in list(self._watched.by_netns.items()):
            queues = {
                each.inode: queue for each, queue in self._watched.read(netns, listeners.values())
            }
            for listener in listeners.values():
                row = self._watched.event(Socket, listener, state="LISTEN", ok=True)
                assert isinstance(row, Socket)
                rows.append(row)
                row.backlog = listener.entry.queue_limit
                if not (queue := queues.get(listener.inode)):
                    continue  # its namespace is closed to us
                row.queued, row.backlog = queue.queue_depth, queue.queue_limit
                if queue.queue_depth > queue.queue_limit:
                    somaxconn = self._watched.inside(netns, sock_diag.somaxconn)
                    row.ok, row.cause = False, "accept_queue_full"
                    row.detail = full_accept_queue(queue.queue_depth, queue.queue_limit, somaxconn)
        return rows


def _introduce(event: Event, other: Event) -> None:
    event.peer_pid, event.peer_comm = other.pid, other.comm
    event.peer_netns, event.peer_cause = other.netns, other.cause
    own = event.laddr, event.lport, event.raddr, event.rport
    if own != (other.raddr, other.rport, other.laddr, other.lport):
        set_translation(event, (other.raddr, other.rport), (other.laddr, other.lport))


def _as_peer(other: Event) -> Peer:
    unread_bytes = getattr(other, "unread_bytes", 0) or 0
    owner = Owner(*(getattr(other, field) for field in Owner._fields))
    return Peer(other.netns or 0, owner, other.cause, unread_bytes, True)
