"""The ids and queue pairs that exist now, as ends. No hook has seen how they came to be."""

from collections.abc import Iterator
from typing import NamedTuple

from cmtrace.host import rdma_ids, rdma_ports
from cmtrace.host.rdma_ids import Id, QueuePair
from cmtrace.host.rdma_ports import Gid
from cmtrace.model.addresses import WILDCARDS, gid_of_address
from cmtrace.model.memo import Memo
from cmtrace.rdma import qp_causes
from cmtrace.rdma.end import End, Hindrance, Stage
from cmtrace.rdma.holders import takes_any
from cmtrace.rdma.host import LiveHost
from cmtrace.rdma.outages import Outages

_UNCONNECTED = ("RESET", "INIT")


class Listed(NamedTuple):
    end: End
    #: That of its queue pair, if it has one.
    qp_state: str | None


def _stage(found: Id, role: str | None, qp: QueuePair | None) -> Stage:
    if found.state != "CONNECT":
        return Stage.LISTENING if found.state == "LISTEN" else Stage.NEW
    if role == "server" and not found.qpn:  # it is given one as it is accepted
        return Stage.REQUESTED
    if qp and qp.type != "UD" and not qp.remote_qpn:
        return Stage.CONNECTING if qp.state in _UNCONNECTED and role == "client" else Stage.NEW
    return Stage.OPEN


class Listing:
    def __init__(self, host: LiveHost, time_ns: int, queue_pairs: bool = True) -> None:
        """Without `queue_pairs`, it asks nothing of the adapters."""
        self._host, self._time_ns = host, time_ns
        self._holders = Memo(host.holder)
        self._gids: Memo[tuple[str, int], list[Gid]] = Memo(lambda port: rdma_ports.gids(*port))
        # In this order, as an id that is made in between would leave its queue pair alone.
        found = rdma_ids.queue_pairs() if queue_pairs else []
        self._qps = {(each.device, each.qpn): each for each in found}
        self._ids = rdma_ids.ids()

    def ids(self) -> list[Listed]:
        """A listener on any address is given once for each device."""
        found = list(self._each_id())
        by_ends = {(end.laddr, end.lport, end.raddr, end.rport): end for end, _ in found}
        for end, _ in found:
            if end.raddr and (peer := by_ends.get((end.raddr, end.rport, end.laddr, end.lport))):
                end.peer, end.remote_qpn = peer, end.remote_qpn or peer.qpn
        return found

    def distinct_ids(self) -> list[End]:
        """Each listener once. One on any address has no device."""
        distinct = {}
        for end, _ in self.ids():
            if end.stage is Stage.LISTENING and takes_any(end.laddr):
                end.device = end.device_port = end.netdev = None
            distinct[end.pid, end.port_space, end.laddr, end.lport, end.raddr, end.rport] = end
        return list(distinct.values())

    def _each_id(self) -> Iterator[Listed]:
        listeners = {(each.port_space, each.local) for each in self._ids if each.state == "LISTEN"}
        for found in self._ids:
            end = self._end(found)
            (end.laddr, end.lport), (end.raddr, end.rport) = found.local, found.remote
            end.raddr = end.raddr if end.rport else None
            end.state, end.port_space, end.qpn = found.state, found.port_space, found.qpn
            # An id that a listener gave birth to has the listener's port.
            places = ((found.port_space, (each, end.lport)) for each in (end.laddr, *WILDCARDS))
            serves = not listeners.isdisjoint(places)
            end.role = "server" if serves else "client" if end.raddr else None
            if qp := self._qps.get((found.device, found.qpn or 0)):
                end.remote_qpn, end.qp_type = qp.remote_qpn, qp.type
            if end.raddr and end.laddr and self._is_roce(end):
                end.lgid, end.rgid = gid_of_address(end.laddr), gid_of_address(end.raddr)
            end.stage = _stage(found, end.role, qp)
            yield self._listed(end, qp and qp.state)

    def queue_pairs(self) -> Iterator[Listed]:
        """Those that processes have connected without the CM."""
        of_ids = {(each.device, each.qpn) for each in self._ids}
        for key, found in self._qps.items():
            if found.remote_qpn and not found.module and key not in of_ids:
                end = self._end(found)
                end.via, end.role, end.stage, end.state = "verbs", "client", Stage.OPEN, found.state
                end.qpn, end.remote_qpn, end.qp_type = found.qpn, found.remote_qpn, found.type
                if found.state not in _UNCONNECTED:
                    yield self._listed(end, found.state)

    def note_outages(self, outages: Outages, ends: list[End]) -> None:
        for port in rdma_ports.down():
            outages.port_down(*port, self._host.netdev_of(*port), self._time_ns, is_older=True)
        for end in ends:
            port = end.device or "", end.device_port or 0
            if end.lgid and all(entry.gid != end.lgid for entry in self._gids[port]):
                gone = Gid(0, end.lgid, None, end.netdev)
                outages.gid_removed(*port, gone, self._time_ns, is_older=True)

    def _listed(self, end: End, qp_state: str | None) -> Listed:
        if qp_state == "ERR" and end.stage is Stage.OPEN:
            end.broken = Hindrance(self._time_ns, qp_causes.OLDER_ERROR)
        return Listed(end, qp_state)

    def _is_roce(self, end: End) -> bool:
        table = self._gids[end.device or "", end.device_port or 0]
        return any(entry.type == "RoCE v2" for entry in table)

    def _end(self, found: Id | QueuePair) -> End:
        end = End(None, unjudged=True, settled=True, listed_ns=self._time_ns)
        end.owner, end.netns = self._holders[found.pid]
        end.pid, end.module = found.pid, found.module
        end.named = self._host.name_owner(end)
        end.device, end.device_port = found.device, found.port_number or None
        end.netdev = self._host.netdev_of(found.device, found.port_number or 1)
        return end
