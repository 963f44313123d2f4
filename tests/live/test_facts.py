"""A failure comes with the facts that lead to its fix."""

import os
import socket
import time
from functools import partial

import pytest

from tests.live.networks import LAN, WAN, subnet
from tests.live.peer import PEER, Peer
from tests.live.timeouts import time_out
from tests.live.world import (
    BEYOND,
    LOOPBACK,
    PORT,
    SERVER,
    addressing,
    assert_has,
    assert_mentions,
    await_carrier,
    both_versions,
    both_versions_natively,
    brief,
    close_alone,
    eventually,
    failing_with,
    once,
)

#: Listeners are known in every namespace, so this is a port that nothing else is likely to have.
RARE_PORT = 20_000 + os.getpid() % 10_000


def impatient(milliseconds):
    return [(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)]


def add_bridge(namespace, name, addresses):
    """With one port that leads nowhere, so that it has a carrier."""
    namespace.ip(
        f"link add {name} type bridge mcast_snooping 0",
        "link add port type veth peer name stub",
        "link set stub up",
        f"link set port master {name} up",
    )
    await_carrier(namespace, "port")
    namespace.ip(*addressing(name, addresses))
    await_carrier(namespace, name)


@both_versions_natively
def test_a_bridge_takes_the_subnet_of_a_remote_lan(routed, ip):
    add_bridge(routed.near, "br-4f2a", LAN)
    routed.near.sysctl(f"ipv{ip}/neigh/br-4f2a/retrans_time_ms", 100)
    with failing_with("EHOSTUNREACH"):
        routed.client.connect(BEYOND[ip], PORT)
    assert "dev br-4f2a" in routed.near.run("ip", "route", "get", BEYOND[ip])
    connect = routed.find("connect")
    assert_has(connect, cause="no_neighbor")
    assert_mentions(connect.detail, BEYOND[ip], "br-4f2a")


@once
@both_versions_natively
def test_the_gateway_is_the_next_hop_that_does_not_answer(routed, ip):
    routed.router.ip(f"address delete {WAN[ip]}/{subnet(WAN[ip]).prefixlen} dev wan0")
    routed.near.sysctl(f"ipv{ip}/neigh/eth0/retrans_time_ms", 100)
    with failing_with("EHOSTUNREACH"):
        routed.client.connect(BEYOND[ip], PORT)
    assert "FAILED" in routed.near.run("ip", "neighbour", "show", WAN[ip])
    connect = routed.find("connect")
    assert_has(connect, cause="no_neighbor")
    assert_mentions(connect.detail, WAN[ip], "eth0")


@both_versions
def test_localhost_is_not_where_the_listener_is(world, ip):
    world.server.listen("0.0.0.0" if ip == 4 else "::", RARE_PORT)
    with failing_with("ECONNREFUSED"):
        world.client.connect(LOOPBACK[ip], RARE_PORT)
    world.client.connect(SERVER[ip], RARE_PORT)
    connect = world.find("connect", ok=False)
    assert_has(connect, cause="no_listener", peer_pid=None)
    assert_mentions(connect.detail, "loopback", world.server)


@once
@both_versions_natively
def test_another_namespace_has_the_same_address(routed, ip):
    routed.server.listen(BEYOND[ip], RARE_PORT)
    routed.router.ip(f"address add {BEYOND[ip]} dev lo{' nodad' * (ip == 6)}")
    with failing_with("ECONNREFUSED"):
        routed.client.connect(BEYOND[ip], RARE_PORT)
    assert (routed.router.counter("TcpOutRsts"), routed.far.counter("TcpInSegs")) == (1, 0)
    connect = routed.find("connect")
    assert_has(connect, cause="no_listener", drop_netns=routed.router.inode)
    names = str(routed.far.inode), f"pid {routed.server.pid}"
    assert any(name in connect.detail for name in names), connect.detail


