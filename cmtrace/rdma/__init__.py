"""Traces the RDMA connection manager: rdma_cm, and ib_cm below it."""
