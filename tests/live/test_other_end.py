"""Where both ends are on this kernel, a failure at one names the other."""

import socket

import pytest

from tests.features import given
from tests.live import actors
from tests.live.networks import PUBLISHED, WAN, connected
from tests.live.peer import PEER, Peer
from tests.live.world import (
    BEYOND,
    NO_LINGER,
    PORT,
    SERVER,
    assert_has,
    assert_mentions,
    both_versions,
    both_versions_natively,
    close_alone,
    eventually,
    failing_with,
    once,
)


def assert_peer(event, actor, cause):
    assert_has(event, peer_pid=actor.pid, peer_comm=actor.comm, peer_netns=actor.namespace.inode)
    assert_has(event, peer_cause=cause)
    assert "run `cmtrace" not in event.detail


def assert_blames(event, actor, cause):
    assert_peer(event, actor, cause)
    assert_mentions(event.detail, actor)


def close_with_data_unread(ours, theirs):
    ours.send(b"request")
    theirs.recv(1)
    theirs.close()
    with failing_with("ECONNRESET"):
        ours.recv(1)


def through_nat(routed, ip=4):
    """A connection that has all four of its addresses and ports changed."""
    routed.publish(ip)
    routed.masquerade()
    return connected(routed.client, WAN[ip], PUBLISHED, routed.server.listen(BEYOND[ip], PORT))


@both_versions
def test_the_server_closes_with_data_unread(world, ip):
    close_with_data_unread(*world.pair(ip))
    assert world.far.counter("TcpExtTCPAbortOnClose") == 1
    assert_blames(world.find("close", role="client"), world.server, "unread_data")
    assert_has(world.find("close", role="server"), cause="unread_data", peer_pid=world.client.pid)


@both_versions_natively
def test_the_server_closes_over_a_queued_connection(world, ip):
    listener = world.server.listen(SERVER[ip], PORT)
    ours = world.client.connect(SERVER[ip], PORT)
    eventually(lambda: world.far.counter("TcpPassiveOpens"))
    listener.close()
    with failing_with("ECONNRESET"):
        ours.recv(1)
    assert_blames(world.find("close", role="client"), world.server, "never_accepted")
    assert_has(world.find("close", cause="never_accepted"), peer_pid=world.client.pid)


def test_the_client_aborts(world):
    ours, theirs = world.pair(4, [NO_LINGER])
    ours.close()
    with failing_with("ECONNRESET"):
        theirs.recv(1)
    assert_blames(world.find("close", role="server"), world.client, "linger_abort")
    assert_has(world.find("close", role="client"), cause="linger_abort", peer_pid=world.server.pid)


def test_the_client_writes_after_the_server_has_closed(world):
    ours, theirs = world.pair()
    close_alone(theirs)
    ours.send(b"too late")
    eventually(lambda: world.near.counter("TcpEstabResets"))
    close = world.find("close", role="client")
    assert_has(close, cause="data_after_close", peer_pid=world.server.pid, peer_comm="server")
    assert_mentions(close.detail, world.server)


@once
@both_versions_natively
def test_a_time_out_names_the_server_and_the_drop(world, ip):
    ours, _theirs = world.pair(ip, [(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 500)])
    world.far.firewall("input", f"tcp dport {PORT} counter drop")
    ours.send(b"never acknowledged")
    with failing_with("ETIMEDOUT"):
        ours.recv(1)
    assert world.far.nft_count()
    close = world.find("close", role="client")
    assert_peer(close, world.server, None)
    assert_has(close, drop_reason=given("NETFILTER_DROP"), drop_netns=world.far.inode)
    assert_has(close, drop_hook="input", drop_device="veth1")
    assert_mentions(close.rule, "filter_input", f"tcp dport {PORT}")


@once
@pytest.mark.native
def test_each_of_two_clients_is_told_of_its_own_server(world):
    other = world.actor(world.far, "other")
    first = world.pair()
    ours, theirs = connected(world.client, SERVER[4], 8080, other.listen(SERVER[4], 8080))
    theirs.setsockopt(*NO_LINGER)
    theirs.close()
    close_with_data_unread(*first)
    with failing_with("ECONNRESET"):
        ours.recv(1)
    assert_blames(world.find("close", rport=PORT), world.server, "unread_data")
    assert_blames(world.find("close", rport=8080), other, "linger_abort")


def test_a_reject_names_the_client(world):
    with failing_with("ECONNREFUSED"):
        world.client.connect(SERVER[4], PORT)
    reject = world.find("reject")
    assert_has(reject, peer_pid=world.client.pid, peer_comm="client", peer_netns=world.near.inode)
    assert_has(world.find("connect"), peer_pid=None)


@both_versions_natively
def test_through_nat(routed, ip):
    close_with_data_unread(*through_nat(routed, ip))
    assert_blames(routed.find("close", role="client"), routed.server, "unread_data")
    assert_has(routed.find("close", role="server"), peer_pid=routed.client.pid)


@once
@pytest.mark.parametrize(
    "name", ["netns", *(pytest.param(n, marks=pytest.mark.native) for n in ("pid", "comm"))]
)
def test_a_filter_hides_the_server(untraced, watch, name):
    of_the_client = {"netns": untraced.near.inode, "pid": untraced.client.pid, "comm": "client"}
    watch(**{name: of_the_client[name]})
    close_with_data_unread(*through_nat(untraced))
    assert_blames(untraced.find("close"), untraced.server, "unread_data")
    untraced.expect(["connect", "close ECONNRESET peer_reset"])


@once
@pytest.mark.native
def test_a_filter_on_the_local_port_hides_the_client(untraced, watch):
    watch(lport=PORT)
    ours, theirs = untraced.pair()
    close_with_data_unread(theirs, ours)
    assert_blames(untraced.find("close", ok=False), untraced.client, "unread_data")
    untraced.expect(server=["accept", "close ECONNRESET peer_reset"])


@once
@pytest.mark.native
def test_a_filter_hides_the_client_of_a_reject(untraced, watch):
    watch(netns=untraced.far.inode)
    untraced.masquerade()
    with failing_with("ECONNREFUSED"):
        untraced.client.connect(BEYOND[4], PORT)
    (reject,) = untraced.expect(server=["reject no_listener"])
    assert_has(reject, peer_pid=untraced.client.pid, peer_netns=untraced.near.inode)


@pytest.mark.native
@pytest.mark.parametrize("hidden", [False, True], ids=["shown", "hidden"])
def test_sockets_older_than_the_tracer(untraced, watch, hidden):
    ours, theirs = through_nat(untraced)
    watch(netns=[untraced.near.inode] if hidden else untraced.inodes)
    close_with_data_unread(ours, theirs)
    close = untraced.find("close", role="client")
    assert_has(close, duration_ns=None)
    assert_blames(close, untraced.server, "unread_data")


@both_versions_natively
def test_only_a_reset_from_another_machine_sends_the_user_there(world, ip):
    with Peer(world.near, ip) as peer:
        world.client.begin(actors.connect, PEER[ip], PORT)
        peer.await_syn()
        peer.accept()
        ours = world.client.result()
        peer.abort()
        with failing_with("ECONNRESET"):
            ours.recv(1)
        close = world.find("close")
    assert_has(close, cause="peer_reset", peer_pid=None, peer_netns=None, peer_cause=None)
    assert f"run `cmtrace --port {PORT}` on {PEER[ip]}" in close.detail