@once
@pytest.mark.native
def test_a_drop_that_a_later_syn_escaped_gives_no_rule(world):
    world.near.firewall("output", "tcp flags == syn numgen inc mod 1000 == 0 counter drop")
    with Peer(world.near, 4) as peer:
        time_out(world, PEER[4])
        peer.await_syn()
        connect = world.find("connect")
    assert world.near.nft_count() == 1
    assert_has(connect, cause="no_reply", rule=None, peer_pid=None)
    assert f"run `cmtrace --port {PORT}` on {PEER[4]}" in connect.detail


def forget_an_idle_connection(routed, ip, then=None):
    """Gives the client's socket, which has just written for the first time since."""
    routed.masquerade()
    if then:
        routed.router.sysctl("netfilter/nf_conntrack_tcp_loose", 0)
        routed.router.firewall("forward", f"meta l4proto tcp ct state invalid counter {then}")
    ours, theirs = routed.pair(ip, impatient(500))
    ours.send(b"ping")
    theirs.recv(4)
    routed.router.run("conntrack", "--flush")
    time.sleep(1.1)
    ours.send(b"are you still there?")
    return ours


@once
@both_versions_natively
def test_a_nat_forgets_an_idle_connection_and_resets_it(routed, ip):
    ours = forget_an_idle_connection(routed, ip, then="reject with tcp reset")
    with failing_with("ECONNRESET"):
        ours.recv(1)
    assert (routed.router.nft_count(), routed.far.counter("TcpOutRsts")) == (1, 0)
    close = routed.find("close", role="client")
    assert_has(close, errno="ECONNRESET", peer_cause=None)
    assert_mentions(close.detail, "silence", "NAT")
    assert "run `cmtrace" not in close.detail


@once
@pytest.mark.native
def test_or_gives_it_a_new_port_that_the_server_resets(routed):
    ours = forget_an_idle_connection(routed, 4)
    with failing_with("ECONNRESET"):
        ours.recv(1)
    assert (routed.far.counter("TcpOutRsts"), routed.far.counter("TcpCurrEstab")) == (1, 1)
    close = routed.find("close", role="client")
    assert_mentions(close.detail, "silence", "NAT")
    assert "run `cmtrace" not in close.detail


@once
@both_versions_natively
def test_or_drops_it_until_it_times_out(routed, ip):
    ours = forget_an_idle_connection(routed, ip, then="drop")
    with failing_with("ETIMEDOUT"):
        ours.recv(1)
    assert routed.router.nft_count()
    close = routed.find("close", role="client")
    assert_has(close, errno="ETIMEDOUT", drop_netns=routed.router.inode, drop_hook="forward")
    assert_mentions(close.detail, "silence", "NAT")
    assert_mentions(close.rule, "ct state invalid")


@once
@pytest.mark.native
def test_no_nat_is_blamed_for_a_reset_that_the_server_explains(world):
    ours, theirs = world.pair()
    time.sleep(1.1)
    ours.send(b"request")
    theirs.recv(1)
    theirs.close()
    with failing_with("ECONNRESET"):
        ours.recv(1)
    close = world.find("close", role="client")
    assert_has(close, peer_cause="unread_data")
    assert "NAT" not in close.detail


def sockets_in(namespace, state):
    return namespace.run("ss", "-Htnp", "state", state).splitlines()


@pytest.mark.kernel_has("drop_reasons")
@both_versions
def test_a_syn_meets_a_socket_that_was_leaked_in_close_wait(world, ip):
    world.near.sysctl("ipv4/ip_local_port_range", "40000 40000")
    world.near.sysctl("ipv4/tcp_max_tw_buckets", 0)  # so the client forgets it at once
    ours, _leaked = world.pair(ip)
    close_alone(ours)
    (line,) = sockets_in(world.far, "close-wait")
    assert f"pid={world.server.pid}," in line
    world.client.connect(SERVER[ip], PORT)
    assert world.far.counter("TcpExtTCPSYNChallenge") == 1
    for event in (world.find("reject"), world.find("connect", retries=1)):
        assert_has(event, cause="tuple_in_use")
        assert_mentions(event.detail, "CLOSE_WAIT", world.server)


