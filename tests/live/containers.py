"""Cgroups that are named as a container runtime names them."""

import os
from contextlib import contextmanager
from pathlib import Path

from cmtrace.host import cgroups

CONTAINER = "ab12" * 16
POD = "0d5e3f1a-7c44-4b6e-9a10-2f8e6b1c9d07"


@contextmanager
def container_cgroup():
    own = Path(cgroups.mount_point(), f"cmtrace-test-{os.getpid()}")
    pod = own / f"kubepods-burstable-pod{POD.replace('-', '_')}.slice"
    leaf = pod / f"cri-containerd-{CONTAINER}.scope"
    leaf.mkdir(parents=True)
    try:
        yield leaf
    finally:
        for folder, _, _ in os.walk(own, topdown=False):
            Path(folder).rmdir()
