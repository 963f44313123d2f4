"""Queue pairs that are connected without the CM, beside what their application was told."""

import errno
import os
import signal
import subprocess
from operator import itemgetter

import pytest

import cmtrace
from cmtrace.host import sock_diag
from cmtrace.loader.bpf import enable_statistics
from cmtrace.model.addresses import gid_of_address
from tests.features import kernel_has
from tests.live.world import eventually
from tests.rdma import fabric, verbs
from tests.rdma.fabric import ABSENT, DEVICE, HERE, HERE_V6, NETDEV
from tests.rdma.tracing import pick
from tests.rdma.verbs import REMOTE_ACCESS, RETRY_EXCEEDED, QueuePair, gid_index

pytestmark = pytest.mark.guest_only

UNPRIVILEGED = "setpriv --reuid=65534 --regid=65534 --clear-groups"


@pytest.fixture
def perftest(trace, spawn, port):
    """Runs both ends to their end, and gives the server and the client."""

    def run(flags):
        command = f"ib_write_bw -d {DEVICE} -F -n 5 -s 64 -p {port}"
        server = spawn(f"{command} {flags}")
        if "-R" in flags:
            trace.wait(event="listen", pid=server.pid)
        else:
            eventually(lambda: sock_diag.listening([port]), "perftest's own socket")
        client = spawn(f"{command} {flags} {HERE}")
        client.wait(60), server.wait(60)
        return server, client

    return run


@pytest.mark.parametrize("address", [HERE, HERE_V6])
@pytest.mark.any_engine
def test_each_end_has_a_connect_and_a_close(trace, new_qp, address):
    one, other = new_qp(), new_qp()
    verbs.join(one, other, address)
    assert one.number in [each["lqpn"] for each in verbs.shown("qp") if each["state"] == "RTS"]
    one.move(verbs.ERR)
    one.close(), other.close()

    for ours, theirs in ((one, other), (other, one)):
        connect, close = trace.wait(2, via="verbs", qpn=ours.number)
        assert [pick(e, "event", "ok") for e in (connect, close)] == [
            ("connect", True),
            ("close", True),
        ]
        for event in (connect, close):
            assert pick(event, "pid", "remote_qpn", "qp_type") == (os.getpid(), theirs.number, "RC")
            assert pick(event, "device", "device_port", "netdev") == (DEVICE, 1, NETDEV)
            assert pick(event, "gid_index", "gid_type") == (gid_index(address), "RoCE v2")
            assert pick(event, "lgid", "rgid") == (gid_of_address(address),) * 2
            assert pick(event, "laddr", "raddr", "port") == (address, address, None)
        assert connect["conn"] == close["conn"]
        assert min(connect["modify_qp_ns"], close["duration_ns"]) > 0
        assert (connect.get("create_qp_ns", 0) > 0) == kernel_has("ib_create_qp_user")


@pytest.mark.any_engine
def test_one_that_is_reset_can_connect_again(trace, new_qp):
    ours = new_qp().connect(0x501)
    ours.move(verbs.RESET), ours.move(verbs.INIT)
    ours.aim(0x502)  # it stays in RTR, as one that only receives does

    events = trace.wait(3, via="verbs", qpn=ours.number)
    assert [pick(e, "event", "remote_qpn") for e in events] == [
        ("connect", 0x501),
        ("close", 0x501),
        ("connect", 0x502),
    ]


@pytest.mark.any_engine
def test_perftest_without_the_cm(trace, perftest):
    programs = perftest(f"-x {gid_index(HERE)} -q 2")
    assert [each.returncode for each in programs] == [0, 0]

    pairs = []
    for program in programs:
        events = trace.wait(4, pid=program.pid)
        # The server's queue pairs stay in RTR, so a held connect may follow the other's close.
        by_time = sorted(events, key=itemgetter("time"))
        assert [e["event"] for e in by_time] == ["connect", "connect", "close", "close"]
        for qpn in {e["qpn"] for e in events}:
            assert trace.story(pid=program.pid, qpn=qpn) == ["connect", "close"]
        assert {pick(e, "via", "ok", "comm") for e in events} == {("verbs", True, "ib_write_bw")}
        pairs.append({pick(e, "qpn", "remote_qpn") for e in events})
    assert len(pairs[0]) == 2 and pairs[0] == {pair[::-1] for pair in pairs[1]}


