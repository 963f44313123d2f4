"""A TCP connect to a port that is open for RDMA only."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import cmtrace
from tests.live.world import eventually
from tests.rdma.fabric import FAR, HERE
from tests.rdma.librdmacm import PATIENCE_S, Id
from tests.rdma.nfs import nfs_server
from tests.rdma.nvme import nvme_target
from tests.rdma.tracing import ports

pytestmark = pytest.mark.guest_only

OURSELVES = f"{Path('/proc/self/comm').read_text().strip()}, pid {os.getpid()}"
PORTS = {name: next(ports) for name in ("ours", "any", "bound", "nvme", "nfs", "far", "far_nfs")}


@contextmanager
def in_far(script):
    """In the other namespace, with mounts of its own. Its input ends when it is to stop."""
    argv = ["ip", "netns", "exec", "far", "sh", "-ec", script]
    with subprocess.Popen(argv, stdin=subprocess.PIPE) as process:
        yield
    assert process.returncode == 0


@pytest.fixture(scope="module")
def listeners(trace):
    """All are older than the tracer, which keeps its list of them for a while."""
    with ExitStack() as stack:
        keep = stack.enter_context
        keep(Id()).listen(HERE, PORTS["ours"])
        keep(Id()).bind(HERE, PORTS["bound"])
        thread = keep(ThreadPoolExecutor())  # the kernel gives its id in place of the pid
        thread.submit(lambda: keep(Id()).listen("0.0.0.0", PORTS["any"])).result()
        keep(nvme_target(HERE, PORTS["nvme"]))
        keep(nfs_server(HERE, PORTS["nfs"]))
        keep(in_far(f"rping -s -a 0.0.0.0 -p {PORTS['far']} & cat; kill $!"))
        nfs = f"""
            mount -t nfsd none /proc/fs/nfsd; cd /proc/fs/nfsd
            echo -3 > versions; echo rdma {PORTS["far_nfs"]} > portlist; echo 1 > threads
            cat; echo 0 > threads
        """
        keep(in_far(nfs))
        trace.wait(event="listen", port=PORTS["far_nfs"], ok=True)
        trace.wait(event="listen", port=PORTS["far"], ok=True)
        yield


@pytest.fixture(scope="module")
def refusal(listeners):
    """Dials by TCP, and gives the two ends' details, as one if they agree. RDMA is not traced."""
    events = []

    def dial(address, port):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((address, port), PATIENCE_S)

        def both():
            found = [e for e in events if e.port == port and address in (e.laddr, e.raddr)]
            return len(found) == 2 and found

        ends = eventually(both, "both ends", PATIENCE_S)
        events.clear()
        assert {(e.event, e.cause) for e in ends} == {
            ("connect", "no_listener"),
            ("reject", "no_listener"),
        }
        return " | ".join({e.detail.partition("; the client is")[0] for e in ends})

    with ThreadPoolExecutor() as pool, ExitStack() as undo:
        trace = cmtrace.trace(proto="tcp", events="connect,reject")
        undo.callback(pool.submit(lambda: [events.append(each) for each in trace]).result)
        undo.callback(trace.stop)
        yield dial


@pytest.mark.parametrize(
    ("name", "owner"),
    [("ours", OURSELVES), ("any", OURSELVES), ("nvme", "nvmet_rdma"), ("nfs", "rpcrdma")],
    ids=["address", "wildcard", "nvme", "nfs"],
)
def test_a_listener_is_named_in_its_namespace_alone(refusal, name, owner):
    port = PORTS[name]
    assert refusal(HERE, port) == f"port {port} is open for RDMA only ({owner})"
    assert refusal(FAR, port) == f"nothing listens on {FAR}:{port}"


@pytest.mark.parametrize("name", ["bound", "far", "far_nfs"])
def test_what_does_not_listen_here_is_not_named(refusal, name):
    assert refusal(HERE, PORTS[name]) == f"nothing listens on {HERE}:{PORTS[name]}"


def test_another_namespace_has_its_own(refusal, trace):
    port = PORTS["far"]
    pid = trace.matching(event="listen", port=port)[0]["pid"]
    assert refusal(FAR, port) == f"port {port} is open for RDMA only (rping, pid {pid})"


def test_a_listener_that_comes_and_goes(refusal, port):
    with Id() as listener:
        listener.listen(HERE, port)
        eventually(lambda: "RDMA only" in refusal(HERE, port), "it to be named", PATIENCE_S)
    eventually(lambda: "RDMA" not in refusal(HERE, port), "it to be forgotten", PATIENCE_S)
