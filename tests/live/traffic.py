"""What applications do on an open connection. Most of these run in an actor."""

import os
import signal
import socket
import time
from contextlib import suppress

from tests.live.world import eventually

REQUEST = b"GET /orders/17 HTTP/1.1\r\nHost: shop.example\r\nAccept: */*\r\n\r\n"
ANSWER = b"HTTP/1.1 204 No Content\r\n\r\n"
SMALL_BUFFER = (socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 15)
#: Longer than a wait that cmtrace calls long, and shorter than a stall.
TIME_OUT_S = 1.3


def write_until_timed_out(connection, timeout_s=0.3):
    """Gives how many bytes the kernel took."""
    connection.settimeout(timeout_s)
    written = 0
    with suppress(TimeoutError):
        while True:
            written += connection.send(bytes(1 << 16))
    return written


def read(connection, count):
    """Fewer only if the stream ends."""
    left = count
    while left and (piece := connection.recv(min(left, 1 << 20))):
        left -= len(piece)
    return count - left


def read_until_timed_out(connection, timeout_s=TIME_OUT_S):
    connection.settimeout(timeout_s)
    with suppress(TimeoutError):
        connection.recv(1)
        raise AssertionError("the read did not time out")


def transfer(sender, receiver, count):
    receiver.actor.begin(read, receiver, count)
    sender.sendall(bytes(count))
    assert receiver.actor.result() == count


def ask(client, server, request=REQUEST):
    client.sendall(request)
    assert server.actor.call(read, server, len(request)) == len(request)


def exchange(client, server):
    ask(client, server)
    ask(server, client, ANSWER)


def hand_to_worker(connection):
    """As a forking server does. The worker holds the connection alone, and does nothing."""
    ready, done = os.pipe()
    if not (pid := os.fork()):
        os.closerange(3, connection.fileno())
        os.closerange(connection.fileno() + 1, 1 << 16)
        for number in (signal.SIGTERM, signal.SIGSEGV):
            signal.signal(number, signal.SIG_DFL)
        time.sleep(600)
        os._exit(0)
    os.close(done)
    os.read(ready, 1)
    os.close(ready)
    connection.close()
    return pid


def kill_worker(pid, number):
    """Gives the signal that its parent is told of."""
    os.kill(pid, number)
    return os.WTERMSIG(os.waitpid(pid, 0)[1])


def leak(world, address, port, count, listener):
    """The server takes so many connections, and keeps them after their client has closed."""
    for _ in range(count):
        client, server = world.client.connect(address, port), listener.take()
        ask(client, server)
        client.close()
    eventually(lambda: len(world.far.ss("state", "all", "exclude", "listening")) == count)
    eventually(
        lambda: {each["state"] for each in world.far.ss().values()} == {"LISTEN", "CLOSE-WAIT"}
    )


def one_packet_at_a_time(namespace, device):
    """A device would otherwise pass on many segments as one packet."""
    namespace.ip(f"link set {device} gso_max_segs 1")


def close_at_the_end(end):
    assert end.recv(1) == b""
    end.close()


def closing(world, client, server):
    """The `close` events of a pair, which have these errnos and causes."""
    ends = [["connect", f"close {client}".strip()], ["accept", f"close {server}".strip()]]
    events = world.expect(ends[0], ends[1] if server is not None else ["accept"])
    return {event.role: event for event in events if event.event == "close"}


def closes(world, client, server):
    """The same, as the client's and the server's."""
    ends = closing(world, client, server)
    return ends["client"], ends["server"]
