"""Tells the programs about preexisting sockets: those that are older than the tracer."""

from array import array
from contextlib import suppress
from typing import Any

from cmtrace.host import processes, sock_diag
from cmtrace.host.namespaces import Namespaces, run_inside
from cmtrace.session.session import Session

_PROTOCOLS = {"TCP", "TCPv6", "MPTCP", "MPTCPv6"}
_FIGURES = ("v6_only", "drops", "queue_depth", "queue_limit")


def _owners_by_inode(session: Session) -> dict[int, Any]:
    """Of the processes that share a socket, the oldest that the filters want, else the oldest."""
    owners: dict[int, Any] = {}
    for process in processes.oldest_first():
        inodes = [inode for inode, name in processes.sockets(process.pid) if name in _PROTOCOLS]
        if not inodes:
            continue
        owner = session.owners.of_process(process)
        owner.flags |= session.owners.flags["WANTED"] if session.selection.wants(owner) else 0
        for inode in inodes:
            if inode not in owners or owner.flags > owners[inode].flags:
                owners[inode] = owner
    return owners


def seed(session: Session, namespaces: Namespaces) -> None:
    maps, owners = session.maps, _owners_by_inode(session)
    packed = array("I", owners).tobytes(), b"".join(map(bytes, owners.values()))
    session.refuse("older_sockets", maps["inode_owners"].store_all(*packed))

    for netns, path in namespaces.paths.items():
        with suppress(OSError):  # it is gone, or we may not enter it
            for found in run_inside(path, sock_diag.listening):
                figures = {name: getattr(found, name) for name in _FIGURES}
                entry = maps["listeners"].value(**figures)
                endpoint = entry.endpoint
                endpoint.address = type(endpoint.address).from_buffer_copy(found.address)
                endpoint.netns, endpoint.port = netns, found.port
                entry.owner = owners.get(found.inode, entry.owner)
                if maps["listeners"].store(found.inode, entry, replace=False):
                    maps["listening"].store(endpoint, found.inode, replace=False)
                else:
                    session.refuse("listeners")
