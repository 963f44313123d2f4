"""The kernel's NFS server, which listens for RDMA alone."""

import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.rdma.fabric import shell

_CONTROLS = "/proc/fs/nfsd"


class Export(NamedTuple):
    #: The command that mounts it.
    mount: list[str]
    mount_point: Path
    #: What is served.
    folder: Path


def _unmount(point):
    if f" {point} " in Path("/proc/mounts").read_text():
        shell(f"umount --force {point}")


@contextmanager
def nfs_server(address, port):
    """Version 4 alone, which needs no rpcbind. The kernel listens on every address of the port."""
    with ExitStack() as undo:
        root = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        folder, point = root / "export", root / "mounted"
        shell(f"""
            modprobe -a nfsd nfsv4 rpcrdma
            mkdir {folder} {point}
            touch /etc/exports /var/lib/nfs/etab /var/lib/nfs/rmtab
            mount -t nfsd none {_CONTROLS}
        """)
        undo.callback(shell, f"umount {_CONTROLS}")
        shell(f"exportfs -i -o rw,fsid=0,insecure,no_root_squash,no_subtree_check *:{folder}")
        undo.callback(shell, "exportfs -ua; exportfs -f")

        # It answers the kernel's questions about exports. They wait for it, so we need not.
        mountd = subprocess.Popen(["rpc.mountd", "--foreground", "-N", "2", "-N", "3"])
        undo.callback(mountd.wait)
        undo.callback(mountd.kill)

        undo.callback(shell, f"echo 0 > {_CONTROLS}/threads")
        shell(f"""
            cd {_CONTROLS}
            echo -3 > versions
            echo rdma {port} > portlist
            echo 1 > threads
            echo Y > v4_end_grace  # or no file could be opened for 90 s
        """)
        undo.callback(_unmount, point)
        options = f"vers=4.2,proto=rdma,port={port},retry=0"
        yield Export(
            ["mount", "-t", "nfs", "-o", options, f"{address}:/", str(point)], point, folder
        )
