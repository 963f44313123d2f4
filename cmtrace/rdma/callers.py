"""Finds the process at whose request a kernel module makes an id."""

from cmtrace.model.memo import Memo
from cmtrace.rdma.decode import Caller, HookRecord
from cmtrace.rdma.end import End

#: The hooks that show such an object, and whose it is.
MODULES = {
    "xprt_setup_rdma": "rpcrdma",
    "rpcrdma_xprt_connect": "rpcrdma",
    "nvme_queue": "nvme_rdma",
}


class Callers:
    """A module that reconnects does so in a worker, but for the same object of its own."""

    def __init__(self) -> None:
        #: By module and object. None where the kernel made the object by itself.
        self._known: Memo[tuple[str | None, int], list[Caller | None]] = Memo(lambda _: [None])
        #: By thread and module: the NFS transport or NVMe controller that it is connecting.
        self._objects: dict[int, dict[str | None, int]] = {}

    def transport(self, record: HookRecord, caller: Caller | None) -> None:
        if record.site == "xprt_setup_rdma":
            self._known[MODULES[record.site], record.context][0] = caller
        else:
            self._objects.setdefault(record.thread, {})[MODULES[record.site]] = record.context

    def of_new_id(self, end: End, record: HookRecord, caller: Caller | None) -> Caller | None:
        if not (context := self._objects.pop(record.thread, {}).get(end.module, record.context)):
            return caller
        known = self._known[end.module, context]
        known[0] = caller or known[0]
        return known[0]
