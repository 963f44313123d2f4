"""What can be found out about this host after a failure. An answer of None or nothing means that
it is not known: there was no privilege, the namespace has gone, or time is short."""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cmtrace.host import conntrack, holders, paths, processes, procnet, rdma_ids, sock_diag, symbols
from cmtrace.host.namespaces import Namespaces
from cmtrace.host.netlink import Endpoint
from cmtrace.host.recent import Recent, timed
from cmtrace.model.addresses import address_text
from cmtrace.model.text import decode_name
from cmtrace.session.owners import Owner, pod_or_container
from cmtrace.session.session import Session
from cmtrace.tcp import rdma_listeners
from cmtrace.tcp.listeners import Listener, Listeners
from cmtrace.tcp.outcome import Outcome, OutcomeNames

#: Each kind of question may take this share of a CPU, and this much at a stretch. However slow it
#: is, it may be asked once a second.
_SHARE, _STRETCH_S, _LONGEST_REST_S = 0.02, 0.5, 1.0
#: The failures of one moment share an answer.
_KEPT_S = 0.05


class Holder(NamedTuple):
    """A socket that has what another wanted."""

    state: str
    owner: Owner = Owner()
    unread_bytes: int = 0
    bytes_to_send: int = 0


class Testimony(NamedTuple):
    """What an end left as it failed: bpf/tcp/testimonies.h."""

    outcome: Outcome
    owner: Owner
    netns: int
    local: Endpoint
    remote: Endpoint
    time_ns: int
    unread_bytes: int
    signal: int = 0


class Queue(NamedTuple):
    depth: int
    limit: int
    somaxconn: int | None


