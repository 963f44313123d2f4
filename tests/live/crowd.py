"""Many threads and processes that connect and accept at once."""

import socket
import threading
from collections import Counter
from pathlib import Path

from tests.live import actors, loads
from tests.live.world import PORT, SERVER, eventually, wait_channel

#: Far more than the ten calls that a kretprobe follows at a time.
SLEEPERS = 37
CLIENTS, CONNECTIONS = 6, 150
_threads = []


def in_threads(count, function, *arguments):
    for _ in range(count):
        _threads.append(threading.Thread(target=function, args=arguments, daemon=True))
        _threads[-1].start()


def join_threads():
    while _threads:
        _threads.pop().join()


def wait_until_asleep(actor, count, *wait_channels):
    def asleep():
        threads = Path(f"/proc/{actor.pid}/task").iterdir()
        return sum(wait_channel(thread) in wait_channels for thread in threads)

    eventually(lambda: asleep() == count, f"{count} threads in {wait_channels}")


def serve(listener):
    """The client closes last, so that no timer ends a socket."""
    while True:
        with actors.take(listener) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)


def rush(net):
    """Every client connects as fast as it can to one server's threads. Gives how many events of
    each kind and owner that makes, by the kernel's counters."""
    net.server.call(in_threads, SLEEPERS, serve, net.server.listen(SERVER[4], PORT))
    wait_until_asleep(net.server, SLEEPERS, "inet_csk_accept")
    clients = [net.actor(net.near, f"client-{number}") for number in range(CLIENTS)]
    for client in clients:
        client.begin(loads.dial, SERVER[4], PORT, CONNECTIONS)
    for client in clients:
        client.result()
    eventually(lambda: not net.near.run("ss", "-tnH") + net.far.run("ss", "-tnH"))

    opened, taken = net.near.counter("TcpActiveOpens"), net.far.counter("TcpPassiveOpens")
    assert opened == taken == CLIENTS * CONNECTIONS
    made = Counter({("accept", net.server.pid): taken, ("close", net.server.pid): taken})
    made.update({(kind, c.pid): CONNECTIONS for kind in ("connect", "close") for c in clients})
    return made


def outcomes(events):
    return [event for event in events if event.raddr and event.event not in ("state", "message")]
