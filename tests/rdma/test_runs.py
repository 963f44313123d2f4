"""Tracers of their own: filters, what is older than the tracer, and each kind of hook."""

import json
import os
import re
import signal
import subprocess

import pytest

from cmtrace.errors import Unavailable
from cmtrace.guide import rdma_demo
from tests.features import kernel_has
from tests.live.actors import PATIENCE_S
from tests.live.program import Running
from tests.live.world import eventually
from tests.rdma import fabric, verbs
from tests.rdma.fabric import DEVICE, HERE, HERE_TOO, NETDEV
from tests.rdma.librdmacm import Told, join
from tests.rdma.tracing import COMMAND, Trace, pick, ports

pytestmark = pytest.mark.guest_only

FENTRY = "fentry" if os.uname().machine == "x86_64" else "kprobe"  # arm64's 6.1 has no fentry


@pytest.mark.any_engine
def test_without_the_modules_it_says_what_to_load(refusal_without_modules):
    assert "modprobe rdma_cm" in refusal_without_modules.remedy


@pytest.mark.any_engine
@pytest.mark.kernel_lacks("module_btf")
def test_libbpf_sends_the_user_to_bcc():
    with pytest.raises(Unavailable, match="has no BTF") as refusal:
        Trace(engine="libbpf")
    assert refusal.value.remedy == "use --engine bcc"


@pytest.mark.any_engine
@pytest.mark.kernel_lacks("module_btf")
def test_bcc_says_what_it_cannot_see(trace):
    assert any("no owners, listens" in note for note in trace.notes)
    unseen = any("queue pairs that cannot be made" in note for note in trace.notes)
    assert unseen != kernel_has("ib_create_qp_user")
    with Trace(comm="rping") as by_owner:
        warned = [any("matches none" in n for n in each.notes) for each in (trace, by_owner)]
    assert warned == [False, True]


def test_the_command_shows_a_failure_in_words(port):
    client = f"rping -c -a {HERE} -p {port}".split()
    command = [*COMMAND, "--proto", "rdma", "--", *client]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)

    assert result.returncode == subprocess.run(client, timeout=60).returncode != 0
    [line] = [line for line in result.stdout.splitlines() if " connect " in line]
    assert re.search(rf"rping .* {HERE}:{port} +REJ 8 no_listener \[rdma\]$", line)


def test_pid_follows_what_is_older_than_the_tracer(trace, spawn, new_id, port):
    server = spawn(f"rping -s -P -p {port}")
    trace.wait(event="listen", port=port)
    clients = [new_id(), new_id()]
    for number, client in enumerate(clients, 1):  # rping has room for one request at a time
        client.connect(HERE, port).establish()
        trace.wait(number, function="RDMA_CM_EVENT_ESTABLISHED", port=port)
    server.send_signal(signal.SIGSTOP)
    first, second = (client.port for client in clients)

    with Trace(pid=server.pid, events="close,connect,reject,message") as own:
        for _ in range(2):  # a second call in one thread shows if the first was left open
            assert new_id().connect(HERE, next(ports)).told() == Told("REJECTED", 8)
        clients[0].disconnect()
        own.wait(event="close")
        server.kill()
        own.wait(3, event="close")

    assert {pick(event, "pid", "comm", "lport") for event in own.events} == {
        (server.pid, "rping", port)
    }
    closes = {pick(e, "rport", "closed_by", "duration_ns") for e in own.matching(event="close")}
    assert closes == {(first, "remote", None), (second, "local", None), (None, "local", None)}
    assert not own.skipped()
    assert own.matching(message="DREQ", direction="received")[0]["rport"] == first


def exercise(own, new_id, keep, port):
    """One good connection and the three refusals. Gives the causes of the four connects."""
    listener = new_id().listen(HERE, port)
    client = new_id().connect(HERE, port, data=b"hello")
    server = keep(join(listener, client))
    client.disconnect()
    assert server.told() == Told("DISCONNECTED")
    server.disconnect()
    assert client.told() == Told("DISCONNECTED")

    assert new_id().connect(HERE_TOO, port).told() == Told("REJECTED", 28)
    refused = new_id().connect(HERE, port)
    keep(listener.next_request()).reject(b"no")
    assert refused.told() == Told("REJECTED", 28)
    listener.close()
    assert new_id().connect(HERE, port).told() == Told("REJECTED", 8)

    causes = [event["cause"] for event in own.wait(4, event="connect", port=port)]
    assert [event["cause"] for event in own.matching(event="reject", port=port)] == causes[1:]
    assert len(own.matching(event="accept", port=port)) == 1
    closes = own.matching(event="close", port=port, raddr=HERE)
    assert {pick(e, "role", "closed_by") for e in closes} == {
        ("client", "local"),
        ("server", "remote"),
    }
    return causes


