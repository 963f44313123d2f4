"""A process is killed with a connection open."""

import signal
import socket
import time

import pytest

from tests.live import containers, traffic
from tests.live.traffic import (
    ask,
    close_at_the_end,
    closes,
    exchange,
)
from tests.live.world import (
    PORT,
    SERVER,
    assert_has,
    assert_mentions,
    failing_with,
    once,
    only,
)

pytestmark = once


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
    with failing_with("ECONNREFUSED"):
        world.client.connect(SERVER[4], PORT)
    assert_mentions(world.find("connect", ok=False).detail, world.server, "OOM killer")
