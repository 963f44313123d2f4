"""Many callers at once, on several CPUs, against the kernel's counters."""

import errno
import os
import resource
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

import cmtrace
from tests.live import actors, loads
from tests.live.world import FUNCTION_HOOKS, PORT, SERVER, eventually, only, unless_skipped

pytestmark = [pytest.mark.guest_only, pytest.mark.needs(*FUNCTION_HOOKS)]

#: Far more than the ten calls that a kretprobe follows at a time.
SLEEPERS = 37
CLIENTS, CONNECTIONS = 6, int(os.getenv("CONNECTIONS", 150))
SILENT_PORT = 7007
_threads = []


@pytest.fixture
def tracer(net, how):
    assert os.cpu_count() > 1, "this needs a guest with several CPUs"
    namespaces = [net.near.inode, net.far.inode]
    with cmtrace.trace(netns=namespaces, events="all", phases=True, **how) as tracer:
        yield tracer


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
        return sum((thread / "wchan").read_text() in wait_channels for thread in threads)

    eventually(lambda: asleep() == count, f"{count} threads in {wait_channels}")


def serve(listener):
    """The client closes last, so that no timer ends a socket."""
    while True:
        with actors.take(listener) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)


def interrupt(stop_file):
    """Takes the CPU from whatever runs, even within a probe where the kernel allows that."""
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    deadline = time.monotonic() + actors.PATIENCE_S
    while not stop_file.exists() and time.monotonic() < deadline:
        time.sleep(0.002)


def drain(tracer):
    tracer.stop()
    return [event for batch in tracer.batches() for event in batch.events]


def test_each_connection_is_seen_once(net, tracer, tmp_path):
    listener = net.server.listen(SERVER[4], PORT)
    net.server.call(in_threads, SLEEPERS, serve, listener)
    wait_until_asleep(net.server, SLEEPERS, "inet_csk_accept")
    clients = [net.actor(net.near, f"client-{number}") for number in range(CLIENTS)]
    net.client.call(in_threads, 2, interrupt, tmp_path / "stop")

    with unless_skipped(lambda: tracer.source.health().missed):
        for client in clients:
            client.begin(loads.dial, SERVER[4], PORT, CONNECTIONS)
        for client in clients:
            client.result()
        (tmp_path / "stop").touch()
        eventually(lambda: not net.near.run("ss", "-tnH") + net.far.run("ss", "-tnH"))
        events = [event for event in drain(tracer) if event.raddr]

        # No skip excuses an event that is there twice.
        steps = Counter((e.conn, e.event, getattr(e, "new_state", None)) for e in events if e.event != "message")
        twice = [step for step, count in steps.items() if count > 1]
        if twice:
            pytest.fail(f"reported twice: {twice}")
        print(tracer.source.health(), tracer.source.session.state.rescued, tracer.source.session.state.gaps, {str(h):r.missed for h,r in tracer.source.tracers[0].probes.runs().items() if r.missed})
        opened, taken = net.near.counter("TcpActiveOpens"), net.far.counter("TcpPassiveOpens")
        assert opened == taken == CLIENTS * CONNECTIONS
        expected = {("accept", net.server.pid): taken, ("close", net.server.pid): taken}
        expected |= {(k, c.pid): CONNECTIONS for k in ("connect", "close") for c in clients}
        outcomes = [event for event in events if event.event not in ("state", "message")]
        assert Counter((event.event, event.pid) for event in outcomes) == expected
        assert all(event.ok for event in outcomes)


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
    events = drain(tracer)

    accepts = [event for event in events if event.event == "accept"]
    assert [(e.pid, e.errno) for e in accepts] == [(starved.pid, error) for error in errors]
    assert errors == ["EMFILE"] * 5
    assert "wakeup" in only(events, "connect", pid=late.pid).phases_ns
    refused = [e for e in events if e.event == "connect" and e.errno == "ECONNREFUSED"]
    assert len(refused) == net.near.counter("TcpAttemptFails") == SLEEPERS