@pytest.mark.whole_matrix
def test_fentry_with_filters_and_private_data(new_id, keep, port):
    with Trace(hooks=FENTRY, private_data=True, port=port, device=NETDEV) as own:
        new_id().connect(HERE, next(ports)).told()
        causes = exercise(own, new_id, keep, port)

    assert causes == [None, "listener_mismatch", "consumer_reject", "no_listener"]
    assert {event["port"] for event in own.events} == {port}
    assert own.story()[0] == "listen"
    assert own.matching(event="connect", cause="consumer_reject")[0]["private_data"] == b"no".hex()


@pytest.mark.whole_matrix
@pytest.mark.parametrize(
    "how",
    [pytest.param({"engine": "bcc"}, marks=pytest.mark.any_engine), {"hooks": FENTRY}],
    ids=["bcc", "fentry"],
)
def test_queue_pairs_and_their_port_with_other_hooks(rail, new_qp, spawn, port, how):
    with Trace(device=rail.device, **how) as own:
        server = spawn(f"rping -s -C 1 -a {rail.address} -p {port}")
        eventually(lambda: server.pid in [each.get("pid") for each in verbs.shown("cm_id")])
        assert (spawn(f"rping -c -C 1 -a {rail.address} -p {port}").wait(60), server.wait(60)) == (
            0,
            0,
        )
        ours = new_qp(rail.device)
        with pytest.raises(OSError, match="ibv_modify_qp"):
            ours.aim(0x509, rail.address, 9)
        ours.connect(0x509, rail.address)
        fabric.shell(f"ip link set {rail.netdev} down")
        ours.close()
        own.wait(event="close", via="verbs")

    assert [pick(e, "event", "cause", "pid", "qpn") for e in own.matching(via="verbs")] == [
        (kind, cause, os.getpid(), ours.number)
        for kind, cause in (("connect", "bad_gid"), ("connect", None), ("close", "port_down"))
    ]
    assert len(own.matching(event="connect", via="cm", ok=True)) == 1


@pytest.mark.whole_matrix
def test_latency_has_the_queue_pair_and_the_disconnect(trace, spawn, new_id, port, tmp_path):
    spawn(f"rping -s -P -a {HERE} -p {port}")
    trace.wait(event="listen", port=port)
    flags = ["--proto", "rdma", "--rport", port, "--format", "json"]
    tracer = Running([*COMMAND, "latency", *flags], tmp_path / "latency")
    client = new_id().connect(HERE, port)  # it has no queue pair, but it waits for the DREP
    client.establish()
    trace.wait(function="RDMA_CM_EVENT_ESTABLISHED", port=port, role="server")
    client.disconnect()
    assert client.told() == Told("DISCONNECTED")
    assert spawn(f"rping -c -C 1 -a {HERE} -p {port}").wait(60) == 0

    counts = {row["phase"]: row["count"] for row in tracer.rows()}
    closes = trace.wait(2, event="close", role="client", port=port)
    assert (counts["setup"], counts["create_qp"], counts["modify_qp"]) == (2, 1, 1)
    assert counts["disconnect"] == sum("disconnect_ns" in close for close in closes) > 0


def test_tracepoints_alone(new_id, keep, port):
    with Trace(hooks="tracepoint", device=DEVICE) as own:
        causes = exercise(own, new_id, keep, port)

    assert causes == [None, "rejected", "consumer_reject", "no_listener"]
    assert {event["pid"] for event in own.matching(event="connect", port=port)} == {os.getpid()}
    assert "listener_mismatch shows as rejected" in own.notes[0]


@pytest.mark.any_engine
def test_bcc_follows_the_messages(new_id, keep, port):
    with Trace(engine="bcc", events="connect,accept,reject,close,message") as own:
        causes = exercise(own, new_id, keep, port)

    assert causes == [None, "listener_mismatch", "consumer_reject", "no_listener"]
    last = own.matching(event="connect", port=port)[-1]
    messages = own.matching(event="message", conn=last["conn"])
    assert [pick(event, "message", "direction") for event in messages] == [
        ("REQ", "sent"),
        ("REJ", "received"),
    ]
    assert pick(last, "laddr", "raddr", "device", "reject_reason") == (HERE, HERE, DEVICE, 8)
    assert {pick(event, "pid", "comm") for event in own.events} == {(None, None)}
    assert pick(own.matching(event="connect", port=port)[0], "retries", "detail") == (0, None)


def test_the_demos_cases(trace):
    assert rdma_demo.available()
    trace.catch_up()
    start = len(trace.events)
    rdma_demo.provoke()
    trace.catch_up()

    events = [event for event in trace.events[start:] if event["comm"] == "rping"]
    assert [pick(e, "event", "cause") for e in events if e["event"] in ("listen", "connect")] == [
        ("listen", None),
        ("listen", "address_in_use"),
        ("connect", "listener_mismatch"),
        ("connect", None),
        ("connect", "no_listener"),
    ]
    left = subprocess.check_output(["rdma", "-j", "resource", "show", "cm_id"])
    assert "rping" not in {resource.get("comm") for resource in json.loads(left)}
