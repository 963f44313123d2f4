"""Calls that fail at once, and connections made in unusual ways."""

import ctypes
import os
import resource
import select
import socket
import time

import pytest

from cmtrace.host.syscalls import libc
from tests.live import actors, uring
from tests.live.world import (
    BEYOND,
    CALL_HOOKS,
    PORT,
    SERVER,
    both_versions,
    failing_with,
    only,
    wait_until_blocked,
)

TCP_FASTOPEN_CONNECT = 30
with_call_hooks = pytest.mark.needs(*CALL_HOOKS)


@with_call_hooks
@both_versions
def test_no_route(world, ip):
    with failing_with("ENETUNREACH"):
        world.client.connect(BEYOND[ip], PORT)
    (event,) = world.expect(["connect ENETUNREACH no_route"])
    assert (event.pid, event.raddr, event.rport) == (world.client.pid, BEYOND[ip], PORT)
    assert event.lport is None


@both_versions
def test_ports_exhausted(world, ip, variant):
    world.near.sysctl("ipv4/ip_local_port_range", "40000 40003")
    listener = world.server.listen(SERVER[ip], PORT)
    for _ in range(4):
        world.client.connect(SERVER[ip], PORT)
        listener.take()
    with failing_with("EADDRNOTAVAIL"):
        world.client.connect(SERVER[ip], PORT)
    error = "" if variant == "tracepoint" else "EADDRNOTAVAIL "
    events = world.expect(["connect"] * 4 + [f"connect {error}ports_exhausted"], ["accept"] * 4)
    assert "40000-40003" in only(events, "connect", ok=False).detail


def disconnect(client):
    """connect() with AF_UNSPEC, which leaves ECONNRESET pending on the socket."""
    assert libc.connect(client.fileno(), bytes(16), 16) == 0


@with_call_hooks
@both_versions
def test_no_route_after_a_disconnect(world, ip):
    client, _ = world.pair(ip)
    world.client.call(disconnect, client)
    with failing_with("ENETUNREACH"):
        client.connect((BEYOND[ip], PORT))
    assert only(world.outcomes(), "connect", ok=False, errno="ENETUNREACH").cause == "no_route"


def test_ports_exhausted_after_a_disconnect(world):
    world.near.sysctl("ipv4/ip_local_port_range", "40000 40000")
    client, _ = world.pair()
    world.client.call(disconnect, client)
    world.client.connect(SERVER[4], PORT)
    with failing_with("EADDRNOTAVAIL"):
        client.connect((SERVER[4], PORT))
    assert only(world.outcomes(), "connect", ok=False).cause == "ports_exhausted"


@both_versions
def test_fast_open_that_is_closed_before_it_writes_made_no_attempt(world, ip):
    world.near.sysctl("ipv4/tcp_fastopen", 0x5)
    world.client.connect(SERVER[ip], PORT, [(socket.IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 1)]).close()
    assert world.near.counter("TcpOutSegs") == 0
    assert world.outcomes() == []


@with_call_hooks
@both_versions
def test_address_in_use_names_the_listener(world, ip):
    world.server.listen(SERVER[ip], PORT)
    second = world.actor(world.far, "second")
    with failing_with("EADDRINUSE"):
        second.listen(SERVER[ip], PORT)
    (event,) = world.expect(server=["listen EADDRINUSE address_in_use"])
    assert (event.pid, event.laddr, event.lport) == (second.pid, SERVER[ip], PORT)
    assert f"(server, pid {world.server.pid})" in event.detail


@with_call_hooks
def test_address_in_use_names_a_socket_that_is_only_bound(world):
    world.server.socket().bind(("0.0.0.0", PORT))
    with failing_with("EADDRINUSE"):
        world.actor(world.far, "second").listen(SERVER[4], PORT)
    (event,) = world.expect(server=["listen EADDRINUSE address_in_use"])
    assert f"bound socket (server, pid {world.server.pid})" in event.detail


@with_call_hooks
@both_versions
def test_address_unavailable(world, ip):
    with failing_with("EADDRNOTAVAIL"):
        world.server.listen(BEYOND[ip], PORT)
    world.expect(server=["listen EADDRNOTAVAIL address_unavailable"])


@with_call_hooks
@both_versions
def test_not_permitted(world, ip):
    world.server.call(os.setuid, 65534)
    with failing_with("EACCES"):
        world.server.listen(SERVER[ip], 80)
    assert world.expect(server=["listen EACCES not_permitted"])[0].uid == 65534


def accept_without_files(listener, times):
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    errors = []
    for _ in range(times):
        try:
            listener.accept()
        except OSError as error:
            errors.append(error.errno)
    return errors


