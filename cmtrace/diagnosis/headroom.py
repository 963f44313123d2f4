"""What is nearly full. Each warning has the cause that it would become."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

from cmtrace.diagnosis.problem import OF_OWNER, Problem
from cmtrace.diagnosis.wording import check_for
from cmtrace.events import Socket
from cmtrace.host import limits
from cmtrace.host.namespaces import Namespaces
from cmtrace.model.text import amount, endpoint, process
from cmtrace.views.words import place

NEARLY = 0.8
#: Fewer than this may fill a small queue or range for a moment, in the ordinary way.
_LEAST = 3
_FOR_TCP_MEMORY = (
    "Find the sockets that hold it with `cmtrace sockets --sort unread_bytes`, or raise "
    "net.ipv4.tcp_mem. Under pressure the kernel shrinks windows and drops packets."
)


def _warning(cause: str, summary: str, used: int, limit: int, what: str, **more: Any) -> Problem:
    if "advice" not in more:
        more["advice"] = check_for(cause, more.get("pid"), more.get("raddr"))
    detail = f"{used:,} of {limit:,} {what} ({used / limit:.0%})"
    return Problem(
        cause=cause, count=1, proto="tcp", summary=summary, detail=detail, warning=True, **more
    )


def _is_nearly_full(used: int, limit: int) -> bool:
    return used >= max(_LEAST, NEARLY * limit) and limit > 0


def _owner(row: Socket) -> dict[str, Any]:
    return {name: getattr(row, name) for name in OF_OWNER}


def _who(row: Socket) -> str:
    where = place(row)
    return f"{row.comm} ({where})" if row.comm and where else process(row.comm, row.pid)


def of_queues(sockets: Sequence[Socket]) -> Iterator[Problem]:
    """One that is full already has a cause of its own."""
    for row in sockets:
        used, limit = row.queued or 0, row.backlog or 0
        if not row.cause and _is_nearly_full(used, limit):
            at = endpoint(row.laddr, row.lport)
            summary = f"the accept queue of {_who(row)} at {at} is nearly full"
            ends = {"role": "server", "laddr": row.laddr, "port": row.port} | _owner(row)
            yield _warning("accept_queue_full", summary, used, limit, "places are taken", **ends)


def of_descriptors(sockets: Sequence[Socket], pids: Collection[int]) -> Iterator[Problem]:
    """Of the sockets' owners, and of these processes."""
    owners = dict.fromkeys(pids, None) | {row.pid: row for row in sockets if row.pid}
    for pid, row in owners.items():
        used, limit = limits.descriptors(pid)
        if _is_nearly_full(used, limit):
            summary = f"{_who(row) if row else f'pid {pid}'} is nearly out of file descriptors"
            owner = _owner(row) if row else {"pid": pid}
            yield _warning("fd_limit", summary, used, limit, "are open", **owner)


def of_ports(sockets: Sequence[Socket], namespaces: Namespaces) -> Iterator[Problem]:
    """A port can be used once for each destination."""
    towards: defaultdict[Hashable, list[Socket]] = defaultdict(list)
    for row in sockets:
        if row.proto == "tcp" and row.raddr and row.role != "server":
            towards[row.netns, row.laddr, row.raddr, row.rport].append(row)
    known: dict[int, limits.Ports | None] = {}
    for rows in [rows for rows in towards.values() if len(rows) >= _LEAST]:
        row = max(rows, key=lambda row: bool(row.comm))
        if (netns := row.netns or 0) not in known:
            known[netns] = namespaces.inside(netns, limits.ports)
        if not (ports := known[netns]):
            continue
        if ports.reuses_time_wait(row.raddr or ""):
            rows = [each for each in rows if each.state != "TIME_WAIT"]
        used = sum((each.lport or 0) in ports.span for each in rows)
        if _is_nearly_full(used, len(ports.span)):
            who = _who(row) if row.comm else namespaces.describe(netns)
            summary = f"{who} is nearly out of ports towards {endpoint(row.raddr, row.rport)}"
            waiting = sum(each.state == "TIME_WAIT" for each in rows)
            what = "ports are taken" + f", {waiting:,} of them in TIME_WAIT" * bool(waiting)
            ends = {"role": "client", "raddr": row.raddr, "port": row.rport} | _owner(row)
            yield _warning("ports_exhausted", summary, used, len(ports.span), what, **ends)


def of_conntrack(inodes: Collection[int], namespaces: Namespaces) -> Iterator[Problem]:
    for netns in inodes:
        used, limit = namespaces.inside(netns, limits.conntrack) or (0, 0)
        if _is_nearly_full(used, limit):
            summary = (
                f"the connection tracking table of {namespaces.describe(netns)} is nearly full"
            )
            yield _warning("conntrack_full", summary, used, limit, "entries are used", netns=netns)


def of_tcp_memory() -> Iterator[Problem]:
    """It is the whole host's. The trouble starts at the mark for pressure, well below the limit."""
    used, pressure = limits.tcp_memory()
    if _is_nearly_full(used, pressure):
        what = f"pages ({amount(used * limits.PAGE_BYTES)}) before memory pressure are used"
        summary = "TCP's memory is nearly used up"
        yield _warning("tcp_memory", summary, used, pressure, what, advice=_FOR_TCP_MEMORY)
