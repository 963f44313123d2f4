"""NVMe and NFS: whom they connect for, and why they end a connection."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.live.actors import PATIENCE_S
from tests.live.world import eventually
from tests.rdma import fabric, nvme, verbs
from tests.rdma.fabric import HERE
from tests.rdma.nfs import nfs_server
from tests.rdma.tracing import COMMAND, pick, ports

pytestmark = pytest.mark.guest_only


@pytest.mark.parametrize(
    ("nqn", "any_host", "words"),
    [
        ("nqn.2024-01.org.example:no\x1b", True, "has no subsystem nqn.2024-01.org.example:no\x1b"),
        (nvme.SUBSYSTEM, False, f"does not allow the host {nvme.HOST}"),
    ],
)
def test_nvme_refuses_after_the_handshake(trace, port, nqn, any_host, words):
    with nvme.nvme_target(HERE, port, any_host):
        with pytest.raises(OSError, match="Input/output error"):
            nvme.connect(HERE, port, nqn)
        closes = trace.wait(2, event="close", port=port)

    assert {pick(close, "comm", "ok", "cause") for close in closes} == {
        ("nvme_rdma", False, "login_refused"),
        ("nvmet_rdma", False, "login_refused"),
    }
    assert all(words in close["detail"] for close in closes)
    assert trace.only(event="connect", port=port)["caller_pid"] == os.getpid()


def test_an_nvme_queue_fails(trace, port):
    with nvme.nvme_target(HERE, port):
        controller = nvme.connect(HERE, port, reconnect_delay=1)
        queues = int((controller / "queue_count").read_text())
        verbs.break_queue_pair(trace.wait(event="connect", port=port)[0]["qpn"])
        closes = trace.wait(queues, event="close", port=port, role="client")[:queues]
        again = trace.wait(2 * queues, event="connect", port=port)[-1]

    assert {pick(close, "ok", "cause") for close in closes} == {(False, "transport_error")}
    assert pick(again, "ok", "caller_pid") == (True, os.getpid())


def test_an_nvme_command_times_out(trace, port):
    with nvme.nvme_target(HERE, port):
        controller = nvme.connect(HERE, port, reconnect_delay=1)
        eventually(lambda: [*controller.glob("nvme*n1/queue/io_timeout")], "the namespace")
        next(controller.glob("nvme*n1/queue/io_timeout")).write_text("300")
        for accept in trace.wait(2, event="accept", port=port)[1:]:
            verbs.break_queue_pair(accept["qpn"])
        subprocess.run(["nvme", "flush", f"/dev/{controller.name}", "-n", "1"], timeout=PATIENCE_S)
        close = trace.wait(event="close", port=port, role="client")[0]

    assert close["cause"] == "transport_error"
    assert close["detail"].endswith("just after a command timed out")


def test_an_nvme_target_gives_up(trace, port):
    with nvme.nvme_target(HERE, port):
        nvme.connect(HERE, port)
        admin = trace.wait(event="accept", port=port)[0]
        verbs.break_queue_pair(admin["qpn"], verbs.QueuePair.send)  # too short for a command
        (close,) = trace.wait(event="close", conn=admin["conn"])

    assert close["cause"] == "transport_error"
    assert close["detail"].startswith("the NVMe target gave the controller up")


def test_a_target_that_shuts_down_is_no_transport_error(trace, port):
    with nvme.nvme_target(HERE, port):
        queues = int((nvme.connect(HERE, port) / "queue_count").read_text())
        fabric.shell("rm /sys/kernel/config/nvmet/ports/1/subsystems/*")
        closes = trace.wait(queues, event="close", port=port, role="client")

    assert [close["ok"] for close in closes] == [True] * queues


def test_an_nfs_connection_fails(trace, port):
    with nfs_server(HERE, port) as export:
        with subprocess.Popen(export.mount) as mount:
            assert mount.wait(PATIENCE_S) == 0
        connect = trace.wait(event="connect", port=port)[-1]
        verbs.break_queue_pair(connect["qpn"])
        close = trace.wait(event="close", conn=connect["conn"])[0]
        (export.mount_point / "file").write_text("it connects again")

    assert pick(connect, "comm", "pid", "caller_comm") == ("rpcrdma", None, "mount.nfs")
    assert pick(close, "ok", "cause") == (False, "transport_error")
    assert trace.wait(2, event="connect", port=port)[-1]["caller_pid"] == connect["caller_pid"]


@pytest.mark.whole_matrix
def test_an_nfs_call_times_out(trace, port):
    with nfs_server(HERE, port) as export:
        subprocess.run([*export.mount, "-o", "timeo=10"], check=True)
        # The server asks this daemon about the export once it has forgotten it.
        export.mountd.send_signal(signal.SIGSTOP)
        fabric.shell("exportfs -f")
        with subprocess.Popen(["touch", export.mount_point / "file"]):
            try:
                close = trace.wait(event="close", port=port, role="client")[0]
            finally:
                export.mountd.send_signal(signal.SIGCONT)

    assert close["cause"] == "transport_error" and close["detail"].endswith("a call timed out")


def test_a_command_owns_what_it_asks_the_kernel_for(trace, port):
    closed, nfs_port = next(ports), next(ports)
    with nvme.nvme_target(HERE, port), nfs_server(HERE, nfs_port) as export:
        steps = [
            nvme.command("discover", HERE, closed),
            nvme.command("connect", HERE, port, "-n", nvme.SUBSYSTEM),
            export.mount,
        ]
        script = "; ".join(map(shlex.join, steps))
        command = [*COMMAND, "--proto", "rdma", "--format", "json", "--", "sh", "-c", script]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=PATIENCE_S)
        queues = int(next(Path("/sys/class/nvme").glob("*/queue_count")).read_text())

    events = [json.loads(line) for line in result.stdout.splitlines()]
    connects = {
        pick(e, "port", "comm", "caller_comm", "cause") for e in events if e["event"] == "connect"
    }
    assert connects == {
        (closed, "nvme_rdma", "nvme", "no_listener"),
        (port, "nvme_rdma", "nvme", None),
        (nfs_port, "rpcrdma", "mount.nfs", None),
    }
    assert {event["role"] for event in events} == {"client"}
    assert sum(e["event"] == "connect" and e["port"] == port for e in events) == queues
