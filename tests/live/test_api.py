"""A trace's life in a program: threads, signal handlers, forks, and being dropped."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cmtrace
from tests.live import loads
from tests.live.world import PORT, eventually, wait_until_blocked

pytestmark = pytest.mark.native

POLLING = ("ep_poll", "do_epoll_wait")


def trace(net, **more):
    return cmtrace.trace(netns=net.near.inode, events="connect", **more)


def held():
    """The descriptors and mappings of the kinds that a trace has."""
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    maps = Path("/proc/self/maps").read_text().splitlines()
    return sorted(
        each.partition("anon_inode:")[2] for each in links + maps if "anon_inode:" in each
    )


@pytest.fixture
def before():
    gc.collect()
    return held()


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_closing_ends_the_iteration_of_another_thread(net, before, busy):
    seen = []
    with ThreadPoolExecutor(1) as pool:
        with trace(net) as events:
            reader = pool.submit(seen.extend, events)
            net.client.begin(loads.churn, PORT, 3000 if busy else 1)
            eventually(lambda: seen)
        assert held() == before
        reader.result(30)
    net.client.result()


def test_a_signal_handler_can_close_the_trace_that_it_interrupts(net, before):
    events, main = trace(net), threading.current_thread()

    def interrupt():
        wait_until_blocked(f"self/task/{main.native_id}", POLLING)
        signal.pthread_kill(main.ident, signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, lambda *_: events.close())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt)
        assert list(events) == []
    signal.signal(signal.SIGUSR1, earlier)
    assert held() == before


@pytest.mark.parametrize("read", [False, True], ids=["unread", "half read"])
def test_a_dropped_trace_is_freed_at_once(net, before, read):
    events = trace(net)
    if read:
        net.client.call(loads.churn, PORT, 2)
        next(events)
    assert held() != before
    del events
    assert held() == before


def test_a_forked_child_holds_nothing_and_takes_nothing(net):
    with trace(net) as events:
        net.client.call(loads.churn, PORT, 5)
        if not (child := os.fork()):
            try:
                with events:
                    clean = not [each for each in held() if "bpf" in each or "perf" in each]
                    os._exit(0 if clean and list(events) == [] else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        net.client.call(loads.churn, PORT, 6)
        events.stop()
        assert len(list(events)) == 11


def test_the_duration_counts_from_the_call(net):
    with trace(net, duration="50ms") as events:
        eventually(events.source.is_over)
        net.client.call(loads.churn, PORT, 3)
        assert list(events) == []
