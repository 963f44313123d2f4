"""A task that is preempted within a probe makes the kernel skip that probe for other tasks."""

import os
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.live import actors, crowd
from tests.live.world import FUNCTION_HOOKS, drained

#: Skips are the subject here, so they excuse nothing.
pytestmark = [pytest.mark.flaky(reruns=0), pytest.mark.own_run, pytest.mark.needs(*FUNCTION_HOOKS)]


def interrupt():
    """Takes the CPU from whatever runs, again and again."""
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    deadline = time.monotonic() + actors.PATIENCE_S
    while time.monotonic() < deadline:
        time.sleep(0.002)


def test_no_event_is_doubled_or_wrong_and_what_is_absent_is_counted(net, tracer):
    assert "preempt=full" in Path("/proc/cmdline").read_text()
    intruder = net.actor(net.near, "intruder")
    intruder.call(crowd.in_threads, 2, interrupt)
    made = crowd.rush(net)
    intruder.kill()
    events = drained(tracer)
    assert tracer.source.session.state.rescued > 0, "no probe was preempted"

    steps = Counter((event.conn, event.new_state) for event in events if event.event == "state")
    assert [step for step, count in steps.items() if count > 1] == []
    outcomes = crowd.outcomes(events)
    assert set(Counter((event.conn, event.event) for event in outcomes).values()) == {1}
    assert all(event.ok for event in outcomes)
    assert not Counter((event.event, event.pid) for event in outcomes if event.pid) - made
    assert 0 <= made.total() - len(outcomes) <= tracer.source.health().missed
