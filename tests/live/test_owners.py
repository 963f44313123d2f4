"""--pid, and what is older than the tracer. Each test loads its own probes."""

import os
import signal
import threading
from collections import Counter
from pathlib import Path

import pytest

import cmtrace
from tests.live import actors, loads
from tests.live.servers import Nginx
from tests.live.world import (
    PORT,
    SERVER,
    brief,
    close_alone,
    drained,
    eventually,
    only,
    wait_until_blocked,
)


def dial_from_a_thread_and_a_child(address, port):
    thread = threading.Thread(target=loads.dial, args=(address, port, 1))
    thread.start()
    thread.join()
    if not (pid := os.fork()):
        loads.dial(address, port, 1)
        os._exit(0)
    os.waitpid(pid, 0)
    return pid


@pytest.mark.parametrize("children", [True, False])
def test_pid_shows_its_threads_and_children_and_no_bystander(net, how, children):
    bystander = net.actor(net.near, "bystander")
    net.server.begin(loads.answer, net.server.listen(SERVER[4], PORT), 2)
    with cmtrace.trace(pid=net.client.pid, no_children=not children, **how) as tracer:
        bystander.begin(loads.churn, 8080, 2003)
        child = net.client.call(dial_from_a_thread_and_a_child, SERVER[4], PORT)
        bystander.result()
        # A FIN that meets the server's socket as that closes may have to be sent again.
        eventually(lambda: not net.near.run("ss", "-Htn", "state", "last-ack"), "the last ACKs")
        events = drained(tracer)
    pids = [net.client.pid, child] if children else [net.client.pid]
    assert [(e.pid, e.event) for e in events] == [
        (p, k) for p in pids for k in ("connect", "close")
    ]


def test_what_is_older_than_the_tracer(net, how):
    client, server = net.pair()
    net.client.connect(SERVER[4], PORT)  # waits in the queue
    waiting = net.actor(net.far, "waiting")
    waiting.begin(actors.take, waiting.listen(SERVER[4], 8080))
    wait_until_blocked(waiting.pid, ["inet_csk_accept"])

    with cmtrace.trace(netns=[net.near.inode, net.far.inode], **how) as tracer:
        client.close()
        server.recv(1)
        server.close()
        net.listener.take()
        net.client.connect(SERVER[4], 8080)
        close_alone(waiting.result())
        net.listener.close()
        events = drained(tracer)

    expected = [("close", net.client.pid), ("connect", net.client.pid)]
    expected += [("close", net.server.pid)] * 2 + [("accept", waiting.pid), ("close", waiting.pid)]
    expected += [("accept", net.server.pid)] * (how["hooks"] != "tracepoint")
    assert Counter((brief(event), event.pid) for event in events) == Counter(expected)
    assert only(events, "close", role="client").duration_ns is None


def test_nginx_is_followed_across_a_reload(net, how, tmp_path):
    with Nginx(net.far, tmp_path) as nginx, cmtrace.trace(pid=nginx.pid, **how) as tracer:
        served = [net.client.call(nginx.worker_that_answers)]
        os.kill(nginx.pid, signal.SIGHUP)
        eventually(lambda: not Path(f"/proc/{served[0]}").exists(), "the old worker to go")
        served.append(net.client.call(nginx.worker_that_answers))
        accepts = [event.pid for event in drained(tracer) if event.event == "accept"]
    assert len(set(served)) == 2
    if how["hooks"] == "tracepoint":
        assert accepts == [nginx.pid] * 2
    else:
        assert accepts == served


@pytest.mark.guest_only
def test_unfiltered_it_sees_what_the_kernel_counts(net, how):
    def opens(name):
        return net.near.counter(name) + net.far.counter(name)

    with cmtrace.trace(**how) as tracer:
        loads.exchange(net, SERVER[6], PORT, 53)
        net.client.call(loads.churn, 8080, 47)
        net.client.call(loads.knock, SERVER[4], range(1, 8))
        kinds = Counter(event.event for event in drained(tracer))
    assert kinds["connect"] == opens("TcpActiveOpens") == 107
    assert kinds["accept"] == opens("TcpPassiveOpens") == 100
