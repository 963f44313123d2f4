"""A port or an address goes away, each time on a device of the test's own."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

import cmtrace
from tests.live.world import eventually
from tests.rdma import fabric, nvme, verbs
from tests.rdma.tracing import pick

pytestmark = pytest.mark.guest_only

FAULTS = {
    "port_down": ("ip link set {netdev} down", "ip link set {netdev} up"),
    "address_removed": (
        "ip address flush dev {netdev}",
        "ip address add {address}/25 dev {netdev}",
    ),
}


def apply(script, rail):
    fabric.shell(script.format(**rail._asdict()))


@pytest.mark.parametrize("cause", FAULTS)
def test_nvme_loses_its_way(trace, rail, port, cause):
    with nvme.nvme_target(rail.address, port):
        once_more = {"reconnect_delay": 1, "ctrl_loss_tmo": 1}
        controller = nvme.connect(rail.address, port, keep_alive_tmo=2, **once_more)
        queues = int((controller / "queue_count").read_text())
        apply(FAULTS[cause][0], rail)
        closes = trace.wait(2 * queues, event="close", port=port)
        known = {event["conn"] for event in closes}
        again = trace.wait_until(
            lambda e: e["port"] == port and e["conn"] not in known and e["cause"]
        )
        # The attempt may hang for ever, and the controller with it, but a new neighbour ends it.
        apply("ip neighbor replace {address} lladdr 02:00:00:00:00:01 dev {netdev}", rail)
        eventually(lambda: not controller.exists(), "the kernel to give the controller up")

    assert {pick(close, "ok", "cause") for close in closes} == {(False, cause)}
    assert {close["comm"] for close in closes} == {"nvme_rdma", "nvmet_rdma"}
    subject = rail.device if cause == "port_down" else rail.address
    assert all(subject in close["detail"] for close in closes)
    assert again["event"] in ("connect", "stall")  # Linux 6.1 fails it at once
    assert again["cause"] == ("port_down" if cause == "port_down" else "no_neighbor")
    assert pick(again, "comm", "caller_pid") == ("nvme_rdma", os.getpid())


@pytest.mark.parametrize("cause", FAULTS)
def test_queue_pairs_stall_and_recover_or_close(trace, rail, new_qp, cause):
    lost, kept = new_qp(rail.device), new_qp(rail.device)
    verbs.join(lost, kept, rail.address)
    elsewhere = new_qp().connect(0x505)
    breaking, mending = FAULTS[cause]
    apply(breaking, rail)
    stalls = trace.wait(2, event="stall", device=rail.device, cause=cause)
    lost.close(), elsewhere.close()
    apply(mending, rail)
    trace.wait(event="stall", device=rail.device, qpn=kept.number, ok=True)
    kept.close()

    assert {stall["qpn"] for stall in stalls} == {lost.number, kept.number}
    first, second = trace.wait(2, event="close", device=rail.device)
    assert pick(first, "qpn", "ok", "cause") == (lost.number, False, cause)
    assert pick(second, "qpn", "ok", "cause") == (kept.number, True, None)
    assert "earlier" in second["detail"]
    assert trace.only(event="close", device=fabric.DEVICE, qpn=elsewhere.number)["ok"]


@pytest.mark.whole_matrix
def test_sockets_and_a_lost_carrier(trace, rail, new_qp, spawn, port):
    ours = new_qp(rail.device).connect(0x506, rail.address)
    fabric.shell(f"ip link set {rail.netdev}p down")
    trace.wait(event="stall", device=rail.device, qpn=ours.number)
    assert "DOWN" in Path(f"/sys/class/infiniband/{rail.device}/ports/1/state").read_text()
    spawn(f"rping -c -a 198.51.100.200 -p {port}").wait(60)

    (row,) = cmtrace.sockets(device=rail.device)
    assert (row.qpn, row.ok, row.cause) == (ours.number, False, "port_down")
    assert trace.only(event="connect", port=port)["cause"] == "port_down"


def test_a_message_that_cannot_be_sent(trace, rail, keep, spawn, port):
    peer = "2001:db8:1::2"
    rule = f"to {peer} ipproto udp prohibit"  # resolving the address asks for no protocol
    fabric.shell(f"""
        ip address add 2001:db8:1::1/64 dev {rail.netdev} nodad
        ip neighbor add {peer} lladdr 02:00:00:00:00:02 dev {rail.netdev}
        ip -6 rule add {rule}
    """)
    keep(ExitStack()).callback(fabric.shell, f"ip -6 rule del {rule}")
    verbs.gid_index("2001:db8:1::1", rail.device)
    spawn(f"rping -c -a {peer} -p {port}")

    event = trace.wait(port=port, cause="local_error")[0]
    assert rail.device in event["detail"]
    counters = Path(f"/sys/class/infiniband/{rail.device}/ports/1/hw_counters")
    assert (counters / "sent_pkts").read_text() == "0\n"
