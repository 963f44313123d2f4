"""Traces the RDMA connection manager: rdma_cm, and ib_cm below it."""

#: A private struct of each module, by which to tell that it is built into the kernel.
PRIVATE_STRUCTS = {"ib_cm": "cm_id_private", "rdma_cm": "rdma_id_private"}