@with_call_hooks
@both_versions
def test_a_loop_on_fd_limit_is_folded(world, ip):
    listener = world.server.listen(SERVER[ip], PORT)
    world.client.connect(SERVER[ip], PORT)
    began = time.monotonic()
    assert world.server.call(accept_without_files, listener, 1009) == [24] * 1009
    seconds = time.monotonic() - began
    events = world.expect(["connect"], ["accept EMFILE fd_limit"] * 1009)
    assert len(events) <= 1 + 11 * (seconds + 2)


def test_an_empty_queue_is_no_failure(world):
    listener = world.server.listen(SERVER[4], PORT)
    listener.setblocking(False)
    with failing_with("EAGAIN"):
        listener.take()
    world.client.connect(SERVER[4], PORT)
    listener.setblocking(True)
    listener.take()
    world.expect(["connect"], ["accept"])


def poll_with_connect(address, port):
    with socket.socket() as connection:
        connection.setblocking(False)
        connection.connect_ex((address, port))
        select.select([], [connection], [])
        return connection.connect_ex((address, port))


def test_asking_again_is_not_another_attempt(world):
    assert world.client.call(poll_with_connect, SERVER[4], PORT) == 111
    world.expect(["connect ECONNREFUSED no_listener"], ["reject no_listener"])


def test_a_socket_that_tries_again_gets_a_new_number(world):
    client = world.client.socket()
    with failing_with("ECONNREFUSED"):
        client.connect((SERVER[4], PORT))
    listener = world.server.listen(SERVER[4], PORT)
    client.connect((SERVER[4], PORT))
    listener.take()
    events = world.expect(
        ["connect ECONNREFUSED no_listener", "connect"], ["reject no_listener", "accept"]
    )
    assert len({event.conn for event in events if event.event == "connect"}) == 2


@with_call_hooks
def test_accept_has_the_worker_and_the_time_in_the_queue(world):
    listener = world.server.listen(SERVER[4], PORT)
    began = time.monotonic_ns()
    world.client.connect(SERVER[4], PORT)
    time.sleep(0.05)
    worker = world.server.call(accept_in_a_child, listener)
    took_ns = time.monotonic_ns() - began
    accept = only(world.outcomes(), "accept")
    assert accept.pid == worker != world.server.pid
    assert 50e6 <= accept.queue_ns <= took_ns


def accept_in_a_child(listener):
    if not (pid := os.fork()):
        listener.accept()
        os._exit(0)
    os.waitpid(pid, 0)
    return pid


def test_fast_open(world):
    world.near.sysctl("ipv4/tcp_fastopen", 0x5)
    world.far.sysctl("ipv4/tcp_fastopen", 0x602)
    listener = world.server.listen(SERVER[4], PORT)
    client = world.client.socket()
    client.sendto(b"hello", socket.MSG_FASTOPEN, (SERVER[4], PORT))
    server = listener.take()
    assert world.far.counter("TcpExtTCPFastOpenPassive") == 1
    server.recv(5)
    client.close()
    server.recv(1)
    server.close()
    events = world.expect(["connect", "close"], ["accept", "close"])
    assert {event.pid for event in events} == {world.client.pid, world.server.pid}


def test_io_uring(world):
    listener = world.server.listen(SERVER[4], PORT)
    client = world.client.socket()
    assert world.client.call(uring.connect, client, SERVER[4], PORT) == 0
    accepted = world.server.call(uring.accept, listener)
    client.close()
    world.server.call(os.read, accepted, 1)
    world.server.call(os.close, accepted)
    events = world.expect(["connect", "close"], ["accept", "close"])
    assert only(events, "connect").pid == world.client.pid
    assert only(events, "accept").pid == world.server.pid


def test_the_old_accept_call(world):
    listener = world.server.listen(SERVER[4], PORT)
    world.server.begin(plain_accept, listener)
    wait_until_blocked(world.server.pid, ["inet_csk_accept"])
    world.client.connect(SERVER[4], PORT)
    assert world.server.result() > 0
    world.expect(["connect"], ["accept"])


def plain_accept(listener):
    return ctypes.CDLL(None).accept(listener.fileno(), None, None)


def test_a_listen_that_loses_the_port(world, variant):
    first = world.server.socket()
    first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    first.bind((SERVER[4], PORT))
    world.server.call(actors.listen, SERVER[4], PORT)
    with failing_with("EADDRINUSE"):
        first.listen()
    error = "" if variant == "tracepoint" else "EADDRINUSE "
    world.expect(server=[f"listen {error}address_in_use"])
