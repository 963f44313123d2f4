"""An open connection makes no progress: each stall and its cause, against what `ss` says."""

import socket
import time

import pytest

from cmtrace.events import NS_PER_S
from tests.features import given
from tests.live import traffic
from tests.live.actors import Namespace
from tests.live.networks import PUBLISHED, WAN, connected
from tests.live.peer import PEER, Peer
from tests.live.traffic import SMALL_BUFFER, ask, exchange, read, write_until_timed_out
from tests.live.world import (
    BEYOND,
    PORT,
    assert_has,
    assert_mentions,
    both_versions_natively,
    eventually,
    failing_with,
    once,
)

pytestmark = once
STALL_NS = 3 * NS_PER_S
DROP = "meta l4proto tcp counter drop"


def troubles(world):
    return [event for event in world.outcomes() if event.cause or not event.ok]


def age_quickly(namespace):
    """From about 6 s into a stall, the kernel forgets the socket's route after each retransmission.
    This makes it do so within a second."""
    namespace.sysctl("ipv4/tcp_retries1", 0)


@both_versions_natively
def test_the_server_starts_to_drop_everything(world, ip):
    age_quickly(world.near)
    client, server = world.pair(ip)
    exchange(client, server)
    world.far.firewall("input", DROP)
    client.send(bytes(101))
    stall = world.find("stall", ok=False)
    assert_has(stall, cause="firewall_drop", pid=world.client.pid, peer_pid=world.server.pid)
    assert_has(stall, state="ESTABLISHED", drop_netns=world.far.inode, drop_hook="input")
    assert stall.unacked_bytes == world.near.ss()[client.port, PORT]["send_q"] == 101
    assert stall.stalled_ns >= STALL_NS and 0 < stall.retransmits <= world.far.nft_count()
    assert_mentions(stall.rule, "drop")

    world.far.run("nft", "flush ruleset")
    assert world.server.call(read, server, 101) == 101
    recovery = world.find("stall", ok=True)
    assert_has(recovery, conn=stall.conn, cause=None, unacked_bytes=0)
    assert recovery.stalled_ns > stall.stalled_ns and troubles(world) == [stall]


@pytest.mark.native
@pytest.mark.parametrize("hook", ["output", "input"])
def test_the_sender_drops_its_own_data_or_the_acks(world, hook):
    client, server = world.pair()
    exchange(client, server)
    world.near.firewall(hook, DROP)
    client.send(bytes(101))
    stall = world.find("stall", role="client")
    assert_has(stall, cause="firewall_drop", drop_netns=world.near.inode, drop_hook=hook)
    assert stall.unacked_bytes + stall.unsent_bytes == world.near.ss()[client.port, PORT]["send_q"]


@both_versions_natively
def test_its_route_goes_away(routed, ip):
    client, server = routed.pair(ip)
    exchange(client, server)
    routed.near.run("ip", f"-{ip}", "route", "delete", "default")
    client.send(bytes(101))
    assert_has(routed.find("stall"), cause="no_route", unsent_bytes=101)
    assert routed.near.counter("IpOutNoRoutes" if ip == 4 else "Ip6OutNoRoutes")


@both_versions_natively
def test_its_route_goes_away_with_data_in_flight(routed, ip):
    client, server = routed.pair(ip)
    exchange(client, server)
    routed.far.firewall("input", DROP)
    client.send(bytes(101))
    routed.near.run("ip", f"-{ip}", "route", "delete", "default")
    assert_has(routed.find("stall"), cause="no_route", unacked_bytes=101)


def test_a_routers_queue_drops_everything(routed):
    client, server = routed.pair()
    exchange(client, server)
    routed.router.run("tc", "qdisc", "add", "dev", "lan0", "root", "pfifo", "limit", "0")
    client.send(bytes(101))
    stall = routed.find("stall")
    assert_has(stall, cause="kernel_drop", drop_netns=routed.router.inode, drop_device="lan0")
    assert "dropped 0" not in routed.router.run("tc", "-s", "qdisc", "show", "dev", "lan0")


