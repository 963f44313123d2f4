"""Real programs and a real kernel consumer, from listen to close."""

import json
import signal
import struct
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cmtrace
from tests.rdma import fabric, nvme
from tests.rdma.fabric import HERE, HERE_V6
from tests.rdma.tracing import pick

pytestmark = pytest.mark.guest_only

NVME_PORT, UDADDY_PORT = 4420, 7174


@pytest.fixture
def converse(trace, spawn):
    """Runs a server and its client to the end, and checks the messages against the kernel's."""

    def run(server_command, client_command, port, closes):
        before = Counter(fabric.received_counts())
        server = spawn(server_command)
        trace.wait(event="listen", port=port)
        client = spawn(client_command)
        assert (client.wait(60), server.wait(60)) == (0, 0)
        trace.wait(closes, event="close", port=port)
        sent = trace.matching(event="message", direction="sent", port=port)
        received = trace.wait(len(sent), event="message", direction="received", port=port)
        counted = Counter(fabric.received_counts()) - before
        assert Counter(event["message"] for event in received) == counted
        assert Counter(event["message"] for event in sent) == counted
        assert {event["pid"] for event in trace.matching(port=port, role="server")} == {server.pid}
        assert {event["pid"] for event in trace.matching(port=port, role="client")} == {client.pid}
        return server.pid, client.pid, counted

    return run


@pytest.mark.parametrize("address", [HERE, HERE_V6])
def test_rping(trace, converse, port, address):
    command = f"rping -C 1 -a {address} -p {port}"
    server, client, counted = converse(f"{command} -s", f"{command} -c", port, 3)

    assert trace.story(pid=server) == ["listen", "accept", "close", "close"]
    assert trace.story(pid=client) == ["connect", "close"]
    assert counted["REQ"] == counted["REP"] == counted["RTU"] == 1
    connect, accept = trace.only(event="connect", port=port), trace.only(event="accept", port=port)
    assert pick(connect, "ok", "comm", "uid", "raddr", "rport") == (True, "rping", 0, address, port)
    assert pick(connect, "device", "netdev") == (fabric.DEVICE, fabric.NETDEV)
    assert pick(connect, "service_id", "pkey") == (0x0106 << 16 | port, 0xFFFF)
    assert connect["netns"] == Path("/proc/self/ns/net").stat().st_ino
    assert connect["lgid"].endswith(address)
    local, remote = ("laddr", "lport", "qpn", "comm_id"), ("raddr", "rport", "remote_qpn")
    remote += ("remote_comm_id",)
    assert all(pick(connect, *local, *remote))
    assert pick(connect, *local, *remote) == pick(accept, *remote, *local)
    assert connect["conn"] != accept["conn"]


def test_sockets_lists_the_ids_that_rdma_shows(trace, spawn, port):
    server = spawn(f"rping -s -P -a 0.0.0.0 -p {port}")
    trace.wait(event="listen", port=port)
    client = spawn(f"rping -c -a {HERE} -p {port}")
    (connect,) = trace.wait(event="connect", port=port)
    trace.wait(event="accept", port=port)
    client.send_signal(signal.SIGSTOP)  # its pings would take the guest's one CPU

    listed = cmtrace.sockets(proto="rdma", port=port)
    shown = json.loads(subprocess.check_output(["rdma", "-j", "resource", "show", "cm_id"]))
    theirs = [each for each in shown if each.get("pid") in (server.pid, client.pid)]
    assert Counter((row.pid, row.state, row.qpn or 0) for row in listed) == Counter(
        (each["pid"], each["state"], each.get("lqpn", 0)) for each in theirs
    )
    (ours,) = cmtrace.sockets(pid=client.pid)
    assert (ours.proto, ours.role, ours.comm, ours.device) == (
        "rdma",
        "client",
        "rping",
        fabric.DEVICE,
    )
    assert (ours.lport, ours.qpn, ours.remote_qpn) == pick(connect, "lport", "qpn", "remote_qpn")
    assert (ours.raddr, ours.rport, ours.peer_pid) == (HERE, port, server.pid)


def test_ucmatose_with_a_wildcard_listener(trace, converse, port):
    command = f"ucmatose -c 7 -p {port}"
    server, client, counted = converse(command, f"{command} -s {HERE}", port, 15)

    assert Counter(trace.story(pid=server)) == {"listen": 1, "accept": 7, "close": 8}
    assert Counter(trace.story(pid=client)) == {"connect": 7, "close": 7}
    assert counted == dict.fromkeys(("REQ", "REP", "RTU", "DREQ", "DREP"), 7)
    assert {event["closed_by"] for event in trace.matching(event="close", pid=server)} == {"local"}
    assert {event["closed_by"] for event in trace.matching(event="close", pid=client)} == {"remote"}


def test_udaddy(trace, converse):
    port = UDADDY_PORT
    server, client, counted = converse("udaddy -c 3", f"udaddy -c 3 -s {HERE}", port, 7)

    assert Counter(trace.story(pid=server)) == {"listen": 1, "accept": 3, "close": 4}
    assert Counter(trace.story(pid=client)) == {"connect": 3, "close": 3}
    assert counted == {"SIDR_REQ": 3, "SIDR_REP": 3}
    served = {event["qpn"] for event in trace.matching(event="accept", port=port)}
    assert {event["remote_qpn"] for event in trace.matching(event="connect", port=port)} == served
    assert len(served) == 3


@pytest.mark.whole_matrix
def test_ids_that_two_processes_destroy_at_once_each_close_once(trace, spawn):
    """Where tracepoints can be preempted, the kernel skips a probe in one round of three."""
    for _ in range(8):
        server = spawn("udaddy -c 3")
        trace.wait(event="listen", pid=server.pid)
        client = spawn(f"udaddy -c 3 -s {HERE}")
        assert (client.wait(60), server.wait(60)) == (0, 0)
        trace.catch_up()
        assert [trace.story(pid=each.pid).count("close") for each in (server, client)] == [4, 3]


@pytest.fixture
def nvme_target(port):
    with nvme.nvme_target(HERE, port):
        yield


def test_the_nvme_host_and_target_are_kernel_modules(trace, nvme_target, port):
    controller = nvme.connect(HERE, port)
    queues = int((controller / "queue_count").read_text())
    (controller / "delete_controller").write_text("1")

    trace.wait(2 * queues, event="close", port=port)
    assert Counter(trace.story(port=port, comm="nvme_rdma")) == {"connect": queues, "close": queues}
    assert trace.story(port=port, comm="nvmet_rdma").count("accept") == queues
    assert {event["pid"] for event in trace.matching(port=port)} == {None}
    admin, first, *_ = trace.matching(port=port, message="REQ", direction="sent")
    assert admin["detail"].endswith("the admin queue")
    assert first["detail"].endswith("I/O queue 1")


def test_an_nvme_reject_is_decoded(trace, new_id, keep):
    listener = new_id().listen(HERE, NVME_PORT)
    with ThreadPoolExecutor() as pool:
        attempt = pool.submit(nvme.connect, HERE, NVME_PORT)
        keep(listener.next_request()).reject(struct.pack("<HH", 0, 8))
        assert isinstance(attempt.exception(), OSError)

    connect = trace.only(event="connect", port=NVME_PORT)
    assert pick(connect, "comm", "pid", "cause") == ("nvme_rdma", None, "consumer_reject")
    assert pick(connect, "reject_reason", "reject_name") == (28, "CONSUMER_DEFINED")
    assert connect["detail"] == "the NVMe target refused the admin queue: invalid ORD"
