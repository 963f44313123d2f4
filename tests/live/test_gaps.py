"""When the kernel does not run the probes for a while, that is counted and no event is wrong."""

import os
import socket
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest

from cmtrace.loader.hooks import Hook
from tests.live import loads
from tests.live.actors import Namespace, family_of
from tests.live.world import NO_LINGER, PORT, SERVER, both_versions, drained, eventually, only

#: Under the function hooks, a guest takes seconds to detach and attach them all.
pytestmark = pytest.mark.native


@contextmanager
def unseen(tracer, *targets):
    """Detaching stands in for the skip, which cannot be provoked at will. Neither is counted by
    the kernel."""
    (probes,) = tracer.source.session.probes
    hooks = [hook for hook in probes.attached if not targets or hook.target in targets]
    probes.detach(hooks)
    yield
    probes.attach(hooks)


def finish(tracer):
    """Gives the events, and the count of missed runs."""
    return drained(tracer), tracer.source.health().missed


def reset(end):
    end.setsockopt(*NO_LINGER)
    end.close()


def test_without_a_gap_nothing_is_counted(net, tracer):
    net.client.call(loads.churn, PORT, 101)
    reset(net.pair()[0])
    assert finish(tracer)[1] == 0


def test_the_stand_in_frees_the_entries_that_the_first_program_misses(net, tracer):
    session = tracer.source.session
    session.probes[0].detach([Hook("tracepoint", "tcp_destroy_sock")])

    def ends():
        return sum(not entry.listener for _, entry in session.maps["conns"].items())

    client, server = net.pair()
    assert ends() == 2
    reset(client)
    server.close()
    eventually(lambda: not ends(), "both entries to go")
    assert session.state.rescued >= 2 and finish(tracer)[1] == 0


def test_a_missed_change_is_counted_at_the_next(net, tracer):
    client, server = net.pair()
    with unseen(tracer):
        client.shutdown(socket.SHUT_WR)
        assert server.recv(1) == b""
    server.close()
    assert client.recv(1) == b""
    eventually(lambda: "LAST-ACK" not in net.far.run("ss", "-tn"))
    events, missed = finish(tracer)
    assert missed == 2
    assert only(events, "state", old_state="CLOSE_WAIT").elapsed_ns is None
    assert only(events, "close", role="client").closed_by == "local"
    assert only(events, "close", role="server").closed_by == "remote"


def test_a_missed_handshake_does_not_make_a_reset_a_failed_connect(net, tracer):
    listener = net.server.listen(SERVER[4], PORT)
    net.far.firewall("input", f"tcp dport {PORT} drop")
    client = net.client.call(socket.socket)
    client.setblocking(False)
    client.connect_ex((SERVER[4], PORT))
    with unseen(tracer):
        net.far.run("nft", "flush", "ruleset")
        server = listener.take()
    reset(server)
    eventually(lambda: not net.near.counter("TcpCurrEstab"))
    events, missed = finish(tracer)
    assert missed == 1 and "connect" not in [event.event for event in events]
    close = only(events, "close", role="client")
    assert (close.errno, close.pid, close.duration_ns) == ("ECONNRESET", net.client.pid, None)


@both_versions
def test_a_missed_syn_is_counted_and_has_not_escaped_the_drop(net, tracer, ip):
    net.far.firewall("input", f"tcp dport {PORT} drop")
    client = net.client.socket(family_of(SERVER[ip]))
    client.setblocking(False)
    client.connect_ex((SERVER[ip], PORT))
    resent = partial(net.near.counter, "TcpExtTCPSynRetrans")
    eventually(resent)
    with unseen(tracer, "tcp_retransmit_skb", "kfree_skb"):
        before = resent()
        eventually(lambda: resent() > before + 1)  # one alone might still be on its way
        client.close()
    events, missed = finish(tracer)
    assert (only(events, "connect").cause, missed) == ("firewall_drop", 1)


def test_a_missed_close_is_counted_when_the_socket_is_freed(net, tracer):
    client, server = net.pair()
    with unseen(tracer):
        reset(server)
        eventually(lambda: not net.near.counter("TcpCurrEstab"))
    client.close()
    assert finish(tracer)[1] == 1


def pairs_to_free(net, heir):
    """Connections whose memory the heir's next sockets will get, once they are closed."""
    listener = net.server.listen(SERVER[4], PORT)
    for actor in (net.client, net.server, heir):  # freed memory is kept for each CPU
        os.sched_setaffinity(actor.pid, [min(os.sched_getaffinity(0))])
    pairs = [(net.client.connect(SERVER[4], PORT), listener.take()) for _ in range(23)]
    return pairs[1::2]  # the others keep the slabs from being freed


def test_a_socket_that_went_unseen_lends_nothing_to_the_next_at_its_address(net, tracer):
    hidden = Namespace()
    hidden.ip("link set lo up")
    stranger = net.actor(hidden, "stranger")
    pairs = pairs_to_free(net, stranger)
    with unseen(tracer):
        for client, server in pairs:
            reset(client)
            server.close()
    stranger.call(loads.overlap, PORT, 211)
    hidden.close()
    events, missed = finish(tracer)
    assert "close" not in [event.event for event in events]
    assert 0 < missed <= 22


def test_a_socket_whose_birth_went_unseen_does_not_inherit_a_closed_ones_owner(net, tracer):
    stranger = net.actor(net.near, "stranger")
    pairs = pairs_to_free(net, stranger)
    for _, server in pairs:
        reset(server)
    with unseen(tracer):
        for client, _ in pairs:
            client.close()
        later = [stranger.connect(SERVER[4], PORT) for _ in range(101)]
    for client in later:
        reset(client)
    closes = [e.pid for e in finish(tracer)[0] if (e.event, e.role) == ("close", "client")]
    assert Counter(closes) == {net.client.pid: 11, None: 101}


def test_a_socket_whose_birth_went_unseen_does_not_inherit_a_closing_ones_owner(net, tracer):
    stranger = net.actor(net.near, "stranger")
    pairs = pairs_to_free(net, stranger)
    for client, server in pairs:
        client.shutdown(socket.SHUT_WR)
        assert server.recv(1) == b""
    with unseen(tracer):
        for client, server in pairs:
            reset(server)
            client.close()
        later = [stranger.connect(SERVER[4], PORT) for _ in range(101)]
    ports = [client.port for client in later]
    for client in later:
        reset(client)
    closes = [e for e in finish(tracer)[0] if (e.event, e.role) == ("close", "client")]
    assert [(e.pid, e.lport) for e in closes] == [(None, port) for port in ports]
