"""Ports and addresses: who has them, and what a failed bind does and does not mean."""

import errno
import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.rdma import fabric, mads, nvme
from tests.rdma.fabric import ABSENT, DEVICE, FAR, HERE, HERE_V6, NETDEV, PLAIN
from tests.rdma.librdmacm import UDP, Told
from tests.rdma.tracing import pick

pytestmark = pytest.mark.guest_only


@pytest.mark.parametrize(
    ("held", "wanted"),
    [("0.0.0.0", HERE), (HERE, "0.0.0.0"), ("0.0.0.0", "0.0.0.0"), ("::", HERE), (HERE_V6, "::")],
)
def test_a_port_that_is_held_with_a_wildcard(trace, new_id, port, held, wanted):
    new_id().listen(held, port)
    with pytest.raises(OSError, match="EADDRNOTAVAIL"):
        new_id().bind(wanted, port)

    listen = trace.only(event="listen", port=port, ok=False)
    assert pick(listen, "cause", "errno") == ("address_in_use", "EADDRNOTAVAIL")
    assert held in listen["detail"] and f"pid {os.getpid()}" in listen["detail"]


def test_an_address_that_is_lacking_is_not_put_down_to_a_wildcard(trace, new_id, port):
    new_id().listen("0.0.0.0", port)
    with pytest.raises(OSError, match="EADDRNOTAVAIL"):
        new_id().bind(ABSENT, port)

    assert trace.only(event="listen", port=port, ok=False)["cause"] == "address_unavailable"


def test_perftest_twice(trace, spawn, port):
    command = f"ib_write_bw -R -F -p {port}"
    first = spawn(command)
    trace.wait(event="listen", port=port)
    assert spawn(command).wait(60) != 0

    listen = trace.only(event="listen", port=port, ok=False)
    assert listen["cause"] == "address_in_use" and f"pid {first.pid}" in listen["detail"]


def test_nvme_with_a_source_that_the_host_lacks(trace, port):
    assert subprocess.run(nvme.command("discover", HERE, port, "-w", ABSENT)).returncode

    assert trace.only(event="connect", port=port)["detail"] == f"this host does not have {ABSENT}"
    assert trace.only(event="connect", port=port)["cause"] == "address_unavailable"
    assert not trace.matching(event="listen", laddr=ABSENT, comm="nvme_rdma")


def test_a_clients_own_bind_is_no_listen(trace, spawn, port):
    client = spawn(f"python3 -m tests.rdma.librdmacm {ABSENT}")
    assert client.wait(60) == errno.EADDRNOTAVAIL

    connect = trace.only(event="connect", pid=client.pid)
    assert pick(connect, "cause", "laddr", "harmless") == ("address_unavailable", ABSENT, None)
    assert trace.story(pid=client.pid) == ["connect"]


def test_libfabrics_binds_are_probes(trace, spawn):
    program = spawn("fi_info -p verbs -t FI_EP_MSG")
    assert program.wait(60) == 0

    trace.wait(event="connect", pid=program.pid, laddr=PLAIN)
    trace.catch_up()
    assert {event["harmless"] for event in trace.matching(pid=program.pid, ok=False)} == {"probe"}
    assert "listen" not in trace.story(pid=program.pid)


def test_no_free_port(trace, new_id, port):
    ports = Path("/proc/sys/net/ipv4/ip_local_port_range")
    usual = ports.read_text()
    ports.write_text("20000 20000")
    try:
        new_id().bind(HERE)
        with pytest.raises(OSError, match="EADDRNOTAVAIL"):
            new_id().resolve_address(fabric.HERE_TOO, port)
    finally:
        ports.write_text(usual)

    assert trace.only(event="connect", port=port)["cause"] == "ports_exhausted"


def test_a_listener_on_another_device(trace, new_id, rail, spawn, port):
    new_id().listen(HERE, port)
    assert spawn(f"rping -c -a {rail.address} -p {port}").wait(60) != 0

    for kind in ("reject", "connect"):
        event = trace.only(event=kind, port=port)
        assert pick(event, "cause", "reject_reason", "device") == ("no_listener", 8, rail.device)
        start = f"the request came on {rail.device}, and port {port} is open on {DEVICE} only"
        assert event["detail"].startswith(start) and f"pid {os.getpid()}" in event["detail"]


def test_a_port_that_is_open_for_another_transport(trace, new_id, keep, port):
    tcp = keep(socket.create_server((HERE, port)))
    assert new_id().connect(HERE, port).told() == Told("REJECTED", 8)
    detail = trace.only(event="connect", port=port)["detail"]
    assert detail.startswith(f"port {port} is open for TCP only") and str(os.getpid()) in detail

    tcp.close()
    new_id(UDP).listen(HERE, port)
    assert new_id().connect(HERE, port).told() == Told("REJECTED", 8)
    assert "open for RDMA datagrams only" in trace.wait(2, event="connect", port=port)[1]["detail"]


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_loopback(trace, spawn, port, address):
    spawn(f"rping -c -a {address} -p {port}").wait(60)

    connect = trace.only(event="connect", port=port)
    assert pick(connect, "cause", "errno") == ("no_rdma_device", "ENODEV")
    assert connect["detail"].startswith("RoCE has no loopback")


def test_a_source_address_on_the_wrong_rail(trace, rail, spawn, port):
    assert spawn(f"rping -c -a {FAR} -I {rail.address} -p {port}").wait(60) != 0

    connect = trace.only(event="connect", port=port)
    assert pick(connect, "cause", "netdev") == ("no_neighbor", rail.netdev)
    assert f"did not answer on {rail.netdev}" in connect["detail"]
    assert connect["detail"].endswith(f"the route to it is on {NETDEV}")


def test_what_rds_means_by_code_1(trace, new_id, far):
    client = new_id().connect(FAR, rds := 18634)
    far.send(mads.reject(far.receive("REQ"), 28, data=b"\1\0\0\0"))
    assert client.told() == Told("REJECTED", 28)

    assert "when both ends connect at once" in trace.only(event="connect", port=rds)["detail"]


def test_an_ordinary_disconnect_has_nothing_that_needs_attention(trace, spawn, port):
    command = f"rping -C 1 -a {HERE} -p {port}"
    server = spawn(f"{command} -s")
    trace.wait(event="listen", port=port)
    assert (spawn(f"{command} -c").wait(60), server.wait(60)) == (0, 0)
    trace.wait(3, event="close", port=port)

    failed = trace.matching(port=port, ok=False)
    assert ("ib_send_cm_dreq", "EINVAL") in {pick(e, "function", "errno") for e in failed}
    assert {event["harmless"] for event in failed} == {"probe"}
