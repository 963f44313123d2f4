"""Units, the names of namespaces, cgroup v1, and the filters that need no container runtime."""

import os
import subprocess

import pytest

import cmtrace
from cmtrace.host import cgroups
from tests import program as command
from tests.conftest import IN_GUEST
from tests.live import loads
from tests.live.containers import CONTAINER, Cgroups, with_cgroup_v1
from tests.live.world import BEYOND, PORT, SERVER, drained, once, only
from tests.program import hiding

OWN_NAMES = hiding("mount -t tmpfs none /run")


def knock(actor):
    assert actor.call(loads.knock, SERVER[4], [PORT]) == 1


def tree(net, point):
    made = Cgroups(point)
    yield made
    net.kill_actors()
    made.remove()


@pytest.fixture
def v2(net):
    yield from tree(net, cgroups.Tree().point)


@pytest.fixture
def v1(net, tmp_path_factory):
    if not IN_GUEST:
        yield from tree(net, cgroups.trees()[1].point)
        return
    point = str(tmp_path_factory.mktemp("pids"))
    subprocess.run(["mount", "-t", "cgroup", "-o", "pids", "none", point], check=True)
    yield from tree(net, point)
    subprocess.run(["umount", point], check=True)


@pytest.mark.native
def test_a_unit_goes_on_matching_when_it_restarts(net, v2):
    """Nothing reads the trace meanwhile, so the programs let both new units through."""
    unit = "system.slice/cmtrace-web.service"
    v2.put(net.client, unit)
    namespaces = [net.near.inode, net.far.inode]
    with cmtrace.trace(netns=namespaces, unit="cmtrace-web,cmtrace-wbe") as tracer:
        knock(net.client)
        net.client.kill()
        v2.remove(unit)
        for comm, path in (("again", f"{unit}/worker"), ("other", "system.slice/other.service")):
            v2.put(actor := net.actor(net.near, comm), path)
            knock(actor)
        found = [(event.comm, event.unit) for event in drained(tracer)]
        (note,) = tracer.source.unmatched
        assert note in tracer.notes
    assert found == [("client", "cmtrace-web.service"), ("again", "cmtrace-web.service")]
    assert note.startswith("--unit cmtrace-wbe.service: no unit")
    assert note.endswith("did you mean cmtrace-web.service?")


@pytest.mark.native
def test_a_filter_that_matches_nothing_says_so(net, program):
    net.actor(net.near, "cmtrace-nginx")
    wanted = ["--comm", "cmtrace-ngnix,client,kernel", "--uid", "0,54321"]
    said = command.cmtrace("sockets", *wanted, *program.scope).stderr.splitlines()
    assert [line.removeprefix("cmtrace: ") for line in said if " now" in line] == [
        "--comm cmtrace-ngnix: no process has that name now; did you mean cmtrace-nginx?",
        "--uid 54321: no process runs as that user now",
    ]


@pytest.mark.native
def test_a_name_does_not_pass_to_the_next_namespace_with_its_number(net):
    name = f"cmtrace-test-{os.getpid()}"
    subprocess.run(["ip", "netns", "attach", name, str(net.server.pid)], check=True)
    try:
        with cmtrace.trace(netns=[net.near.inode, net.far.inode]) as tracer:
            knock(net.client)
            events = drained(tracer)
            names, lives = tracer.source.session.netns_names, tracer.source.session.maps
            assert only(events, "connect").netns_name is None
            reject = only(events, "reject")
            assert reject.netns_name == name

            # As the programs would note it, had another namespace been given the number.
            entry = lives["netns_lives"].get(net.far.inode)
            entry.number, entry.began_ns = entry.number + 1, 1
            lives["netns_lives"].store(net.far.inode, entry)
            names.name([reject], counted=False, for_recording=False)
            assert reject.netns_name is None
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def visiting(*names):
    """A command that has a connect refused in each of these namespaces, one after another."""
    script = f"for name in {' '.join(names)}; do ip netns add $name; ip -n $name link set lo up; "
    script += "ip netns exec $name bash -c '! : </dev/tcp/127.0.0.1/9; sleep 0.3'; "
    return ["--events", "connect", "--", "sh", "-ec", script + "ip netns delete $name; done"]


@pytest.mark.native
def test_namespaces_that_come_and_go_have_their_own_names():
    """Each is likely to get the number of the one before."""
    rows = command.rows("trace", *visiting("red", "green", "blue"), prefix=OWN_NAMES)
    assert [row["netns_name"] for row in rows] == ["red", "green", "blue"]


@pytest.mark.native
@pytest.mark.whole_matrix
def test_a_table_by_the_namespace_s_name():
    rows = command.rows("summary", "--by", "netns_name", *visiting("red"), prefix=OWN_NAMES)
    assert [(row["netns_name"], row["count"]) for row in rows] == [("red", 1)]


@once
@pytest.mark.native
def test_exclude_addr_behind_nat(untraced, watch):
    """The router sends one address to the server, and the client dials both."""
    world, virtual = untraced, "203.0.113.9"
    server = BEYOND[4]
    world.router.firewall("prerouting", f"ip daddr {virtual} dnat ip to {server}", "nat")
    watch(exclude_addr=virtual, events="connect,accept,close")
    listener = world.server.listen(server, PORT)
    world.server.begin(loads.answer, listener, 2)
    for address in (virtual, server):
        world.client.call(loads.dial, address, PORT, 1)
    world.server.result()
    events = world.expect(["connect", "close"], ["accept", "close"])
    assert {event.raddr for event in events if event.role == "client"} == {server}


@with_cgroup_v1
def test_a_host_with_only_cgroup_v1(net, v1, program):
    v1.put(net.client, f"docker/{CONTAINER}")
    v1.put(older := net.actor(net.near, "older"), "system.slice/db.service")
    older.listen("127.0.0.1", PORT)
    only_v1 = hiding("umount -a -t cgroup2")
    tracer = program.json("--cgroup", v1.path, "--events", "connect", prefix=only_v1)
    v1.put(newer := net.actor(net.near, "newer"), "system.slice/web.service")
    for actor in (net.client, newer, net.actor(net.near, "bystander")):
        knock(actor)
    assert [(row["cgroup"], row["container"], row["unit"]) for row in tracer.rows()] == [
        (f"{v1.path}/docker/{CONTAINER}", CONTAINER, None),
        (f"{v1.path}/system.slice/web.service", None, "web.service"),
    ]
    (row,) = command.rows("sockets", "--unit", "db", *program.scope, prefix=only_v1)
    assert (row["comm"], row["unit"]) == ("older", "db.service")
