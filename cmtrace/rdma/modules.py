"""The modules in which RDMA has hooks."""

from cmtrace.host import modules
from cmtrace.session.session import Session

#: A private struct of each, which the kernel's own BTF has only if the module is built in.
_PRIVATE_STRUCTS = {
    "nvme_rdma": "nvme_rdma_queue",
    "nvmet_rdma": "nvmet_rdma_queue",
    "rpcrdma": "rpcrdma_ep",
    "ib_uverbs": "ib_uverbs_file",
    "ib_core": "ib_gid_table",
    "rdma_cm": "rdma_id_private",
    "ib_cm": "cm_id_private",
}
#: In the order of attaching: what ends a connection comes before what begins one.
MODULES = tuple(_PRIVATE_STRUCTS)
#: With either of these, a connection can be made.
BRINGING = ("ib_cm", "ib_uverbs")
#: The remedy for modules that have no BTF, as none has before Linux 5.11.
USE_BCC = "use --engine bcc"


def built_in(session: Session, name: str) -> bool:
    return session.kernel_types.has_struct(_PRIVATE_STRUCTS[name]) or modules.listed_built_in(name)
