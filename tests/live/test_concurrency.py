"""Many callers at once, on several CPUs, against the kernel's counters."""

import errno
import os
import resource
from collections import Counter
from contextlib import suppress

import pytest

from tests.live import actors, crowd, loads
from tests.live.crowd import SLEEPERS, in_threads, join_threads, serve, wait_until_asleep
from tests.live.world import FUNCTION_HOOKS, LOOPBACK, PORT, SERVER, drained, only

pytestmark = [pytest.mark.own_run, pytest.mark.needs(*FUNCTION_HOOKS)]

SILENT_PORT = 7007
KNOCKS = 1500


def test_each_connection_is_seen_once(net, tracer):
    assert os.cpu_count() > 1, "this needs a guest with several CPUs"
    made = crowd.rush(net)
    events = crowd.outcomes(drained(tracer))
    assert Counter((event.event, event.pid) for event in events) == made
    assert all(event.ok for event in events)


def accept_without_a_descriptor(listener):
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    errors = []
    for _ in range(5):
        try:
            listener.accept()
        except OSError as error:
            errors.append(errno.errorcode[error.errno])
    return errors


def connect_until_refused(address, port):
    with suppress(ConnectionRefusedError):
        actors.connect(address, port)


def test_sleeping_callers_hide_no_other_callers_return(net, tracer):
    net.far.firewall("input", f"tcp dport {SILENT_PORT} drop")
    net.server.call(in_threads, SLEEPERS, serve, net.server.listen(SERVER[4], 8080))
    net.client.call(in_threads, SLEEPERS, connect_until_refused, SERVER[4], SILENT_PORT)
    wait_until_asleep(net.server, SLEEPERS, "inet_csk_accept")
    wait_until_asleep(net.client, SLEEPERS, "wait_woken")
    starved, late = net.actor(net.far, "starved"), net.actor(net.near, "late")

    listener = starved.listen(SERVER[4], PORT)
    late.connect(SERVER[4], PORT)
    errors = starved.call(accept_without_a_descriptor, listener)
    net.far.run("nft", "flush", "ruleset")
    net.client.call(join_threads)
    events = drained(tracer)

    accepts = [event for event in events if event.event == "accept"]
    assert [(e.pid, e.errno) for e in accepts] == [(starved.pid, error) for error in errors]
    assert errors == ["EMFILE"] * 5
    assert "wakeup" in only(events, "connect", pid=late.pid).phases_ns
    refused = [e for e in events if e.event == "connect" and e.errno == "ECONNREFUSED"]
    assert len(refused) == net.near.counter("TcpAttemptFails") == SLEEPERS


def test_returns_that_find_the_ring_locked_by_another_cpu(net, tracer):
    """The sleepers leave these returns to the kprobe on the return address, which may not wait."""
    net.far.firewall("input", f"tcp dport {SILENT_PORT} drop")
    net.client.call(in_threads, SLEEPERS, connect_until_refused, SERVER[4], SILENT_PORT)
    wait_until_asleep(net.client, SLEEPERS, "wait_woken")
    knockers = [net.actor(net.near, f"knocker-{cpu}") for cpu in range(2)]
    for cpu, knocker in enumerate(knockers):
        os.sched_setaffinity(knocker.pid, [cpu])
        knocker.begin(loads.knock, LOOPBACK[4], [PORT] * KNOCKS)
    refused = {knocker.pid: knocker.result() for knocker in knockers}

    events = drained(tracer)
    assert Counter(e.pid for e in events if e.event == "connect") == refused
    assert tracer.source.health().lost == 0
