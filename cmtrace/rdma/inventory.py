"""The connection manager's ids that exist now, as rows of `sockets`."""

from collections.abc import Container
from typing import NamedTuple

from cmtrace.events import Event, Socket, make
from cmtrace.host import processes, rdma_ids
from cmtrace.host.rdma_ids import Id
from cmtrace.loader.objects import open_object
from cmtrace.model.addresses import WILDCARDS
from cmtrace.model.matching import select
from cmtrace.model.memo import Memo
from cmtrace.model.paths import Endpoint
from cmtrace.rdma.host import LiveHost
from cmtrace.session.session import Plan, Session
from cmtrace.session.tracer import Tracer


class _Holder(NamedTuple):
    """The process or module that has an id."""

    fields: dict[str, object]
    #: By the filters on owners and namespaces.
    wanted: bool


class IdLister(Tracer):
    def __init__(self, session: Session) -> None:
        self._session = session
        if not session.probes:  # the filters on owners and namespaces are kept in maps
            sizes = {"rdma_ring": session.options.buffer_size}
            session.load(Plan(open_object("rdma"), [], sizes, {}))
        self._owner_tests = session.filters.tests("owner")
        self._host = LiveHost(session.owners)

    def sockets(self) -> list[Event]:
        found = rdma_ids.ids()
        self._host.refresh()
        listeners = {each.local for each in found if each.state == "LISTEN"}
        holders = Memo(self._holder)
        rows = [self._row(each, holders[each.pid, each.module], listeners) for each in found]
        by_ends = {(row.laddr, row.lport, row.raddr, row.rport): row for row in rows}
        for row in rows:
            if row.raddr and (other := by_ends.get((row.raddr, row.rport, row.laddr, row.lport))):
                row.peer_pid, row.peer_comm, row.peer_netns = other.pid, other.comm, other.netns
                row.remote_qpn = other.qpn
        pairs = zip(found, rows, strict=True)
        wanted = [row for each, row in pairs if holders[each.pid, each.module].wanted]
        return select(wanted, self._session.selection.address_tests)

    def open_counts(self) -> list[Event]:
        connected = [row for row in self.sockets() if getattr(row, "state", None) == "CONNECT"]
        return select(connected, self._session.filters.tests("outcome"))

    def _holder(self, pid_and_module: tuple[int | None, str | None]) -> _Holder:
        session, (pid, module) = self._session, pid_and_module
        if not (pid and (process := processes.describe(pid))):
            wanted = bool(select([make(Socket, comm=module)], self._owner_tests))
            return _Holder({"comm": module}, wanted and session.selection.wants_netns(0))
        # The kernel does not say which namespace an id is in, so its owner's stands for that.
        owner, netns = session.owners.of_process(process), processes.netns(pid)
        wanted = session.selection.wants(owner) and session.selection.wants_netns(netns or 0)
        return _Holder(session.owners.fields(bytes(owner)) | session.netns_fields(netns), wanted)

    def _row(self, found: Id, holder: _Holder, listeners: Container[Endpoint]) -> Event:
        (laddr, lport), (raddr, rport) = found.local, found.remote
        # An id that a listener gave birth to has the listener's port.
        serves = any((address, lport) in listeners for address in (laddr, *WILDCARDS))
        return make(
            Socket,
            time=self._session.clock.now(),
            proto="rdma",
            **holder.fields,
            **{"laddr": laddr, "lport": lport, "raddr": raddr, "rport": rport},
            role="server" if serves else "client" if raddr else None,
            port=lport if serves else rport,
            ok=True,
            state=found.state,
            device=found.device,
            netdev=self._host.netdev_of(found.device, found.port_number or 1),
            qpn=found.qpn,
        )
