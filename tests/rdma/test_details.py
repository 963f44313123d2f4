"""Messages, states, calls and phases."""

import os
import random
import time

import pytest

from tests.rdma import fabric, mads
from tests.rdma.fabric import FAR, HERE
from tests.rdma.librdmacm import Told, join
from tests.rdma.tracing import owner, pick

pytestmark = pytest.mark.guest_only

MS = 1_000_000


def test_each_step_of_a_connection(trace, new_id, keep, port):
    listener = new_id().listen(HERE, port)
    client = new_id().connect(HERE, port, data=b"a secret")
    server = keep(join(listener, client))
    client.disconnect()
    assert server.told() == Told("DISCONNECTED")
    server.disconnect()
    assert client.told() == Told("DISCONNECTED")
    trace.catch_up()

    def steps(role, kind, field):
        return " ".join(event[field] for event in trace.matching(event=kind, role=role, port=port))

    assert steps("client", "message", "message") == "REQ REP RTU DREQ DREP"
    assert steps("client", "message", "direction") == "sent received sent sent received"
    assert steps("server", "message", "direction") == "received sent received received sent"
    # TIMEWAIT runs out by itself.
    assert steps("client", "state", "new_state").removesuffix(" IDLE") == (
        "REQ_SENT REP_RCVD MRA_REP_SENT ESTABLISHED DREQ_SENT TIMEWAIT"
    )
    assert steps("server", "state", "new_state").removesuffix(" IDLE") == (
        "LISTEN REQ_RCVD MRA_REQ_SENT REP_SENT ESTABLISHED DREQ_RCVD TIMEWAIT"
    )
    calls = {pick(event, "function", "status") for event in trace.matching(event="call", port=port)}
    assert calls >= {(f"ib_send_cm_{name}", 0) for name in ("req", "rep", "rtu", "dreq", "drep")}
    assert calls >= {("cm_recv_handler", 0), ("cm_send_handler", 0), ("rdma_listen", 0)}
    connect = trace.only(event="connect", port=port)
    assert pick(connect, "qpn", "remote_qpn", "lport") == (client.qpn, server.qpn, client.port)
    closes = {e["role"]: e.get("disconnect_ns") for e in trace.matching(event="close", port=port)}
    assert closes["server"] is None and closes["client"] > 0
    assert not any(event.get("private_data") for event in trace.matching(port=port))


@pytest.mark.any_engine
def test_a_slow_application_makes_the_kernel_send_an_mra(trace, new_id, keep, far, port):
    listener = new_id().listen(HERE, port)
    request = mads.request(FAR, HERE, 0x0106 << 16 | port, sender=port)
    far.send(request)
    keep(listener.next_request())
    trace.wait(new_state="MRA_REQ_SENT", port=port)
    far.send(request)
    far.receive("MRA")

    assert trace.only(message="MRA", port=port)["detail"].startswith("the answer to REQ may take")
    requests = trace.matching(message="REQ", port=port)
    assert [pick(event, "retries", "pid") for event in requests] == [
        (0, owner(os.getpid())),
        (1, owner(os.getpid())),
    ]


@pytest.mark.any_engine
def test_a_service_that_is_no_ip_port(trace, far, port):
    ipoib = 0x1000000000000000 | port
    far.send(mads.request(FAR, HERE, ipoib, sender=port))
    far.receive("REJ")

    reject = trace.only(event="reject", service_id=ipoib)
    assert pick(reject, "cause", "raddr", "rgid") == ("no_listener", None, f"::ffff:{FAR}")


@pytest.mark.any_engine
def test_stray_messages_are_shown_and_end_nothing(trace, far):
    randomness = random.Random(5)
    names = ["MRA", "REJ", "REP", "RTU", "DREQ", "DREP", "LAP", "APR", 0x99]
    before = fabric.received_counts()
    for sender, name in enumerate(names, 0x5000):
        far.send(mads.build(name, 1, sender, sender, {8: randomness.randbytes(224)}))

    trace.wait(message="UNKNOWN")
    after = fabric.received_counts()
    for sender, name in enumerate(names[:-1], 0x5000):
        event = trace.wait(direction="received", remote_comm_id=sender)[0]
        assert pick(event, "message", "pid") == (name, None)
        assert after[name] == before[name] + 1
        assert not trace.story(conn=event["conn"])


def test_phases_add_up_and_show_the_applications_time(trace, new_id, keep, port):
    listener = new_id().listen(HERE, port)
    started = time.monotonic_ns()
    client = new_id()
    client.bind(HERE)
    time.sleep(0.43)
    client.connect(HERE, port)
    server = keep(listener.next_request())
    time.sleep(0.21)
    server.accept()
    client.establish()
    whole = time.monotonic_ns() - started

    connect = trace.only(event="connect", port=port)
    phases = connect["phases_ns"]
    assert list(phases) == ["bind", "resolve_addr", "resolve_route", "handshake", "app"]
    assert min(phases.values()) > 0
    assert sum(phases.values()) == connect["setup_ns"] <= whole
    assert phases["app"] >= 430 * MS
    assert phases["handshake"] == connect["handshake_ns"]
    assert 210 * MS <= trace.only(event="accept", port=port)["queue_ns"] < phases["handshake"]
    assert 0 <= connect["runqueue_ns"] < whole - 640 * MS


def test_an_id_that_only_resolves_is_no_attempt(trace, new_id, port):
    with new_id() as client:
        client.resolve(HERE, port)
    trace.catch_up()

    assert trace.matching(event="call", port=port)
    assert not trace.story(port=port)
