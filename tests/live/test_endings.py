"""An established connection ends, well or badly."""

import ctypes
import os
import socket
import time

from tests.live.traffic import closing, exchange
from tests.live.world import (
    NO_LINGER,
    PORT,
    SERVER,
    assert_has,
    both_versions,
    close_alone,
    eventually,
    failing_with,
    once,
    only,
)


def cut_off(world):
    world.far.firewall("input", "meta l4proto tcp drop")


@both_versions
def test_an_orderly_close(world, ip):
    client, server = world.pair(ip)
    client.send(bytes(101))
    assert len(server.recv(200)) == 101
    server.send(bytes(13))
    client.recv(200)
    client.close()
    assert server.recv(1) == b""
    server.close()
    ours, theirs = (closing(world, "", "")[role] for role in ("client", "server"))
    assert (ours.ok, ours.closed_by, ours.bytes_sent, ours.bytes_received) == (1, "local", 101, 13)
    assert (theirs.closed_by, theirs.bytes_sent, theirs.bytes_received) == ("remote", 13, 101)
    assert ours.duration_ns > 0 and ours.rtt_ns > 0 and ours.unacked_bytes == 0


@both_versions
def test_unread_data_and_peer_reset(world, ip):
    client, server = world.pair(ip)
    client.send(bytes(101))
    server.recv(1, socket.MSG_PEEK)
    server.close()
    with failing_with("ECONNRESET"):
        client.recv(1)
    assert "101 bytes" in closing(world, "ECONNRESET peer_reset", "unread_data")["server"].detail
    assert world.far.counter("TcpExtTCPAbortOnClose") == 1
    resets = [event for event in world.events() if event.event == "message"]
    assert sorted((event.role, event.message, event.direction) for event in resets) == [
        ("client", "RST", "received"),
        ("server", "RST", "sent"),
    ]


@both_versions
def test_linger_abort(world, ip):
    client, server = world.pair(ip, [NO_LINGER])
    client.close()
    with failing_with("ECONNRESET"):
        server.recv(1)
    closing(world, "linger_abort", "ECONNRESET peer_reset")


def test_a_reset_after_a_silence_says_how_long(world):
    client, server = world.pair(4, [NO_LINGER])
    time.sleep(1.2)
    client.close()
    with failing_with("ECONNRESET"):
        server.recv(1)
    event = closing(world, "linger_abort", "ECONNRESET peer_reset")["server"]
    assert event.idle_ns >= 1.1e9 and "s of silence" in event.detail


@both_versions
def test_never_accepted(world, ip, variant):
    listener = world.server.listen(SERVER[ip], PORT)
    client = world.client.connect(SERVER[ip], PORT)
    eventually(lambda: world.far.counter("TcpPassiveOpens"))
    listener.close()
    with failing_with("ECONNRESET"):
        client.recv(1)
    events = world.expect(
        ["connect", "close ECONNRESET peer_reset"],
        ["accept"] * (variant == "tracepoint") + ["close never_accepted"],
    )
    assert only(events, "close", role="server").pid == world.server.pid


@both_versions
def test_data_after_close(world, ip):
    client, server = world.pair(ip)
    close_alone(server)
    assert client.recv(1) == b""
    client.send(b"too late")
    eventually(lambda: world.near.counter("TcpEstabResets"))
    with failing_with("EPIPE"):
        client.send(b"again")
    closing(world, "EPIPE data_after_close", "")


@both_versions
def test_keepalive_timeout(world, ip):
    names = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
    client, _ = world.pair(ip, [(socket.IPPROTO_TCP, name, 1) for name in names])
    cut_off(world)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with failing_with("ETIMEDOUT"):
        client.recv(1)
    closing(world, "ETIMEDOUT keepalive_timeout", None)


@both_versions
def test_retransmit_timeout(world, ip):
    client, _ = world.pair(ip, [(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 900)])
    cut_off(world)
    client.send(bytes(101))
    with failing_with("ETIMEDOUT"):
        client.recv(1)
    event = closing(world, "ETIMEDOUT retransmit_timeout", None)["client"]
    assert (event.unacked_bytes, event.retransmits) == (101, world.near.counter("TcpRetransSegs"))


@both_versions
def test_destroyed(world, ip):
    client, _ = world.pair(ip)
    world.near.run("ss", "-K", "-t", f"dport = :{PORT}")
    with failing_with("ECONNABORTED"):
        client.recv(1)
    ends = closing(world, "ECONNABORTED destroyed", "ECONNRESET peer_reset")
    assert ends["client"].pid == world.client.pid


def disconnect(connection):
    return ctypes.CDLL(None).connect(connection.fileno(), bytes(16), 16)


def test_local_abort(world):
    client, server = world.pair()
    assert world.client.call(disconnect, client) == 0
    with failing_with("ECONNRESET"):
        server.recv(1)
    closing(world, "local_abort", "ECONNRESET peer_reset")


@once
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
