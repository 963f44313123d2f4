"""Who listens for RDMA. Its ports are not TCP's, so a TCP connect to one is refused."""

from collections.abc import Iterable

from cmtrace.host import modules, processes, rdma_ids
from cmtrace.host.namespaces import Namespaces
from cmtrace.host.rdma_ids import Id

#: The first kernel thread. It is in the first namespace, which pid 1 of a container is not.
_KTHREADD = 2


def by_port(namespaces: Namespaces, netns: int) -> dict[int | None, list[Id]]:
    """Those that the namespace can see, which by default are every namespace's."""
    # Asking would load ib_core, and without rdma_cm there is nothing to find.
    if not (modules.instance("ib_core") and modules.safe_to_use("rdma_cm")):
        return {}
    found: dict[int | None, list[Id]] = {}
    for each in namespaces.inside(netns, rdma_ids.ids) or ():
        if each.state == "LISTEN":
            found.setdefault(each.local[1], []).append(each)
    return found


def first_in(netns: int, listeners: Iterable[Id]) -> Id | None:
    return next((each for each in listeners if _netns_of(each) == netns), None)


def _netns_of(listener: Id) -> int | None:
    """The kernel does not say, so its owner's stands for that."""
    if listener.pid:
        return processes.netns(listener.pid)
    # Modules listen in the first namespace. Only NFS's server can do so in another.
    if not listener.module or (listener.module == "rpcrdma" and not _host_serves_nfs(listener)):
        return None
    thread = processes.describe(_KTHREADD)
    return processes.netns(_KTHREADD) if thread and thread.is_kernel_thread else None


def _host_serves_nfs(listener: Id) -> bool:
    ports = processes.read(1, "root/proc/fs/nfsd/portlist")
    return f"rdma {listener.local[1]}".encode() in ports.splitlines()
