"""`cmtrace sockets`, against `ss`; and the same list in `top` and in recordings."""

import csv
import json
import socket
import time

import pytest

import cmtrace
from tests.live import traffic
from tests.live.networks import PUBLISHED, WAN, connected
from tests.live.traffic import SMALL_BUFFER, exchange, write_until_timed_out
from tests.live.world import (
    BEYOND,
    PORT,
    SERVER,
    assert_has,
    assert_mentions,
    both_versions_natively,
    eventually,
    once,
)
from tests.program import cmtrace as run

native = pytest.mark.native
_AS_SS = {"ESTABLISHED": "ESTAB", "FIN_WAIT1": "FIN_WAIT_1", "FIN_WAIT2": "FIN_WAIT_2"}


def sockets(net, *arguments):
    return run("sockets", "--netns", f"{net.near.inode},{net.far.inode}", *arguments)


def rows_of(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@once
@both_versions_natively
def test_it_agrees_with_ss(net, how, ip):
    listener = net.server.listen(SERVER[ip], PORT)
    pairs = [connected(net.client, SERVER[ip], PORT, listener) for _ in range(4)]
    traffic.transfer(*pairs[0], 100_000)
    pairs[1][1].send(bytes(77))
    pairs[2][0].shutdown(socket.SHUT_WR)
    for end in pairs[3]:
        end.close()
    net.client.connect(SERVER[ip], PORT)  # it stays in the queue
    net.far.firewall("input", "tcp dport 81 drop")
    net.client.start_connect(SERVER[ip], 81)
    eventually(lambda: "FIN-WAIT-2" in {each["state"] for each in net.near.ss().values()})

    namespaces = {each.inode: each for each in (net.near, net.far)}
    rows = cmtrace.sockets(netns=[*namespaces], state="all", engine=how.get("engine", "auto"))
    for inode, namespace in namespaces.items():
        ours = {(row.lport, row.rport or 0): row for row in rows if row.netns == inode}
        theirs = namespace.ss()
        assert ours.keys() == theirs.keys() and len(ours) > 4
        for ports, row in ours.items():
            told = theirs[ports]
            assert _AS_SS.get(row.state, row.state).replace("_", "-") == told["state"]
            assert [row.pid] == told["pids"] or not told["pids"]
            assert (row.ok and not row.cause) or row.state == "SYN_SENT"
            if row.state == "LISTEN":
                assert (row.queued, row.backlog) == (told["recv_q"], told["send_q"]) == (1, 128)
            elif row.state == "ESTABLISHED":
                assert_has(row, unread_bytes=told["recv_q"], mss=told["mss"], cwnd=told["cwnd"])
                assert row.bytes_sent == told.get("bytes_sent", 0) - told.get("bytes_retrans", 0)
                assert row.bytes_received == told.get("bytes_received", 0)
                other = net.server if row.role == "client" else net.client
                assert_has(row, peer_pid=other.pid, peer_netns=other.namespace.inode)


@native
def test_the_other_end_through_nat_and_the_filters(untraced):
    untraced.publish(4)
    untraced.masquerade()
    listener = untraced.server.listen(BEYOND[4], PORT)
    client, server = connected(untraced.client, WAN[4], PUBLISHED, listener)
    (row,) = cmtrace.sockets(pid=untraced.client.pid)
    assert_has(row, lport=client.port, nat_addr=BEYOND[4], nat_port=PORT, role="client")
    assert_has(row, peer_pid=untraced.server.pid, snat_port=server.getpeername()[1])
    for port, states in ((PUBLISHED, 2), (PORT, 3), (81, 0)):
        assert len(cmtrace.sockets(netns=untraced.inodes, port=port)) == states
    assert cmtrace.sockets(netns=untraced.inodes, exclude_port=PORT) == []


@native
def test_a_pool_that_has_sent_much(net):
    listener = net.server.listen(SERVER[4], PORT)
    for _ in range(4):
        traffic.transfer(*connected(net.client, SERVER[4], PORT, listener), 5_000_000)
    table = rows_of(sockets(net, "--by", "raddr", "--sort", "bytes_sent", "--format", "json"))
    assert [(row["raddr"], row["count"], row["bytes_sent"]) for row in table] == [
        (SERVER[4], 4, 20_000_000),
        ("192.0.2.1", 4, 0),
        (None, 1, 0),
    ]
    assert_mentions(sockets(net, "--by", "raddr").stdout, SERVER[4], "19M", "BYTES_SENT")
    top = sockets(net, "--sort", "bytes_received", "--limit", "2", "--format", "csv").stdout
    assert [row["bytes_received"] for row in csv.DictReader(top.splitlines())] == ["5000000"] * 2


@native
def test_it_says_what_ails_each(net):
    listener = net.server.listen(SERVER[4], PORT)
    traffic.leak(net, SERVER[4], PORT, 40, listener)
    _, writer = connected(net.client, SERVER[4], PORT, listener, [SMALL_BUFFER])
    exchange(*connected(net.client, SERVER[4], PORT, listener))
    net.server.listen(SERVER[4], 81, 0)
    net.client.connect(SERVER[4], 81)
    net.server.call(write_until_timed_out, writer, 1)

    rows = rows_of(sockets(net, "--problems", "--stall", "500ms", "--format", "json"))
    causes = {row["cause"]: row for row in rows}
    assert len(rows) == 43 and not any(row["ok"] for row in rows)
    assert_mentions(causes["close_wait"]["detail"], "40 connections", "oldest")
    assert_mentions(causes["zero_window"]["detail"], net.client, "not reading")
    assert causes["not_reading"]["peer_cause"] == "zero_window"
    assert causes["accept_queue_full"]["lport"] == 81

    text = sockets(net, "--stall", "500ms")
    assert_mentions(text.stdout, "zero_window", "unsent", "unread", "idle", "queue 0/128")
    assert "43 in trouble" in text.stderr
    assert len(rows_of(sockets(net, "--state", "close-wait", "--format", "json"))) == 40


@native
def test_a_connect_that_gets_no_answer(net):
    net.far.firewall("input", "tcp dport 81 counter drop")
    net.client.start_connect(SERVER[4], 81)
    eventually(lambda: net.far.nft_count() > 2)
    (row,) = cmtrace.sockets(pid=net.client.pid)
    assert_has(row, state="SYN_SENT", ok=False, cause="no_reply")
    assert 2 <= row.retransmits < net.far.nft_count()


@native
def test_a_recording_starts_with_what_is_open(net, program, tmp_path):
    client, server = net.pair()
    traffic.transfer(client, server, 5000)
    recorder = program.start("record", "-o", path := tmp_path / "run.jsonl")
    net.client.connect(SERVER[4], PORT)
    client.close()
    server.close()
    eventually(lambda: '"close"' in path.read_text())
    recorder.stop()
    kinds = [json.loads(line)["event"] for line in path.read_text().splitlines()[1:]]
    assert kinds[:3] == ["socket"] * 3 and "socket" not in kinds[3:]

    (row,) = rows_of(run("sockets", "-r", path, "--pid", net.client.pid, "--format", "json"))
    assert (row["bytes_sent"], row["peer_pid"]) == (5000, net.server.pid)
    (close,) = cmtrace.read(path, events="close", pid=net.client.pid)
    assert (close.conn, close.flow) == (row["conn"], row["flow"])
    assert "socket" not in {event.event for event in cmtrace.read(path)}


@native
def test_the_flight_recorder_lists_them_at_its_trigger(net, program, tmp_path):
    path = tmp_path / "run.jsonl"
    recorder = program.start("record", "-o", path, "--trigger", "zero_window", "--stall", "300ms")
    _, server = net.pair(4, [SMALL_BUFFER])
    assert len(path.read_text().splitlines()) == 1
    net.server.call(write_until_timed_out, server)
    recorder.saying("writing the incident")
    recorder.stop()
    assert [row.pid for row in cmtrace.sockets(path, cause="zero_window")] == [net.server.pid]


@native
def test_rotation_does_not_lose_the_list(net, program, tmp_path):
    net.pair()
    (folder := tmp_path / "files").mkdir()
    recorder = program.start(
        "record", "-o", folder / "r.jsonl", "--max-size", "16K", "--max-files", 2
    )

    def has_lost_the_first():
        net.client.connect(SERVER[4], PORT).close()
        net.listener.take().close()
        time.sleep(0.1)
        return not (folder / "r.jsonl").exists()

    eventually(has_lost_the_first)
    # A list waits for its share of the time.
    eventually(lambda: any('"socket"' in file.read_text() for file in folder.iterdir()))
    recorder.stop()
    assert len(cmtrace.sockets(folder, state="established")) >= 2


@native
def test_summary_adds_up_the_bytes(net, program):
    tracer = program.json(
        "summary", "--by", "comm", "--sum", "bytes_sent,retransmits", "--sort", "bytes_sent"
    )
    listener = net.server.listen(SERVER[4], PORT)
    for size in (1000, 20_000):
        client, server = connected(net.client, SERVER[4], PORT, listener)
        traffic.transfer(server, client, size)
        client.close()
        assert server.recv(1) == b""
        server.close()
    resent = net.far.counter("TcpRetransSegs")
    assert tracer.rows() == [
        {"comm": "server", "count": 5, "bytes_sent": 21_000, "retransmits": resent},
        {"comm": "client", "count": 4, "bytes_sent": 0, "retransmits": 0},
    ]
