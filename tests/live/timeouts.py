"""Connects that get no answer."""

import socket

from tests.live.world import PORT, SERVER, failing_with

#: Long enough for one retransmission, and far from the next.
SHORT_TIMEOUT = [(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1500)]


def time_out(world, address, options=()):
    """Gives how many SYNs the kernel sent."""
    with failing_with("ETIMEDOUT"):
        world.client.connect(address, PORT, [*SHORT_TIMEOUT, *options])
    return 1 + world.near.counter("TcpExtTCPSynRetrans")


def overflow_conntrack(world, limit, ip=4):
    """Fills the server's table, and has one connect time out."""
    world.far.firewall("input", "ct state new counter")
    ours, theirs = world.pair(ip)
    ours.send(b"so that conntrack will not evict it")
    theirs.recv(100)
    limit.write_text("1")
    return time_out(world, SERVER[ip])
