"""A number that is given out again inherits nothing, live or in a recording."""

import os
import time
from contextlib import ExitStack

import pytest

import cmtrace
from tests.live import loads, reuse
from tests.live.actors import Actor, Namespace
from tests.live.containers import CONTAINER
from tests.live.program import flags
from tests.live.world import PORT, SERVER, drained, eventually
from tests.program import cmtrace as run

pytestmark = pytest.mark.native
OLD, NEW, LATER = 47801, 47802, 47803
#: These tests make namespaces that the tracer cannot know of, so they limit it by port.
OWN_PORTS = f"{OLD}-{LATER}"


def ports(events, kind="connect"):
    return [event.port for event in events if event.event == kind]


def test_children_with_one_pid_and_name_keep_their_own_parents(net, program, tmp_path):
    path, first, second = tmp_path / "all.jsonl", net.client, net.actor(net.near, "client")
    recorder = program.start("record", "-o", path)
    with cmtrace.trace(pid=first.pid) as of_first, cmtrace.trace(pid=second.pid) as of_second:
        pid = first.call(reuse.knock_as_child, OLD)
        assert second.call(reuse.knock_as_child, NEW, pid) == pid
        second.call(reuse.knock_as_orphan, LATER)
        live = [ports(drained(of_first)), ports(drained(of_second))]
    recorder.stop()
    assert live == [[OLD], [NEW, LATER]]
    assert [ports(cmtrace.read(path, pid=each.pid)) for each in (first, second)] == live

    assert ports(cmtrace.read(path, pid=pid)) == [OLD]
    advised = run("--read", path, "--pid", pid).stderr.partition("add --since ")[2].strip()
    assert ports(cmtrace.read(path, pid=pid, since=advised)) == [NEW]


def test_an_older_process_keeps_the_ancestors_that_it_had_at_the_start(net, program, tmp_path):
    recorder = program.start("record", "-o", tmp_path / "all.jsonl")
    net.client.call(loads.knock, SERVER[4], [OLD])
    recorder.stop()
    (event,) = cmtrace.read(tmp_path / "all.jsonl", pid=os.getpid(), events="connect")
    assert event.ancestors[:2] == (os.getpid(), os.getppid()) and not event.pid_lives


class Host:
    """A namespace with one process in it."""

    def __init__(self, stack, namespace):
        self.namespace, self.actor = namespace, Actor(namespace, "tenant")
        stack.callback(self.close)
        namespace.ip("link set lo up")

    def knock(self, port):
        assert self.actor.call(loads.knock, "127.0.0.1", [port]) == 1

    def close(self):
        self.actor.kill()
        self.namespace.close()

    def succeeded(self, stack):
        self.close()
        return Host(stack, reuse.successor_of(self.namespace.inode))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_a_detail_names_no_listener_of_an_earlier_namespace(stack, how):
    tracer = stack.enter_context(cmtrace.trace(port=OWN_PORTS, events="connect", **how))
    old = Host(stack, Namespace())
    old.actor.listen("127.0.0.1", OLD).close()
    old.knock(OLD)
    assert f"pid {old.actor.pid}" in next(tracer).detail
    old.succeeded(stack).knock(OLD)
    event = next(tracer)
    assert (event.netns, event.cause) == (old.namespace.inode, "no_listener")
    assert "tenant" not in event.detail


@pytest.mark.parametrize("used", [True, False], ids=["used", "never_used"])
def test_netns_covers_no_successor(stack, program, tmp_path, how, used):
    path, old = tmp_path / "all.jsonl", Host(stack, Namespace())
    recorder = program.start("record", "-o", path, *flags(how), scope=["--port", OWN_PORTS])
    tracer = stack.enter_context(cmtrace.trace(netns=old.namespace.inode, port=OWN_PORTS, **how))
    if used:
        old.knock(OLD)
    old.succeeded(stack).knock(NEW)
    recorder.stop()
    assert ports(drained(tracer)) == [OLD] * used
    assert ports(cmtrace.read(path)) == [OLD] * used + [NEW]
    assert ports(cmtrace.read(path, netns=old.namespace.inode)) == [OLD if used else NEW]


def test_a_container_s_namespace_is_its_own_while_it_lives(
    stack, program, tmp_path, container_cgroup
):
    path, old = tmp_path / "all.jsonl", Host(stack, Namespace())
    (container_cgroup / "cgroup.procs").write_text(str(old.actor.pid))
    visitor = Actor(old.namespace, "visitor")
    stack.callback(visitor.kill)
    recorder = program.start("record", "-o", path, scope=["--port", OWN_PORTS])
    tracer = stack.enter_context(cmtrace.trace(container=CONTAINER[:12], port=OWN_PORTS))

    # The reject has no owner, and comes before any event of the container's own.
    visitor.call(loads.knock, "127.0.0.1", [OLD])
    eventually(lambda: '"event":"reject"' in path.read_text())
    visitor.kill()
    old.succeeded(stack).knock(NEW)
    recorder.stop()
    for events in (drained(tracer), cmtrace.read(path, container=CONTAINER[:12])):
        assert [(e.event, e.port) for e in events if e.event != "message"] == [("reject", OLD)]


@pytest.mark.parametrize("offset_s", [86_400, -1])
def test_times_are_right_in_a_time_namespace(net, program, offset_s):
    tracer = program.json(prefix=["unshare", "--time", f"--monotonic={offset_s}"])
    before_ns = time.time_ns()
    net.server.listen(SERVER[4], PORT).close()
    net.client.call(loads.knock, SERVER[4], [PORT])
    after_ns, slack_ns = time.time_ns(), 10**7
    rows = tracer.rows()
    times = [cmtrace.events.parse_time(row["time"]) for row in rows]
    assert len(times) == 4 and before_ns - slack_ns < min(times) < max(times) < after_ns + slack_ns
    assert all(f"pid {net.server.pid}" in row["detail"] for row in rows if not row["ok"])
