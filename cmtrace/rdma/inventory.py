"""The connection manager's ids that exist now, as rows of `sockets`."""

from collections.abc import Iterable

from cmtrace.events import Event, Socket, make
from cmtrace.host import processes, rdma_ids
from cmtrace.host.rdma_ids import Id
from cmtrace.loader.objects import open_object
from cmtrace.model.matching import select
from cmtrace.rdma.host import netdev_of
from cmtrace.session.session import Plan, Session
from cmtrace.session.tracer import Tracer

_ANY_ADDRESS = ("0.0.0.0", "::")
_SMALLEST_RING = 1 << 16


class IdLister(Tracer):
    def __init__(self, session: Session) -> None:
        self._session = session
        if not session.probes:  # the filters on owners and namespaces are kept in maps
            session.load(Plan(open_object("rdma"), [], {"rdma_ring": _SMALLEST_RING}, {}))
        self._owner_tests = session.filters.tests("owner")
        self._address_tests = session.filters.but(netns=()).tests("address")

    def sockets(self) -> list[Event]:
        found = rdma_ids.ids()
        listeners = {each.local for each in found if each.state == "LISTEN"}
        rows = [self._row(each, _role(each, listeners)) for each in found]
        by_ends = {(row.laddr, row.lport, row.raddr, row.rport): row for row, _ in rows}
        for row, _ in rows:
            if row.raddr and (other := by_ends.get((row.raddr, row.rport, row.laddr, row.lport))):
                row.peer_pid, row.peer_comm, row.peer_netns = other.pid, other.comm, other.netns
                row.remote_qpn = other.qpn
        return select([row for row, wanted in rows if wanted], self._address_tests)

    def open_counts(self) -> list[Event]:
        connected = [row for row in self.sockets() if getattr(row, "state", None) == "CONNECT"]
        return select(connected, self._session.filters.tests("outcome"))

    def _row(self, found: Id, role: str | None) -> tuple[Event, bool]:
        """With whether the filters on its owner and namespace want it."""
        session = self._session
        process = processes.describe(found.pid) if found.pid else None
        owner = process and session.owners.of_process(process)
        # The kernel does not say whose namespace an id is in.
        netns = processes.netns(process.pid) if process else None
        row = make(
            Socket,
            time=session.clock.now(),
            proto="rdma",
            **(session.owners.fields(bytes(owner)) if owner else {"comm": found.module}),
            **session.netns_fields(netns),
            role=role,
            port={"server": found.local[1], "client": found.remote[1], None: None}[role],
            ok=True,
            state=found.state,
            device=found.device,
            netdev=netdev_of(found.device, found.port_number or 1),
            qpn=found.qpn,
        )
        (row.laddr, row.lport), (row.raddr, row.rport) = found.local, found.remote
        wanted = session.selection.wants(owner) if owner else bool(select([row], self._owner_tests))
        return row, wanted and session.selection.wants_netns(netns or 0)


def _role(found: Id, listeners: Iterable[tuple[str | None, int | None]]) -> str | None:
    """An id that a listener gave birth to has the listener's port."""
    address, port = found.local
    if any(each[1] == port and each[0] in (address, *_ANY_ADDRESS) for each in listeners):
        return "server"
    return "client" if found.remote[0] else None
