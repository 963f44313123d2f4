"""Bounded loads, for an actor to run."""

import errno
import resource
import socket
from collections import Counter
from contextlib import ExitStack, suppress

from tests.live.actors import connect, listen


def churn(port, count):
    """Short connections over loopback. The server sends its FIN first, so the ports never run
    out. It closes last: a closed socket could be ended by a timer, where a kernel may skip probes.
    """
    with listen("127.0.0.1", port) as listener:
        for _ in range(count):
            with socket.socket() as client:
                client.connect(("127.0.0.1", port))
                server = listener.accept()[0]
                server.shutdown(socket.SHUT_WR)
            server.close()


def overlap(port, count):
    """Connections over loopback that are all open at once, and then closed."""
    with listen("127.0.0.1", port) as listener, ExitStack() as ends:
        for _ in range(count):
            ends.enter_context(connect("127.0.0.1", port))
            ends.enter_context(listener.accept()[0])


def dial(address, port, count):
    for _ in range(count):
        with connect(address, port) as connection:
            connection.recv(1)


def answer(listener, count):
    for _ in range(count):
        listener.accept()[0].close()


def knock(address, ports):
    """Gives how many were refused."""
    refused = 0
    for port in ports:
        with suppress(ConnectionRefusedError):
            refused += 1
            connect(address, port).close()
            refused -= 1
    return refused


def exchange(world, address, port, count):
    listener = world.server.listen(address, port)
    world.server.begin(answer, listener, count)
    world.client.call(dial, address, port, count)
    world.server.result()
    return listener


SOCKETS_IN_PROCESS = 5000
_connecting = []


def start_connects(address, port, count, timeout_s):
    """Leaves them in flight, for end_connects(). Gives how many are."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (SOCKETS_IN_PROCESS + 100,) * 2)
    for _ in range(count):
        each = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_s * 1000)
        if each.connect_ex((address, port)) == errno.EINPROGRESS:
            _connecting.append(each)
    return len(_connecting)


def end_connects():
    """Closes them, and counts their errors."""
    errors = Counter(each.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for each in _connecting)
    while _connecting:
        _connecting.pop().close()
    return errors
