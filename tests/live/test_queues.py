"""A listener that has no room."""

import socket

import pytest

from tests.live.world import FUNCTION_HOOKS, PORT, SERVER, both_versions, eventually, only


def give_up(world, ip=4):
    with pytest.raises(TimeoutError):
        world.client.connect(SERVER[ip], PORT, timeout=0.3)


@both_versions
def test_accept_queue_full(world, ip, variant):
    world.server.listen(SERVER[ip], PORT, backlog=1)
    for _ in range(2):
        world.client.connect(SERVER[ip], PORT)
    give_up(world, ip)
    overflows = world.far.counter("TcpExtListenOverflows")
    events = world.expect(
        ["connect", "connect", "connect accept_queue_full"],
        ["reject accept_queue_full"] * overflows + ["accept"] * 2 * (variant == "tracepoint"),
    )
    reject = next(event for event in events if event.event == "reject")
    assert (reject.pid, reject.lport) == (world.server.pid, PORT)
    assert "2 waiting, backlog 1" in reject.detail


def rejects(world, cause):
    return [e for e in world.outcomes() if e.event == "reject" and e.cause == cause]


def test_somaxconn_is_named_when_it_capped_the_backlog(world):
    world.far.sysctl("core/somaxconn", 0)
    world.server.listen(SERVER[4], PORT, backlog=100)
    world.client.connect(SERVER[4], PORT)
    give_up(world)
    assert "somaxconn" in rejects(world, "accept_queue_full")[0].detail


def test_overflows_count_after_their_listener_has_closed(world):
    listener = world.server.listen(SERVER[4], PORT, backlog=0)
    world.client.connect(SERVER[4], PORT)
    give_up(world)
    listener.close()
    counted = sum(event.count for event in rejects(world, "accept_queue_full"))
    assert counted == world.far.counter("TcpExtListenOverflows") > 0


def hold_back_last_acks(world):
    world.near.firewall("output", "tcp flags == ack drop")


@pytest.mark.needs(*FUNCTION_HOOKS)
@both_versions
def test_the_queue_fills_between_the_syn_and_the_last_ack(world, ip):
    world.server.listen(SERVER[ip], PORT, backlog=1)
    hold_back_last_acks(world)
    clients = [world.client.connect(SERVER[ip], PORT) for _ in range(3)]
    for client in clients:
        client.send(b"data, which passes the firewall")
    eventually(lambda: world.far.counter("TcpExtListenOverflows"))
    world.far.firewall("input", "meta l4proto tcp drop")
    turned_away = rejects(world, "accept_queue_full")
    assert sum(e.count for e in turned_away) == world.far.counter("TcpExtListenOverflows")
    assert {event.rport for event in turned_away} == {clients[2].port}


def fill_the_syn_queue(world, ip):
    world.server.listen(SERVER[ip], PORT, backlog=2)
    hold_back_last_acks(world)
    for _ in range(5):
        client = world.client.socket(socket.AF_INET if ip == 4 else socket.AF_INET6)
        client.settimeout(0.3)
        if client.connect_ex((SERVER[ip], PORT)):
            client.close()
            return


@pytest.mark.needs(*FUNCTION_HOOKS)
@both_versions
def test_syn_queue_full(world, ip):
    world.far.sysctl("ipv4/tcp_syncookies", 0)
    fill_the_syn_queue(world, ip)
    dropped = world.far.counter("TcpExtTCPReqQFullDrop")
    assert sum(event.count for event in rejects(world, "syn_queue_full")) == dropped > 0
    assert only(world.outcomes(), "connect", ok=False).cause == "syn_queue_full"


def test_a_syn_cookie_is_no_reject(world):
    fill_the_syn_queue(world, 4)
    assert world.far.counter("TcpExtSyncookiesSent") > 0
    world.expect(["connect"] * 5)