@both_versions_natively
def test_another_host_falls_silent(world, ip):
    age_quickly(world.near)
    with Peer(world.near, ip) as peer:
        client = world.client.start_connect(PEER[ip], PORT)
        peer.await_syn()
        peer.accept()
        world.find("connect")
        client.send(bytes(3000))
        stall = world.find("stall")
        assert_has(stall, cause="no_ack", drop_reason=None, peer_netns=None, unacked_bytes=3000)
        assert_mentions(stall.detail, PEER[ip], "MTU")
        client.close()
        assert_has(world.find("close"), ok=False, cause="no_ack", errno=None)


@both_versions_natively
def test_the_client_stops_reading(world, ip):
    client, server = world.pair(ip, [SMALL_BUFFER])
    written = world.server.call(write_until_timed_out, server)
    sender, reader = world.find("stall", role="server"), world.find("stall", role="client")
    assert_has(sender, cause="zero_window", peer_pid=world.client.pid, peer_cause="not_reading")
    assert_mentions(sender.detail, world.client, "not reading")
    assert_has(reader, cause="not_reading", pid=world.client.pid, peer_pid=world.server.pid)
    assert reader.peer_cause == "zero_window"
    assert reader.unread_bytes == world.near.ss()[client.port, PORT]["recv_q"]
    assert reader.unread_bytes + sender.unsent_bytes + sender.unacked_bytes == written

    assert world.client.call(read, client, written) == written
    client.close()
    server.close()
    world.expect(
        ["connect", "stall not_reading", "stall", "close"],
        ["accept", "stall zero_window", "stall", "close"],
    )


def test_a_write_times_out_and_the_server_closes(world):
    client, server = world.pair(4, [SMALL_BUFFER])
    written = world.server.call(write_until_timed_out, server, traffic.TIME_OUT_S + 0.5)
    server.close()
    close = world.find("close", role="server")
    assert_has(close, ok=False, cause="zero_window", errno=None, closed_by="local")
    assert_mentions(close.detail, world.client, "application gave up")
    # The kernel goes on sending, and the socket's real end is no second close.
    assert world.client.call(read, client, written + 1) == written
    client.close()
    eventually(lambda: (PORT, close.rport) not in world.far.ss("exclude", "time-wait"))
    assert [e for e in world.outcomes() if (e.event, e.role) == ("close", "server")] == [close]


def test_the_user_timeout_ends_a_shut_window(world):
    _, server = world.pair(4, [SMALL_BUFFER])
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000)
    with failing_with("ETIMEDOUT"):
        server.sendall(bytes(16 << 20))
    close = world.find("close", role="server")
    assert_has(close, cause="zero_window", errno="ETIMEDOUT", peer_pid=world.client.pid)
    assert_mentions(close.detail, world.client, "kernel gave up")


def narrow_link(routed):
    """The server's large packets do not fit the link to the client, and it is not told."""
    routed.router.ip("link set wan0 mtu 1400")
    too_big = (
        "icmp type destination-unreachable counter drop; icmpv6 type packet-too-big counter drop"
    )
    routed.router.firewall("output", too_big)


@both_versions_natively
def test_an_mtu_black_hole(routed, ip):
    narrow_link(routed)
    age_quickly(routed.far)
    client, server = routed.pair(ip)
    ask(client, server)
    server.send(bytes(3500))
    for role in ("server", "client"):
        stall = routed.find("stall", role=role)
        assert_has(stall, cause="mtu_black_hole", drop_netns=routed.router.inode)
        assert_mentions(stall.detail, "short tail", "PKT_TOO_BIG")
        assert "suspected" not in stall.detail
    assert routed.router.nft_count() and routed.far.ss()[PORT, client.port]["send_q"] == 3500


@pytest.mark.native
@pytest.mark.parametrize("traced", ["near", "far"])
def test_a_black_hole_from_one_end(untraced, watch, traced):
    narrow_link(untraced)
    watch(netns=getattr(untraced, traced).inode, stall="1s")
    client, server = untraced.pair()
    ask(client, server)
    server.send(bytes(3500))
    assert_mentions(
        untraced.find("stall", cause="mtu_black_hole").detail, "suspected", "short tail"
    )
    untraced.client.call(traffic.read_until_timed_out, client, 0.1)
    client.close()
    server.close()
    assert_has(untraced.find("close", ok=False), cause="mtu_black_hole")


