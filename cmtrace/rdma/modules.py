"""The connection manager's two modules."""

from cmtrace.host import modules
from cmtrace.session.session import Session

#: A private struct of each, which the kernel's own BTF has only if the module is built in.
_PRIVATE_STRUCTS = {"ib_cm": "cm_id_private", "rdma_cm": "rdma_id_private"}
MODULES = tuple(_PRIVATE_STRUCTS)


def built_in(session: Session, name: str) -> bool:
    return session.kernel_types.has_struct(_PRIVATE_STRUCTS[name]) or modules.listed_built_in(name)
