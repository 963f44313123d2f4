"""Closes that are orderly to the kernel: those that are failures, and their healthy look-alikes."""

import os
import signal
import socket
import time

import pytest

from cmtrace.events import NS_PER_S
from tests.live import containers, traffic
from tests.live.peer import PEER, Peer
from tests.live.traffic import ANSWER, TIME_OUT_S, ask, exchange, read, read_until_timed_out
from tests.live.world import (
    NO_LINGER,
    PORT,
    assert_has,
    assert_mentions,
    both_versions_natively,
    eventually,
    once,
    only,
)

pytestmark = once


def closes(world, client, server):
    ends = ["connect", f"close {client}".strip()], ["accept", f"close {server}".strip()]
    events = world.expect(*ends)
    return only(events, "close", role="client"), only(events, "close", role="server")


def close_at_the_end(end):
    assert end.recv(1) == b""
    end.close()


@both_versions_natively
def test_the_server_closes_with_no_answer(world, ip):
    client, server = world.pair(ip)
    ask(client, server)
    server.close()
    close_at_the_end(client)
    ours, _ = closes(world, "unanswered", "")
    assert_has(ours, ok=False, errno=None, closed_by="remote", peer_pid=world.server.pid)
    assert_mentions(ours.detail, world.server, "no answer")


def answer_and_then_close(connection):
    """At once, as the kernel would otherwise have acknowledged the second request."""
    for _ in range(3):
        read(connection, len(traffic.REQUEST))
        connection.sendall(ANSWER)
    read(connection, len(traffic.REQUEST))
    connection.close()


@pytest.mark.native
def test_it_closes_a_connection_that_it_has_answered_before(world):
    client, server = world.pair()
    world.server.begin(answer_and_then_close, server)
    for _ in range(3):
        client.sendall(traffic.REQUEST)
        assert client.recv(100) == ANSWER
    client.sendall(traffic.REQUEST)
    world.server.result()
    close_at_the_end(client)
    closes(world, "unanswered", "")


@pytest.mark.native
@pytest.mark.parametrize("earlier", [0, 3], ids=["first", "later"])
@pytest.mark.parametrize("closer", ["local", "remote"])
def test_a_request_hangs(world, earlier, closer):
    client, server = world.pair()
    for _ in range(earlier):
        exchange(client, server)
    began_ns = time.monotonic_ns()
    ask(client, server)
    world.client.call(read_until_timed_out, client)
    if closer == "remote":
        server.close()
        assert client.recv(1) == b""
    client.close()
    waited_ns = time.monotonic_ns() - began_ns
    ours = world.find("close", role="client")
    assert_has(ours, ok=False, cause="unanswered", closed_by=closer)
    said_s = float(ours.detail.partition(" s ")[0].split()[-1])
    assert TIME_OUT_S - 0.02 <= said_s <= waited_ns / NS_PER_S + 0.02


@pytest.mark.native
@pytest.mark.parametrize("waits", [True, False], ids=["waits", "sleeps"])
def test_one_message_to_a_server_that_goes_on_reading(world, waits):
    client, server = world.pair()
    client.settimeout(TIME_OUT_S)
    ask(client, server)
    world.server.begin(close_at_the_end, server)
    world.client.begin(*((read_until_timed_out, client) if waits else (time.sleep, TIME_OUT_S)))
    while not world.client.has_result():
        world.events()  # the tracer polls only while it is read
    world.client.result()
    client.close()
    world.server.result()
    closes(world, "unanswered" * waits, "")


@pytest.mark.native
def test_a_proxy_gives_up_with_a_reset(world):
    client, server = world.pair(4, [NO_LINGER])
    ask(client, server)
    world.client.call(read_until_timed_out, client)
    client.close()
    assert_has(world.find("close", role="client"), cause="unanswered")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV], ids=lambda each: each.name)
def test_a_forked_worker_is_killed(world, number):
    client, server = world.pair()
    ask(client, server)
    worker = world.server.call(traffic.hand_to_worker, server)
    assert world.server.call(traffic.kill_worker, worker, number) == number
    close_at_the_end(client)
    ours, theirs = closes(world, "unanswered", "process_died")
    assert_has(theirs, ok=False, pid=worker, errno=None)
    assert_has(ours, peer_pid=worker, peer_cause="process_died")
    for end in (ours, theirs):
        assert_mentions(end.detail, worker, number.name)


