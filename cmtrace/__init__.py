"""Traces TCP and RDMA connections."""
