"""Failures that need nobody are marked so at both ends, and their look-alikes are not."""

import errno
import socket
import time
from contextlib import suppress

import pytest

from tests.live import traffic
from tests.live.actors import connect
from tests.live.peer import HERE, PEER, Peer
from tests.live.traffic import ANSWER, REQUEST, ask, exchange
from tests.live.world import (
    NO_LINGER,
    PORT,
    SERVER,
    both_versions_natively,
    close_alone,
    eventually,
    failing_with,
    once,
    wait_until_blocked,
)

pytestmark = once
SECOND_ADDRESS = "192.0.2.3"
AT_ONCE_S = 0.1
CLOSE_NOTIFY = bytes(24)


def abort(end):
    end.setsockopt(*NO_LINGER)
    end.close()


def marks(world, kinds=("close", "close")):
    """Of the client's failure, and of the server's."""
    ends = zip(kinds, ("client", "server"), strict=True)
    return [world.find(kind, role=role, ok=False).harmless for kind, role in ends]


def shake_hands_as_tls_does(client, server):
    for _ in range(2):
        ask(client, server, bytes(300))
        ask(server, client, bytes(700))


@both_versions_natively
def test_a_health_check_ends_with_a_reset(world, ip):
    client, server = world.pair(ip)
    exchange(client, server)
    abort(client)
    with failing_with("ECONNRESET"):
        server.recv(1)
    assert marks(world) == ["deliberate_reset"] * 2


def a_check_sends_nothing(client, server):
    abort(client)


def tls_leaves_the_goodbye_unread(client, server):
    shake_hands_as_tls_does(client, server)
    server.sendall(CLOSE_NOTIFY)
    client.recv(1, socket.MSG_PEEK)
    client.close()


def a_server_resets_an_idle_connection(client, server):
    exchange(client, server)
    abort(server)


def a_client_aborts_its_request(client, server):
    ask(client, server)
    abort(client)


def a_client_aborts_its_second_request(client, server):
    exchange(client, server)
    time.sleep(0.02)  # so that the kernel's ticks show the order
    ask(client, server)
    abort(client)


def a_server_aborts_a_request(client, server):
    ask(client, server)
    abort(server)


def a_server_aborts_an_upload(client, server):
    client.sendall(REQUEST)
    server.recv(1)
    abort(server)


def a_client_leaves_its_answer_unread(client, server):
    shake_hands_as_tls_does(client, server)
    server.sendall(ANSWER)
    client.recv(1, socket.MSG_PEEK)
    client.close()


def a_plain_answer_has_the_size_of_a_goodbye(client, server):
    ask(client, server)
    server.sendall(CLOSE_NOTIFY)
    client.recv(1, socket.MSG_PEEK)
    client.close()


def a_server_aborts_with_data_unsent(client, server):
    ask(client, server)
    server.actor.call(traffic.write_until_timed_out, server)
    abort(server)


ENDINGS = {
    a_check_sends_nothing: "deliberate_reset",
    tls_leaves_the_goodbye_unread: "deliberate_reset",
    a_server_resets_an_idle_connection: "deliberate_reset",
    a_client_aborts_its_request: None,
    a_client_aborts_its_second_request: None,
    a_server_aborts_a_request: None,
    a_server_aborts_an_upload: None,
    a_client_leaves_its_answer_unread: None,
    a_plain_answer_has_the_size_of_a_goodbye: None,
    a_server_aborts_with_data_unsent: None,
}


@pytest.mark.native
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_reset(world, ending):
    ending(*world.pair())
    assert world.near.counter("TcpOutRsts") + world.far.counter("TcpOutRsts")
    assert marks(world) == [ENDINGS[ending]] * 2


def mirror_each_other(client, server):
    for _ in range(3):
        ask(client, server, bytes(108))
        ask(server, client, bytes(108))


@pytest.mark.native
@pytest.mark.parametrize("closes_first", [False, True])
@pytest.mark.parametrize(
    ("talk", "last_words", "mark"),
    [
        (mirror_each_other, b"done\0", "deliberate_reset"),
        (mirror_each_other, b"one more thing", None),
        (shake_hands_as_tls_does, b"+OK\r\n", None),
    ],
)
def test_both_ends_have_the_last_word_as_perftests_do(world, talk, last_words, mark, closes_first):
    client, server = world.pair()
    talk(client, server)
    server.sendall(last_words)
    client.recv(1, socket.MSG_PEEK)
    if closes_first:
        close_alone(server)
        client.sendall(last_words)
        assert world.find("close", role="client", cause="data_after_close").harmless == mark
    else:
        client.sendall(last_words)
        server.recv(1, socket.MSG_PEEK)
        server.close()
        assert marks(world) == [mark] * 2


@pytest.mark.native
def test_a_client_that_still_reads_has_lost_the_rest_of_its_answer(world):
    client, server = world.pair()
    exchange(client, server)
    world.client.begin(traffic.read, client, 1)
    wait_until_blocked(world.client.pid, ("wait_woken", "sk_wait_data"))
    abort(server)
    with failing_with("ECONNRESET"):
        world.client.result()
    assert world.find("close", role="client").harmless is None


@pytest.mark.native
def test_a_pool_closes_what_its_server_has_long_forgotten(world):
    world.far.sysctl("ipv4/tcp_max_tw_buckets", 0)
    client, server = world.pair()
    exchange(client, server)
    close_alone(server)
    client.close()
    assert world.find("close", role="client", cause="peer_reset").harmless == "deliberate_reset"
    assert world.far.counter("TcpOutRsts") == 1