def test_it_is_killed_before_it_has_read_the_request(world):
    client, server = world.pair()
    client.send(traffic.REQUEST)
    server.recv(1, socket.MSG_PEEK)
    world.server.kill(signal.SIGTERM)
    ours, _ = closes(world, "ECONNRESET peer_reset", "process_died")
    assert_has(ours, peer_pid=world.server.pid, peer_cause="process_died")
    assert_mentions(ours.detail, "SIGTERM")


@pytest.mark.native
def test_it_is_killed_during_its_answer_and_the_filters_hide_it(untraced, watch):
    watch(pid=untraced.client.pid)
    client, server = untraced.pair()
    exchange(client, server)
    untraced.server.kill()
    close_at_the_end(client)
    ours = only(untraced.expect(["connect", "close process_died"]), "close")
    assert_has(ours, pid=untraced.client.pid, peer_pid=untraced.server.pid)
    assert_has(ours, peer_cause="process_died")


@pytest.mark.native
def test_an_idle_connection_loses_nothing_by_its_servers_death(untraced, watch):
    watch(stall="200ms")
    client, server = untraced.pair()
    exchange(client, server)
    time.sleep(0.3)
    untraced.server.kill()
    close_at_the_end(client)
    closes(untraced, "", "process_died")


def use_up_memory():
    return len(b"x" * (1 << 30))


@pytest.mark.guest_only
def test_the_oom_killer(world):
    client, server = world.pair()
    ask(client, server)
    with containers.memory_limit(world.server.pid, 8 << 20) as kills:
        world.server.begin(use_up_memory)
        close_at_the_end(client)
        assert kills() == 1
        world.server.kill()
    for end in closes(world, "unanswered", "process_died"):
        assert_mentions(end.detail, world.server, "OOM killer")


def lose_every_second_packet(world):
    traffic.one_packet_at_a_time(world.far, "veth1")
    world.near.firewall("input", "meta length > 1000 numgen inc mod 2 0 counter drop")


@both_versions_natively
def test_every_second_packet_of_a_download_is_lost(world, ip):
    lose_every_second_packet(world)
    client, server = world.pair(ip)
    ask(client, server)
    traffic.transfer(server, client, 40_000)
    server.close()
    close_at_the_end(client)
    theirs = world.find("close", role="server")
    assert_has(
        theirs, ok=True, cause="packet_loss", retransmits=world.far.counter("TcpRetransSegs")
    )
    assert theirs.retransmits >= world.near.nft_count() > 10
    assert_mentions(theirs.detail, theirs.retransmits)
    assert "%" in theirs.detail


@pytest.mark.native
def test_the_client_leaves_a_lossy_download(world):
    lose_every_second_packet(world)
    client, server = world.pair()
    ask(client, server)
    server.send(bytes(60_000))
    world.client.call(read, client, 30_000)
    world.far.firewall("output", "meta length > 1000 counter drop")
    client.setblocking(False)
    eventually(lambda: world.client.call(is_drained, client))
    client.close()
    world.far.run("nft", "flush ruleset")
    assert_has(world.find("close", role="server"), ok=False, cause="packet_loss")


def is_drained(connection):
    try:
        return not connection.recv(1 << 20)
    except BlockingIOError:
        return True


@pytest.mark.native
def test_problems_has_a_lossy_success(untraced, watch):
    watch(problems=True)
    traffic.one_packet_at_a_time(untraced.far, "eth0")
    untraced.router.firewall("forward", "meta length > 1000 numgen inc mod 5 0 drop")
    client, server = untraced.pair()
    traffic.transfer(server, client, 200_000)
    server.close()
    close_at_the_end(client)
    untraced.expect(server=["close packet_loss"])


def test_the_errno_of_a_close_is_that_of_the_next_call(world):
    client, server = world.pair()
    exchange(client, server)
    server.shutdown(socket.SHUT_WR)
    eventually(lambda: world.far.ss()[PORT, client.port]["state"] == "FIN-WAIT-2")
    server.close()
    assert client.send(b"again") == 5 and client.recv(1) == b""
    ours = world.find("close", role="client")
    pending = client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    assert_has(ours, cause="data_after_close", errno="EPIPE")
    assert os.strerror(pending) == "Broken pipe"


# Each of these is healthy, and leaves both ends closed.


def an_idle_pool_closes(client, server):
    exchange(client, server)
    time.sleep(TIME_OUT_S)
    client.close()
    close_at_the_end(server)