class Lookups:
    def __init__(
        self,
        session: Session,
        namespaces: Namespaces,
        listeners: Listeners,
        outcomes: OutcomeNames,
        in_a_hurry: Callable[[], bool],
    ) -> None:
        """`in_a_hurry` says that events would be lost while we looked."""
        self.listeners = listeners
        self._session, self._namespaces, self._outcomes = session, namespaces, outcomes
        self.in_a_hurry = in_a_hurry
        self._answers = Recent()
        #: When each question's work so far would have ended, had it kept to its share.
        self._paid_off: dict[Hashable, float] = {}

    def name(self, netns: int) -> str:
        return self._ask(self._name, netns) or f"netns {netns}"

    def path_of(self, netns: int, pid: int | None) -> Path | None:
        """`pid` is a process that is likely to be in the namespace."""
        if self.in_a_hurry():
            return self._namespaces.paths.get(netns)
        return self._namespaces.find(netns, pid or 0)

    def can_enter(self, netns: int) -> bool:
        return bool(self._ask(self._namespaces.inside, netns, time.monotonic))

    def is_traced(self, netns: int) -> bool:
        return self._session.selection.wants_netns(netns)

    def function(self, address: int) -> str | None:
        return self._ask(symbols.function_at, address)

    def peer_owner(self, peer: Any) -> Owner:
        """Of a struct peer, or of its section."""
        comm = peer.comm if isinstance(peer.comm, str) else decode_name(bytes(peer.comm))
        owners = self._session.owners
        pid = owners.pid_of(peer.pid)
        return (pid and self._ask(owners.of_pid, pid, comm)) or Owner(pid or None, comm or None)

    def testimony(self, key: int) -> Testimony | None:
        if not (left := self._session.maps["testimonies"].get(key)):
            return None
        ends, owner = left.tuple, self.peer_owner(left.owner)
        if not owner.comm and left.inode:
            owner = self._ask(self._socket_owner, ends.netns, left.inode) or owner
        local = address_text(bytes(ends.laddr)) or "", ends.lport
        remote = address_text(bytes(ends.raddr)) or "", ends.rport
        outcome = self._outcomes.read(bytes(left.outcome))
        figures = left.time_ns, left.unread_bytes, left.signal
        return Testimony(outcome, owner, ends.netns, local, remote, *figures)

    def follow(
        self, netns: int, source: Endpoint, destination: Endpoint, arrived_by: int = 0
    ) -> paths.Path | None:
        return self._ask(paths.follow, self._namespaces, netns, source, destination, arrived_by)

    def address_holders(self, address: str | None) -> list[tuple[int, str]]:
        """Each namespace and device that has it."""
        return (self._ask(holders.holders, self._namespaces, address) if address else None) or []

    def port_holders(
        self, netns: int, ports: range, raddr: str | None = None, rport: int | None = None
    ) -> Counter[Holder]:
        """Those that are connected to `raddr` and `rport` if there are any, and otherwise all."""
        return self._ask(self._port_holders, netns, ports, raddr, rport) or Counter()

    def tuple_holder(self, netns: int, local: Endpoint, remote: Endpoint) -> Holder | None:
        known = all((*local, *remote))
        return self._ask(self._tuple_holder, netns, local, remote) if known else None

    def overflowed_queue(self, listener: Listener) -> Queue | None:
        """If the listener's accept queue is full, or has turned requests away."""
        return self._ask(self._overflowed_queue, listener.netns, listener.inode, listener.port)

    def rdma_listener(self, netns: int, port: int) -> Owner | None:
        """The process or module that listens on the port for RDMA."""
        # One list serves every port of a scan.
        ports = self._ask(rdma_listeners.by_port, self._namespaces, netns) or {}
        return self._ask(self._rdma_owner, netns, *ports[port]) if port in ports else None

    def conntrack(self, netns: int) -> conntrack.State | None:
        return self._ask(paths.conntrack_state, self._namespaces, netns)

    def real_servers(self, netns: int, address: str, port: int) -> int | None:
        """Of the IPVS service at this address, if there is one."""
        return self._ask(paths.ipvs_service, self._namespaces, netns, address, port)

    def _ask[T](self, question: Callable[..., T], *arguments: Hashable) -> T | None:
        ask = partial(self._ask_if_time_allows, question, arguments)
        return self._answers.get((question, arguments), ask, _KEPT_S)

    def _ask_if_time_allows[T](
        self, question: Callable[..., T], arguments: tuple[Hashable, ...]
    ) -> T | None:
        now = time.monotonic()
        paid_off = max(self._paid_off.get(question, 0), now)
        if (paid_off - now) * _SHARE > _STRETCH_S or self.in_a_hurry():
            return None
        answer, cost_s = timed(partial(question, *arguments))
        self._paid_off[question] = paid_off + min(cost_s / _SHARE, _LONGEST_REST_S)
        return answer

    def _name(self, netns: int) -> str:
        tenant = self._session.netns_names.tenant_of(netns)
        return pod_or_container(tenant) or self._namespaces.describe(netns)

    def _owner(self, process: processes.Process | None) -> Owner:
        if not process:
            return Owner()
        return self._session.owners.of_pid(process.pid, decode_name(process.comm))

    def _socket_owner(self, netns: int, inode: int) -> Owner:
        return self._owner(processes.owners_of([inode], netns).get(inode))

    def _rdma_owner(self, netns: int, *listeners: rdma_ids.Id) -> Owner | None:
        if not (found := rdma_listeners.first_in(netns, listeners)):
            return None
        return self._owner(processes.describe(found.pid)) if found.pid else Owner(comm=found.module)

    def _port_holders(
        self, netns: int, ports: range, raddr: str | None, rport: int | None
    ) -> Counter[Holder]:
        def look() -> list[sock_diag.Socket]:
            return (raddr and sock_diag.sockets(ports, raddr, rport)) or sock_diag.sockets(ports)

        found = self._namespaces.inside(netns, look) or []
        owners = processes.owners_of([each.inode for each in found], netns)
        named = {process: self._owner(process) for process in {None, *owners.values()}}
        return Counter(Holder(each.state, named[owners.get(each.inode)]) for each in found)

    def _tuple_holder(self, netns: int, local: Endpoint, remote: Endpoint) -> Holder | None:
        found = self._namespaces.inside(netns, partial(sock_diag.lookup, local, remote))
        if not found:
            return None
        owner = self._socket_owner(netns, found.inode)
        return Holder(found.state, owner, found.unread_bytes, found.bytes_to_send)

    def _overflowed_queue(self, netns: int, inode: int, port: int) -> Queue | None:
        def look() -> Queue | None:
            entry = self._session.maps["listeners"].get(inode)
            now = next((each for each in sock_diag.listening([port]) if each.inode == inode), None)
            if not (entry and now and now.drops):
                return None
            # Its count of drops has other causes too, of which only a full SYN queue is silent.
            overflows = sock_diag.listen_counters()[0] and procnet.setting("ipv4/tcp_syncookies")
            if now.queue_depth <= now.queue_limit and not (overflows and now.drops > entry.drops):
                return None
            return Queue(now.queue_limit + 1, now.queue_limit, sock_diag.somaxconn())

        return self._namespaces.inside(netns, look)