def test_the_cms_queue_pairs_are_not_reported_twice(trace, perftest, port):
    server, client = perftest("-R")
    assert (server.returncode, client.returncode) == (0, 0)
    trace.catch_up()

    events = trace.matching(pid=server.pid) + trace.matching(pid=client.pid)
    assert {event["via"] for event in events} == {"cm"}
    for event in trace.matching(event="connect", port=port) + trace.matching(
        event="accept", port=port
    ):
        assert event["create_qp_ns"] > 0 and event["modify_qp_ns"] > 0


@pytest.mark.any_engine
def test_perftest_with_an_empty_gid_index(trace, perftest):
    for program in perftest("-x 9"):
        assert program.returncode != 0
        connect = trace.only(pid=program.pid)
        assert pick(connect, "event", "ok", "cause", "gid_index") == (
            "connect",
            False,
            "bad_gid",
            9,
        )


@pytest.mark.parametrize(
    ("address", "source", "cause", "words"),
    [
        (HERE, 9, "bad_gid", f"has no GID at index 9; it has 1 ({HERE}, RoCE v2)"),
        (HERE, HERE_V6, "bad_gid", "is IPv6, and the peer's is IPv4"),
        (HERE_V6, HERE, "bad_gid", "is IPv4, and the peer's is IPv6"),
        (ABSENT, HERE, "no_neighbor", f"the next hop to {ABSENT} did not answer on {NETDEV}"),
        ("2001:db8:9::1", HERE_V6, "no_route", "there is no route to 2001:db8:9::1"),
    ],
)
@pytest.mark.any_engine
def test_a_step_that_fails(trace, new_qp, address, source, cause, words):
    ours, index = new_qp(), source if isinstance(source, int) else gid_index(source)
    with pytest.raises(OSError, match="ibv_modify_qp") as failure:
        ours.aim(0x500, address, index)
    ours.close()

    connect = trace.only(via="verbs", qpn=ours.number)
    assert pick(connect, "event", "cause", "raddr") == ("connect", cause, address)
    assert connect["errno"] == errno.errorcode[failure.value.errno]
    assert words in connect["detail"]


@pytest.mark.any_engine
def test_sockets_shows_one_whose_retries_ran_out(trace, new_qp):
    healthy, failed = new_qp().connect(0x503), new_qp().connect(0x504)
    assert failed.send() == RETRY_EXCEEDED

    found = cmtrace.sockets(proto="rdma", pid=os.getpid(), stall="100ms")
    rows = {row.qpn: row for row in found if row.via == "verbs"}
    assert {qpn: (row.state, row.remote_qpn, row.cause) for qpn, row in rows.items()} == {
        healthy.number: ("RTS", 0x503, None),
        failed.number: ("ERR", 0x504, "transport_error"),
    }


def test_sockets_shows_a_failed_one_of_the_cms(trace, spawn, port):
    server = spawn(f"rping -s -a {HERE} -p {port}")
    trace.wait(event="listen", port=port)
    client = spawn(f"rping -c -a {HERE} -p {port}")
    (connect,) = trace.wait(event="connect", port=port)
    for program in (client, server):
        program.send_signal(signal.SIGSTOP)
    verbs.break_queue_pair(connect["qpn"])

    (row,) = cmtrace.sockets(pid=client.pid, stall="100ms")
    assert (row.via, row.state, row.cause) == ("cm", "CONNECT", "transport_error")


def test_an_error_that_the_adapter_reports(trace, new_qp):
    ours, victim = new_qp(), new_qp()
    verbs.join(ours, victim)
    assert ours.trespass() == REMOTE_ACCESS
    reported = victim.has_event()  # Soft-RoCE of 6.1 and 6.12 raises none
    victim.close()

    close = trace.only(event="close", via="verbs", qpn=victim.number)
    assert close["cause"] == ("transport_error" if reported else None)
    assert reported == (tuple(map(int, os.uname().release.split(".")[:2])) >= (7, 0))


