"""The kernel's NFS server, which listens for RDMA alone."""

import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from cmtrace.host import sock_diag
from tests.live.world import eventually
from tests.rdma.fabric import shell

_CONTROLS = "/proc/fs/nfsd"


class Export(NamedTuple):
    #: The command that mounts it.
    mount: list[str]
    mount_point: Path
    #: What is served.
    folder: Path
    mountd: subprocess.Popen


def _unmount(point):
    if f" {point} " in Path("/proc/mounts").read_text():
        shell(f"umount --force {point}")


@contextmanager
def _daemon(command, log):
    with log.open("w") as file, subprocess.Popen(command.split(), stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def _rpcbind(root):
    """Version 4 can do without, but the server dials it all the same, and would be refused."""
    shell("""
        grep -q ^_rpc: /etc/passwd || echo _rpc:x:111:65534::/run/rpcbind:/bin/false >> /etc/passwd
        mkdir -p /run/rpcbind
        ln -sf /run/rpcbind.sock /var/run/  # on a real host the two folders are one
    """)
    with _daemon("rpcbind -f", root / "rpcbind.log"):
        eventually(lambda: len(sock_diag.listening([111])) == 2, "rpcbind, on IPv4 and IPv6")
        yield


@contextmanager
def _client_records(root):
    """Unless it is told that it had no clients, the server lets no file be opened for 90 s."""
    pipes, log = root / "pipes", root / "nfsdcld.log"
    shell(f"mkdir {pipes}; mount -t rpc_pipefs none {pipes}")
    try:
        with _daemon(f"nfsdcld --foreground --debug -p {pipes} -s {root}/clients", log):
            eventually(lambda: "Starting event dispatch" in log.read_text(), "nfsdcld")
            yield
    finally:
        shell(f"umount {pipes}")


@contextmanager
def nfs_server(address, port):
    """Version 4 alone. The kernel listens on every address of the port."""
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

        undo.enter_context(_rpcbind(root))
        # It answers the kernel's questions about exports. They wait for it, so we need not.
        mountd = undo.enter_context(
            _daemon("rpc.mountd --foreground -N 2 -N 3", root / "mountd.log")
        )
        undo.enter_context(_client_records(root))

        undo.callback(shell, f"echo 0 > {_CONTROLS}/threads")
        shell(f"""
            cd {_CONTROLS}
            echo -3 > versions
            echo rdma {port} > portlist
            echo 1 > threads
        """)
        undo.callback(_unmount, point)
        options = f"vers=4.2,proto=rdma,port={port},retry=0"
        yield Export(
            ["mount", "-t", "nfs", "-o", options, f"{address}:/", str(point)], point, folder, mountd
        )
