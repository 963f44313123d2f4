"""Good connections: every event once, with its owner and its whole tuple."""

import os
import socket
import time
from collections import Counter

import pytest

from tests.features import MPTCP
from tests.live import loads
from tests.live.world import CALL_HOOKS, CLIENT, PORT, SERVER, both_versions, eventually, only


@both_versions
def test_101_connections(world, ip):
    loads.exchange(world, SERVER[ip], PORT, 101)
    events = world.expect(["connect", "close"] * 101, ["accept", "close"] * 101)
    assert world.near.counter("TcpActiveOpens") == world.far.counter("TcpPassiveOpens") == 101
    owners = {(e.role, e.pid, e.comm, e.uid, e.laddr, e.raddr, e.port, e.ok) for e in events}
    assert owners == {
        ("client", world.client.pid, "client", 0, CLIENT[ip], SERVER[ip], PORT, True),
        ("server", world.server.pid, "server", 0, SERVER[ip], CLIENT[ip], PORT, True),
    }
    assert list(Counter(event.conn for event in events).values()) == [2] * 202


def test_a_listener_opens_and_closes(world):
    listener = world.server.listen(SERVER[4], 0, backlog=17)
    port = listener.port
    listener.close()
    listen, close = only(world.events(), "listen"), only(world.events(), "close")
    assert (listen.pid, listen.lport, listen.backlog) == (world.server.pid, port, 17)
    assert (close.conn, close.lport, close.ok) == (listen.conn, port, True)


@both_versions
def test_states_have_the_whole_tuple(world, ip):
    client, server = world.pair(ip)
    port = client.port
    client.close()
    server.recv(1)
    server.close()
    world.expect(["connect", "close"], ["accept", "close"])
    states = [event for event in world.events() if event.event == "state" and event.raddr]
    ours, theirs = ([e for e in states if e.role == role] for role in ("client", "server"))
    path = ["SYN_SENT", "ESTABLISHED", "FIN_WAIT1", "FIN_WAIT2", "CLOSE"]
    assert [event.new_state for event in ours] == path
    path = ["SYN_RECV", "ESTABLISHED", "CLOSE_WAIT", "LAST_ACK", "CLOSE"]
    assert [event.new_state for event in theirs] == path
    assert {(e.lport, e.rport, e.pid) for e in ours} == {(port, PORT, world.client.pid)}
    assert {(e.lport, e.rport, e.pid) for e in theirs} == {(PORT, port, world.server.pid)}


def test_dual_stack_sockets_show_ipv4(world):
    listener = world.server.listen("::", PORT)
    world.client.connect(f"::ffff:{SERVER[4]}", PORT)
    listener.take()
    events = world.expect(["connect"], ["accept"])
    assert {(e.laddr, e.raddr) for e in events} == {(CLIENT[4], SERVER[4]), (SERVER[4], CLIENT[4])}


@both_versions
@pytest.mark.kernel_has("mptcp")
def test_mptcp(world, ip):
    listener = world.server.listen(SERVER[ip], PORT, protocol=MPTCP)
    for _ in range(11):  # the server's close races with the subflow's FIN
        client = world.client.connect(SERVER[ip], PORT, protocol=MPTCP)
        client.send(b"x")
        server = listener.take()
        server.recv(1)
        client.close()
        server.recv(1)
        server.close()
    assert world.far.counter("MPTcpExtMPCapableACKRX") == 11
    events = world.expect(["connect", "close"] * 11, ["accept", "close"] * 11)
    owners = {(event.role, event.pid) for event in events}
    assert owners == {("client", world.client.pid), ("server", world.server.pid)}


@pytest.mark.needs(*CALL_HOOKS)
@pytest.mark.kernel_has("mptcp")
def test_mptcp_that_no_one_takes_has_no_accept(world):
    listener = world.server.listen(SERVER[4], PORT, protocol=MPTCP)
    world.client.connect(SERVER[4], PORT, protocol=MPTCP)
    eventually(lambda: "tcp-ulp-mptcp" in world.far.run("ss", "-ti", "state", "established"))
    listener.close()
    eventually(lambda: [e for e in world.outcomes() if (e.event, e.role) == ("close", "server")])
    assert "accept" not in [event.event for event in world.outcomes()]


def test_the_owner_outlives_its_process(world):
    _, server = world.pair()
    world.far.firewall("input", "meta l4proto tcp drop")
    world.client.begin(os._exit, 0)
    os.waitid(os.P_PID, world.client.pid, os.WEXITED | os.WNOWAIT)
    world.client.kill()
    world.expect(["connect"], ["accept"])
    world.far.run("nft", "flush", "ruleset")
    assert server.recv(1) == b""
    close = eventually(lambda: [event for event in world.outcomes() if event.event == "close"])[0]
    assert (close.pid, close.comm) == (world.client.pid, "client")


def dawdle(address, port):
    began = time.monotonic_ns()
    connection = socket.socket()
    connection.bind((CLIENT[4], 0))
    time.sleep(0.043)
    connection.connect((address, port))
    return time.monotonic_ns() - began


@pytest.mark.needs(*CALL_HOOKS)
def test_phases_add_up_and_a_sleep_is_app(world):
    world.server.listen(SERVER[4], PORT)
    measured_ns = world.client.call(dawdle, SERVER[4], PORT)
    connect = only(world.outcomes(), "connect")
    phases = connect.phases_ns
    assert phases.keys() == {"socket", "bind", "route", "handshake", "wakeup", "app"}
    assert 43e6 <= phases["app"] < sum(phases.values()) == connect.setup_ns <= measured_ns
    assert phases["handshake"] == connect.handshake_ns
    assert 0 <= connect.runqueue_ns < connect.setup_ns


@pytest.mark.needs(*CALL_HOOKS)
def test_a_connect_that_does_not_block_has_no_wakeup(world):
    world.server.listen(SERVER[4], PORT)
    world.client.connect(SERVER[4], PORT, timeout=30)
    connect = only(world.outcomes(), "connect")
    assert connect.phases_ns.keys() == {"socket", "route", "handshake", "app"}
    assert sum(connect.phases_ns.values()) == connect.setup_ns
