"""Set-ups that hang."""

import os
import signal

import pytest

from tests.rdma import mads
from tests.rdma.fabric import FAR, HERE
from tests.rdma.librdmacm import TCP, Told
from tests.rdma.tracing import pick

pytestmark = pytest.mark.guest_only

STALL_NS = 3_000_000_000


def test_a_server_that_is_stopped(trace, spawn, port):
    command = f"rping -C 1 -a {HERE} -p {port}"
    server = spawn(f"{command} -s -P")
    trace.wait(event="listen", port=port)
    server.send_signal(signal.SIGSTOP)
    client = spawn(f"{command} -c")
    (stall,) = trace.wait(event="stall", pid=client.pid)
    (own,) = trace.wait(event="stall", pid=server.pid)
    trace.wait(message="MRA", direction="received", port=port)
    server.send_signal(signal.SIGCONT)
    assert client.wait(60) == 0

    assert pick(stall, "ok", "cause", "peer_pid") == (False, "slow_accept", server.pid)
    assert pick(own, "ok", "cause", "peer_pid") == (False, "slow_accept", client.pid)
    assert min(stall["stalled_ns"], own["stalled_ns"]) >= STALL_NS
    connect = trace.only(event="connect", port=port)
    assert pick(connect, "ok", "cause", "conn") == (True, "slow_accept", stall["conn"])
    assert f"rping, pid {server.pid}" in stall["detail"] and str(server.pid) in connect["detail"]
    for program in (client, server):
        assert [e["ok"] for e in trace.matching(event="stall", pid=program.pid)] == [False, True]


def test_a_far_server_that_sends_only_an_mra(trace, new_id, far, port):
    client = new_id().connect(FAR, port)
    far.send(mads.answer("MRA", far.receive("REQ"), sender=port, fields={9: bytes([24 << 3])}))
    (stall,) = trace.wait(event="stall", port=port)
    client.close()

    assert pick(stall, "cause", "peer_pid") == ("slow_accept", None)
    assert pick(trace.only(event="connect", port=port), "ok", "cause") == (False, "slow_accept")
    assert trace.matching(event="stall", port=port) == [stall]


def test_a_client_that_does_not_confirm(trace, new_id, keep, port):
    listener = new_id().listen(HERE, port)
    client = new_id().connect(HERE, port)
    server = keep(listener.next_request())
    server.accept()
    stalls = trace.wait(2, event="stall", port=port)
    client.establish()
    assert server.told() == Told("ESTABLISHED")

    assert {pick(stall, "role", "cause") for stall in stalls} == {
        ("client", "slow_accept"),
        ("server", "slow_accept"),
    }
    assert all("client's application has not confirmed" in stall["detail"] for stall in stalls)
    trace.wait(2, event="stall", port=port, ok=True)


def test_an_idle_connection_is_not_stalled(trace, new_id, keep, far, port):
    listener = new_id().listen(HERE, port)
    far.send(mads.request(FAR, HERE, TCP << 16 | port, sender=port, resends=15))
    keep(listener.next_request()).accept()
    far.send(mads.answer("RTU", far.receive("REP"), sender=port))
    trace.wait(function="RDMA_CM_EVENT_ESTABLISHED", port=port)
    later = new_id().connect(FAR, port)

    (stall,) = trace.wait(event="stall", port=port)
    assert pick(stall, "cause", "lport", "pid") == ("no_reply", later.port, os.getpid())
    assert pick(stall, "state", "role") == ("REQ_SENT", "client")