@pytest.mark.native
def test_a_check_from_another_host(world):
    with Peer(world.near, 4) as peer:
        listener = world.client.listen(HERE[4], PORT)
        peer.connect(PORT)
        connection = listener.take()
        peer.abort()
        with failing_with("ECONNRESET"):
            connection.recv(1)
    assert world.find("close", ok=False).harmless == "deliberate_reset"


@pytest.mark.native
def test_but_not_a_reset_from_a_server_there(world):
    with Peer(world.near, 4) as peer:
        client = world.client.start_connect(PEER[4], PORT)
        peer.await_syn()
        peer.accept()
        peer.abort()
        assert world.find("close", cause="peer_reset").harmless is None
    assert client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNRESET


def knock(address, port):
    with connect(address, port) as connection:
        connection.recv(1, socket.MSG_PEEK)


def greet(listener):
    with listener.accept()[0] as connection, suppress(ConnectionResetError):
        connection.sendall(b"SSH-2.0-OpenSSH_9.2\r\n")
        connection.recv(1)


@pytest.mark.native
def test_a_probe_leaves_a_greeting_unread(world):
    world.server.begin(greet, world.server.listen(SERVER[4], PORT))
    world.client.call(knock, SERVER[4], PORT)
    world.server.result()
    assert marks(world) == ["probe"] * 2


@pytest.mark.native
def test_a_bind_asks_whether_there_is_ipv6(world):
    world.near.sysctl("ipv6/conf/lo/disable_ipv6", 1)
    for port in (0, PORT):
        with failing_with("EADDRNOTAVAIL"):
            world.client.socket(socket.AF_INET6).bind(("::1", port))
    assert world.find("listen", lport=None).harmless == "probe"
    assert world.find("listen", lport=PORT).harmless is None


def try_each(addresses, pause_s=0, timeout_s=None, port=PORT):
    """Gives the one that it reached."""
    for address in addresses:
        with suppress(OSError), connect(address, port, timeout=timeout_s):
            return address
        time.sleep(pause_s)
    return None


def time_a_fallback():
    began = time.monotonic()
    assert try_each([SERVER[6], SERVER[4]]) == SERVER[4]
    took = time.monotonic() - began
    time.sleep(AT_ONCE_S)  # so that no reject is folded
    return took


def race(loser, winner):
    """As Happy Eyeballs does."""
    with socket.socket(socket.AF_INET6) as first:
        first.setblocking(False)
        first.connect_ex((loser, PORT))
        time.sleep(0.2)
        connect(winner, PORT).close()


def test_a_client_falls_back_to_ipv4(world):
    world.server.listen(SERVER[4], PORT)
    eventually(lambda: world.client.call(time_a_fallback) < AT_ONCE_S)  # a guest can be slower
    last = {event.event: event for event in world.outcomes() if not event.ok}
    assert [last[kind].harmless for kind in ("connect", "reject")] == ["fallback"] * 2


@pytest.mark.native
def test_it_has_no_route_for_ipv6_or_a_second_address(world):
    world.far.ip(f"address add {SECOND_ADDRESS}/24 dev veth1")
    world.server.listen(SECOND_ADDRESS, PORT)
    assert world.client.call(try_each, ["2001:db8:9::1", SERVER[4], SECOND_ADDRESS])
    for cause in ("no_route", "no_listener"):
        assert world.find("connect", cause=cause).harmless == "fallback"


@pytest.mark.native
def test_the_loser_of_a_race_is_given_up(world):
    world.server.listen(SERVER[4], PORT)
    world.far.firewall("input", "meta nfproto ipv6 meta l4proto tcp drop")
    world.client.call(race, SERVER[6], SERVER[4])
    assert marks(world, ("connect", "reject")) == ["fallback"] * 2


@pytest.mark.native
def test_a_fallback_that_costs_time_is_a_problem(world):
    world.server.listen(SERVER[4], PORT)
    world.far.firewall("input", "meta nfproto ipv6 meta l4proto tcp drop")
    assert world.client.call(try_each, [SERVER[6], SERVER[4]], 0, 0.7)
    assert marks(world, ("connect", "reject")) == [None] * 2


@pytest.mark.native
@pytest.mark.parametrize("how_not", ["later", "never", "by another process"])
def test_so_is_a_port_that_is_reached(world, how_not):
    if how_not != "never":
        world.server.listen(SERVER[4], PORT)
    if how_not == "by another process":
        other = world.actor(world.near, "other")
        world.client.call(try_each, [SERVER[6]])
        other.call(try_each, [SERVER[4]])
    else:
        world.client.call(try_each, [SERVER[6], SERVER[4]], 0.2 * (how_not == "later"))
    assert marks(world, ("connect", "reject")) == [None] * 2


@pytest.mark.native
def test_and_one_dead_server_among_several(world):
    world.far.ip(f"address add {SECOND_ADDRESS}/24 dev veth1")
    world.server.listen(SECOND_ADDRESS, PORT)
    for first in (SECOND_ADDRESS, SERVER[4]):
        assert world.client.call(try_each, [first, SECOND_ADDRESS])
    assert marks(world, ("connect", "reject")) == [None] * 2
