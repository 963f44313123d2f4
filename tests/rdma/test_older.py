"""What is older than the tracer, and what is still under way when it ends."""

import json
import os
import signal
import subprocess

import pytest

from tests.live.program import Running
from tests.program import CMTRACE
from tests.rdma import verbs
from tests.rdma.both import Why
from tests.rdma.fabric import FAR, HERE, HERE_TOO
from tests.rdma.librdmacm import Told
from tests.rdma.tracing import pick, ports

pytestmark = pytest.mark.guest_only


def test_a_tracer_knows_what_it_finds(trace, new_id, new_qp, spawn, port):
    wildcard_port, hanging_port = next(ports), next(ports)
    new_id().listen(HERE_TOO, port)
    server = spawn(f"rping -s -P -a 0.0.0.0 -p {wildcard_port}")
    trace.wait(event="listen", port=wildcard_port)
    client = spawn(f"rping -c -a {HERE} -p {wildcard_port}")
    trace.wait(function="RDMA_CM_EVENT_ESTABLISHED", port=wildcard_port)
    client.send_signal(signal.SIGSTOP)
    hanging = spawn(f"rping -c -a {FAR} -p {hanging_port}")
    trace.wait(message="REQ", port=hanging_port)
    healthy, failing = new_qp().connect(0x507), new_qp().connect(0x508)

    with Why(stall_ns=10**9) as why:
        with pytest.raises(OSError, match="EADDRNOTAVAIL"):
            new_id().bind(HERE, wildcard_port)
        assert new_id().connect(HERE, port).told() == Told("REJECTED", 28)
        (stall,) = why.wait(event="stall", port=hanging_port)
        client.kill(), healthy.close()
        why.wait(event="close", pid=client.pid)
        (close,) = why.wait(event="close", qpn=healthy.number)
        assert failing.send() == verbs.RETRY_EXCEEDED

    assert (stall.cause, stall.pid, stall.comm) == ("no_reply", hanging.pid, "rping")
    assert (close.via, close.pid, close.remote_qpn, close.laddr) == (
        "verbs",
        os.getpid(),
        0x507,
        HERE,
    )
    assert (close.ok, close.duration_ns) == (True, None)
    assert [event.via for event in why.matching(pid=client.pid, event="close")] == ["cm"]
    found = {problem.cause: problem for problem in why.report.problems}
    causes = {"address_in_use", "listener_mismatch", "no_reply", "transport_error"}
    assert found.keys() == causes and {problem.count for problem in why.report.problems} == {1}
    assert f"rping, pid {server.pid}" in found["address_in_use"].detail
    assert f"{HERE_TOO} (" in found["listener_mismatch"].detail


@pytest.mark.whole_matrix
def test_what_is_pending_when_the_trace_ends(trace, new_id, far, port, tmp_path):
    flags = ["--proto", "rdma", "--port", port, "--stall", "1h", "--format", "json"]
    tracer = Running([CMTRACE, *flags], tmp_path / "trace")
    new_id().connect(FAR, port)
    assert far.receive("REQ") == far.receive("REQ")

    (stall,) = tracer.rows()
    assert pick(stall, "event", "ok", "cause") == ("stall", False, "no_reply")
    assert (
        f"a connect to {FAR}:{port}" in tracer.err.read_text().partition("still pending after")[2]
    )


@pytest.mark.whole_matrix
def test_sockets_tells_an_attempt_that_hangs(trace, spawn, port):
    hanging = spawn(f"rping -c -a {FAR} -p {port}")
    trace.wait(message="REQ", port=port)
    command = [CMTRACE, "sockets", "--proto", "rdma", "--port", str(port), "--stall", "1s"]

    row = json.loads(subprocess.check_output([*command, "--format", "json"]))
    assert pick(row, "pid", "ok", "cause") == (hanging.pid, False, "no_reply")
    assert row["stalled_ns"] >= 10**9