@pytest.mark.native
def test_a_black_hole_that_lets_no_tail_through(routed):
    narrow_link(routed)
    client, server = routed.pair()
    ask(client, server)
    routed.server.call(write_until_timed_out, server)
    assert_has(
        routed.find("stall"),
        role="server",
        cause="mtu_black_hole",
        drop_reason=given("PKT_TOO_BIG"),
    )


@pytest.mark.native
def test_a_stall_that_is_older_than_the_tracer_and_behind_nat(untraced, watch):
    untraced.publish(4)
    untraced.masquerade()
    listener = untraced.server.listen(BEYOND[4], PORT)
    _, server = connected(untraced.client, WAN[4], PUBLISHED, listener, [SMALL_BUFFER])
    untraced.server.call(write_until_timed_out, server, 1)
    watch(pid=untraced.server.pid, stall="1s")
    stall = untraced.find("stall")
    assert_has(stall, cause="zero_window", pid=untraced.server.pid, peer_pid=untraced.client.pid)
    assert stall.stalled_ns >= NS_PER_S and untraced.outcomes() == [stall]


@pytest.mark.native
def test_a_leak_that_is_older_than_the_tracer(untraced, watch):
    listener = untraced.server.listen(BEYOND[4], PORT)
    traffic.leak(untraced, BEYOND[4], PORT, 40, listener)
    time.sleep(0.5)
    watch(stall="500ms")
    stalls = untraced.expect(server=["stall close_wait"] * 40)
    for stall in stalls:
        assert_has(stall, state="CLOSE_WAIT", pid=untraced.server.pid)
        assert_mentions(stall.detail, "40 connections", "oldest")
    untraced.server.kill()
    untraced.expect(server=["stall close_wait", "close close_wait"] * 40)


def test_a_leak(world):
    listener = world.server.listen("0.0.0.0", PORT)
    traffic.leak(world, "192.0.2.2", PORT, 6, listener)
    stall = world.find("stall", cause="close_wait")
    assert world.far.ss()[PORT, stall.rport]["state"] == "CLOSE-WAIT"


@pytest.mark.native
def test_a_namespace_with_its_own_table_of_sockets(untraced, watch):
    untraced.near.sysctl("ipv4/tcp_child_ehash_entries", 1024)
    own = untraced.near.inside(Namespace)
    untraced.namespaces += (own,)
    untraced.inodes.append(own.inode)
    own.ip("link set lo up")
    assert own.run("cat", "/proc/sys/net/ipv4/tcp_ehash_entries") == "1024\n"
    actor = untraced.actor(own, "apart")
    client, _ = connected(actor, "127.0.0.1", PORT, actor.listen("127.0.0.1", PORT))
    actor.call(write_until_timed_out, client)
    watch(stall="200ms")
    assert_has(untraced.find("stall", role="client"), cause="zero_window", netns=own.inode)


@pytest.mark.native
def test_what_only_looks_stalled(untraced, watch):
    watch(stall="500ms")
    listener = untraced.server.listen(BEYOND[4], PORT)

    def pair(*options):
        return connected(untraced.client, BEYOND[4], PORT, listener, options)

    exchange(*pair())  # idle
    pair()[1].send(b"a greeting that nobody reads")
    half_closed, at_work = pair()
    ask(half_closed, at_work)
    half_closed.shutdown(socket.SHUT_WR)
    for _ in range(10):  # a pool that has yet to notice the server's time-out
        client, server = pair()
        exchange(client, server)
        server.close()
    slow, sender = pair(SMALL_BUFFER)
    untraced.server.begin(write_until_timed_out, sender, 5)
    for _ in range(20):
        untraced.client.call(read, slow, 1 << 16)
        time.sleep(0.1)
        assert troubles(untraced) == []
