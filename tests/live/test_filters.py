"""The filters in the kernel, and the same filters on a recording of the same events."""

import os

import pytest

import cmtrace
from tests.live import loads
from tests.live.actors import Namespace
from tests.live.containers import CONTAINER, POD
from tests.live.program import Programs, flags
from tests.live.world import CALL_HOOKS, PORT, SERVER, World, brief, failing_with, only

pytestmark = pytest.mark.needs(*CALL_HOOKS)

OTHER_PORT, CLOSED_PORT, SLOW_PORT = 8443, 9009, 7007
#: Each with the number of events that it lets through.
CASES = {
    "comm": ({"comm": "stranger"}, 2),
    "uid": ({"uid": "nobody"}, 2),
    "pid": ({"pid": "{client}"}, 5),
    "cgroup": ({"cgroup": "{cgroup}"}, 2),
    "container": ({"container": CONTAINER[:12]}, 2),
    "exclude_comm": ({"exclude_comm": "client,server"}, 3),
    "exclude_addr_and_errno": ({"exclude_addr": "2001:db8::1", "errno": "econnrefused"}, 1),
    "netns": ({"netns": "{near}"}, 7),
    "port": ({"port": f"{OTHER_PORT},9000-9010"}, 8),
    "lport": ({"lport": PORT}, 4),
    "rport": ({"rport": PORT}, 2),
    "exclude_port": ({"exclude_port": [PORT, OTHER_PORT, SLOW_PORT]}, 2),
    "addr": ({"addr": "2001:db8::/32"}, 6),
    "laddr": ({"laddr": "192.0.2.1"}, 5),
    "raddr": ({"raddr": "192.0.2.2/31", "events": "connect"}, 3),
    "ipv6": ({"ipv6": True}, 6),
    "ipv4_and_kind": ({"ipv4": True, "events": "accept,reject"}, 4),
    "failed": ({"failed": True}, 3),
    "problems": ({"problems": True}, 4),
    "cause": ({"cause": "no_listener"}, 2),
    "exclude_cause": ({"failed": True, "exclude_cause": "no_listener"}, 1),
    "slow": ({"slow": "900ms"}, 1),
    "the_cause_outlives_the_filter": ({"comm": "client", "cause": "no_listener"}, 1),
}


def use(world, actor, address, port):
    listener = world.server.listen(address, port)
    world.server.begin(loads.answer, listener, 1)
    actor.call(loads.dial, address, port, 1)
    world.server.result()
    listener.close()


def watch(request, cases, how, folder, cgroup):
    """One scenario, seen by a tracer for each case and by a recorder."""
    world = World(Namespace(), Namespace())
    request.addfinalizer(world.close)
    stranger = world.actor(world.near, "stranger")
    (cgroup / "cgroup.procs").write_text(str(stranger.pid))
    stranger.call(os.setuid, 65534)
    world.far.firewall("input", f"tcp dport {SLOW_PORT} tcp flags == syn numgen inc mod 2 0 drop")
    names = {"client": world.client.pid, "near": world.near.inode}
    names["cgroup"] = f"/{cgroup.parents[1].name}"
    filters = {
        name: {"netns": [world.near.inode, world.far.inode]}
        | {key: v.format(**names) if isinstance(v, str) else v for key, v in CASES[name][0].items()}
        for name in cases
    }
    programs = Programs(world, folder)
    request.addfinalizer(programs.close)
    recorder = programs.start("record", *flags(how), "-o", folder / "all.jsonl")
    tracers = {name: cmtrace.trace(buffer_size="64K", **how, **filters[name]) for name in cases}

    use(world, world.client, SERVER[4], PORT)
    use(world, stranger, SERVER[6], OTHER_PORT)
    use(world, world.client, SERVER[4], SLOW_PORT)
    with failing_with("ECONNREFUSED"):
        world.client.connect(SERVER[4], CLOSED_PORT)

    for tracer in tracers.values():
        tracer.stop()
    live = {name: list(tracer) for name, tracer in tracers.items()}
    recorder.stop()
    world.close()
    return {name: (filters[name], live[name], folder / "all.jsonl") for name in cases}


@pytest.fixture(scope="module")
def runs(request, how, tmp_path_factory, container_cgroup):
    """In two halves, as a function takes at most 38 fentry and fexit programs."""
    tests = [item for item in request.session.items if item.module is request.module]
    names = list(dict.fromkeys(test.callspec.params["name"] for test in tests))
    seen = {}
    for cases in filter(None, (names[::2], names[1::2])):
        seen |= watch(request, cases, how, tmp_path_factory.mktemp("filters"), container_cgroup)
    return seen


def outline(events):
    return sorted((brief(e), e.pid or 0, e.lport or 0, e.rport or 0) for e in events)


@pytest.mark.parametrize("name", CASES)
def test_filter(runs, name):
    filters, live, recording = runs[name]
    assert len(live) == CASES[name][1], outline(live)
    given = {"events": "listen,connect,accept,reject,close"} | filters
    assert outline(cmtrace.read(recording, **given)) == outline(live)


@pytest.mark.parametrize("name", ["container"])
def test_the_container_and_pod_come_from_the_cgroup(runs, name):
    event = only(runs[name][1], "connect")
    assert (event.container, event.pod_uid, event.uid) == (CONTAINER, POD, 65534)
    assert event.cgroup.endswith(f"{CONTAINER}.scope")