@pytest.mark.any_engine
def test_no_program_runs_for_a_post_a_poll_or_a_completion(trace, new_qp):
    """Nothing else in the guest makes a connection now, but a process may exit."""
    ours, theirs = new_qp(), new_qp()
    statistics = enable_statistics()
    before = trace.runs()
    verbs.join(ours, theirs)
    connected = trace.runs()
    assert [ours.write_nothing() for _ in range(300)] == [0] * 300
    after = trace.runs()
    os.close(statistics)

    assert connected - before >= 8
    assert after - connected < 10


@pytest.mark.whole_matrix
def test_a_failing_program_that_only_sought_the_limit(trace):
    script = "from tests.rdma.verbs import QueuePair; {}QueuePair(depth=1 << 30)"
    seeker, loser = (
        subprocess.Popen(["python3", "-c", script.format(first)]) for first in ("QueuePair(); ", "")
    )
    assert (seeker.wait(60), loser.wait(60)) == (1, 1)

    assert trace.only(pid=loser.pid)["cause"] == "resource_limit"
    assert not trace.matching(pid=seeker.pid)


def limited(command, kilobytes):
    fabric.shell("chmod a+rw /dev/infiniband/*")
    script = f"ulimit -l {kilobytes}; exec {UNPRIVILEGED} {command}"
    return subprocess.Popen(["sh", "-c", script])


def test_a_client_that_may_lock_no_memory(trace, port):
    client = limited(f"rping -c -a {HERE} -p {port}", 0)
    assert client.wait(60) != 0

    connect = trace.only(event="connect", pid=client.pid)
    assert pick(connect, "via", "cause", "errno", "port") == ("cm", "resource_limit", "EPERM", port)
    assert connect["detail"].endswith("RLIMIT_MEMLOCK is 0")


def test_a_server_that_may_lock_too_little(trace, spawn, port):
    server = limited(f"rping -s -S 60000 -a {HERE} -p {port}", 32)
    trace.wait(event="listen", port=port)
    assert spawn(f"rping -c -a {HERE} -p {port}").wait(60) != 0 != server.wait(60)

    reject, connect = trace.only(event="reject", port=port), trace.only(event="connect", port=port)
    assert pick(reject, "cause", "errno", "pid") == ("resource_limit", "ENOMEM", server.pid)
    assert "RLIMIT_MEMLOCK is 32K" in reject["detail"]
    assert pick(connect, "cause", "peer_pid") == ("resource_limit", server.pid)


@pytest.mark.any_engine
def test_a_program_without_the_cm_that_dies_of_it(trace, spawn, port):
    spawn(f"ib_send_lat -F -d {DEVICE} -s 1000000 -p {port}")
    eventually(lambda: sock_diag.listening([port]), "perftest's own socket")
    program = limited(f"ib_send_lat -F -d {DEVICE} -s 1000000 -p {port} {HERE}", 64)
    assert program.wait(60) != 0

    connect = trace.only(pid=program.pid)
    assert pick(connect, "via", "cause", "device") == ("verbs", "resource_limit", DEVICE)
    assert "RLIMIT_MEMLOCK is 64K" in connect["detail"]


def test_a_queue_pair_that_cannot_be_made_counts_only_for_an_attempt(trace, new_id, port):
    def ask_too_much():
        with pytest.raises(OSError, match="create_qp") as failure:
            QueuePair(depth=1 << 30)
        return errno.errorcode[failure.value.errno]

    with new_id() as probing:
        probing.resolve(HERE, port)
        ask_too_much()
        QueuePair().close()
    with new_id() as failing:
        failing.resolve(HERE, port)
        error = ask_too_much()
        lport = failing.port
    QueuePair().close()

    connect = trace.only(event="connect", port=port)
    assert pick(connect, "cause", "errno", "lport") == ("resource_limit", error, lport)
    assert "1,073,741,824 sends" in connect["detail"]