def the_server_closes_an_idle_connection(client, server):
    exchange(client, server)
    time.sleep(TIME_OUT_S)
    server.close()
    close_at_the_end(client)


def a_connection_is_never_used(client, server):
    client.actor.call(read_until_timed_out, client)
    client.close()
    close_at_the_end(server)


def stream(client, server):
    client.settimeout(5)
    for _ in range(10):
        ask(client, server, b"a line of a log\n")


def a_one_way_stream_rests_and_closes(client, server):
    stream(client, server)
    time.sleep(TIME_OUT_S)
    client.close()
    close_at_the_end(server)


def the_server_closes_a_one_way_stream(client, server):
    stream(client, server)
    server.close()
    close_at_the_end(client)


def one_message_is_sent_and_the_server_closes(client, server):
    ask(client, server)
    server.close()
    time.sleep(0.1)
    client.close()


def an_upload_is_confirmed_by_the_close(client, server):
    ask(client, server)
    client.shutdown(socket.SHUT_WR)
    time.sleep(TIME_OUT_S)
    close_at_the_end(server)
    close_at_the_end(client)


def a_long_poll_gets_its_answer(client, server):
    ask(client, server)
    time.sleep(TIME_OUT_S)
    ask(server, client, ANSWER)
    server.close()
    close_at_the_end(client)


def a_goodbye_is_followed_by_the_close(client, server):
    exchange(client, server)
    ask(client, server, b"X\0\0\0\4")
    client.close()
    close_at_the_end(server)


def a_goodbye_waits_for_the_servers_close(client, server):
    exchange(client, server)
    ask(client, server, b"QUIT\r\n")
    server.close()
    close_at_the_end(client)


def a_consumer_acknowledges_and_rests(client, server):
    for _ in range(3):
        ask(server, client)
        ask(client, server, b"ACK\n")
    client.actor.call(read_until_timed_out, client)
    client.close()
    time.sleep(0.1)
    close_at_the_end(server)


def a_writer_leaves_the_rest_to_the_kernel(client, server):
    client.setsockopt(*traffic.SMALL_BUFFER)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    server.sendall(bytes(200_000))
    time.sleep(TIME_OUT_S)
    server.close()
    assert client.actor.call(read, client, 200_001) == 200_000
    client.close()


def answer_corked(connection):
    for _ in range(2):
        read(connection, len(traffic.REQUEST))
        connection.sendall(ANSWER)
    read(connection, len(traffic.REQUEST))
    connection.send(ANSWER, socket.MSG_MORE)
    connection.close()


def the_last_answer_leaves_with_the_fin(client, server):
    server.actor.begin(answer_corked, server)
    for _ in range(3):
        client.sendall(traffic.REQUEST)
        assert client.recv(100) == ANSWER
    server.actor.result()
    close_at_the_end(client)


def the_server_exits(client, server):
    exchange(client, server)
    server.actor.begin(os._exit, 3)
    close_at_the_end(client)


HEALTHY = [
    an_idle_pool_closes,
    the_server_closes_an_idle_connection,
    a_connection_is_never_used,
    a_one_way_stream_rests_and_closes,
    the_server_closes_a_one_way_stream,
    one_message_is_sent_and_the_server_closes,
    an_upload_is_confirmed_by_the_close,
    a_long_poll_gets_its_answer,
    a_goodbye_is_followed_by_the_close,
    a_goodbye_waits_for_the_servers_close,
    a_consumer_acknowledges_and_rests,
    a_writer_leaves_the_rest_to_the_kernel,
    the_last_answer_leaves_with_the_fin,
    the_server_exits,
]


@pytest.mark.native
@pytest.mark.parametrize("habit", HEALTHY)
def test_a_healthy_close(world, habit):
    habit(*world.pair())
    assert all(end.ok for end in closes(world, "", ""))


def test_a_server_on_another_host_hangs(world):
    with Peer(world.near, 4) as peer:
        client = world.client.start_connect(PEER[4], PORT)
        peer.await_syn()
        peer.accept()
        world.find("connect")
        client.send(traffic.REQUEST)
        peer.acknowledge(len(traffic.REQUEST))
        world.client.call(read_until_timed_out, client)
        client.close()
        peer.acknowledge(len(traffic.REQUEST) + 1)
        assert_has(world.find("close"), cause="unanswered", peer_netns=None)