@once
@both_versions_natively
def test_who_holds_the_exhausted_ports(world, ip):
    world.near.sysctl("ipv4/ip_local_port_range", "40000 40007")
    hoarder, listener = world.actor(world.near, "hoarder"), world.server.listen(SERVER[ip], PORT)
    for _ in range(8):
        hoarder.connect(SERVER[ip], PORT)
        close_alone(listener.take())
    with failing_with("EADDRNOTAVAIL"):
        world.client.connect(SERVER[ip], PORT)
    assert sum(f"pid={hoarder.pid}," in line for line in sockets_in(world.near, "close-wait")) == 8
    connect = world.find("connect", ok=False)
    assert_has(connect, cause="ports_exhausted")
    assert_mentions(connect.detail, 8, "CLOSE_WAIT", hoarder)


def lose_the_last_ack(world, ip):
    world.far.firewall("input", "tcp flags == ack numgen inc mod 1000 == 0 drop")
    world.pair(ip)
    assert world.far.counter("TcpExtTCPSynRetrans") == 1


@both_versions_natively
def test_a_handshake_whose_last_ack_is_lost(world, ip):
    lose_the_last_ack(world, ip)
    assert_has(world.find("accept"), ok=True, retries=1)
    changes = [event for event in world.events() if event.event == "state"]
    (change,) = [e for e in changes if (e.old_state, e.new_state) == ("SYN_RECV", "ESTABLISHED")]
    assert change.elapsed_ns is None or change.elapsed_ns > 0.9e9


@pytest.mark.native
def test_it_is_a_problem_and_a_prompt_one_is_not(untraced, watch):
    watch(problems=True, events="accept")
    lose_the_last_ack(untraced, 4)
    untraced.client.connect(BEYOND[4], PORT)
    untraced.listener.take()
    assert_has(untraced.find("accept"), retries=1)
    untraced.expect(server=[brief(untraced.find("accept"))])


def fill_the_queue(world, ip):
    listener = world.server.listen(SERVER[ip], PORT, backlog=0)
    world.client.connect(SERVER[ip], PORT)
    return listener, partial(world.far.counter, "TcpExtListenOverflows")


@both_versions_natively
def test_a_client_gives_up_on_a_full_queue(world, ip):
    _, overflows = fill_the_queue(world, ip)
    world.client.give_up(SERVER[ip], PORT, after=overflows)
    connect = world.find("connect", ok=False)
    assert_has(connect, cause="accept_queue_full", peer_pid=world.server.pid)
    assert "run `cmtrace" not in connect.detail


@pytest.mark.native
@both_versions
def test_a_client_gets_in_once_the_queue_has_room(world, ip):
    listener, overflows = fill_the_queue(world, ip)
    late = world.client.start_connect(SERVER[ip], PORT)
    eventually(overflows)
    listener.take()
    assert listener.take().getpeername()[1] == late.port
    assert_has(world.find("connect", lport=late.port), ok=True, cause="accept_queue_full")


@both_versions_natively
def test_a_client_times_out_as_the_queue_has_no_room_for_its_last_ack(world, ip):
    listener = world.server.listen(SERVER[ip], PORT, backlog=2)
    # At the server, a handshake then ends only as its client writes.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 30)
    ours = world.client.connect(SERVER[ip], PORT, impatient(500))
    for _ in range(3):
        world.client.connect(SERVER[ip], PORT).send(b"request")
    ours.send(b"request")
    with failing_with("ETIMEDOUT"):
        ours.recv(1)
    assert world.far.counter("TcpExtListenOverflows")
    assert_has(world.find("close", role="client"), errno="ETIMEDOUT", cause="accept_queue_full")
