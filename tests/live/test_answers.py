"""A request gets no answer; and the healthy closes that look like that."""

import os
import socket
import time

import pytest

from cmtrace.events import NS_PER_S
from tests.live import traffic
from tests.live.peer import PEER, Peer
from tests.live.traffic import (
    ANSWER,
    TIME_OUT_S,
    ask,
    close_at_the_end,
    closes,
    exchange,
    read,
    read_until_timed_out,
)
from tests.live.world import (
    NO_LINGER,
    PORT,
    assert_has,
    assert_mentions,
    both_versions_natively,
    once,
)

pytestmark = once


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
