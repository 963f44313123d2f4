import subprocess
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

import pytest

import cmtrace
from tests.conftest import IN_GUEST
from tests.live import containers
from tests.live.actors import Namespace
from tests.live.networks import Cluster, Docker, Routed
from tests.live.program import Programs
from tests.live.stack import Stack
from tests.live.world import TracedWorld, World

#: Spare worlds for the scenarios that are repeated.
REPEATS = 10
#: The fixtures that share a tracer.
NETWORKS = {"world": TracedWorld, "routed": Routed, "docker": Docker, "cluster": Cluster}
#: A tracer hooks only the modules that are loaded as it starts. The rest load on demand.
MODULES = ["nf_conntrack", "nf_nat", "nf_tables", "br_netfilter", "ip_vs", "tun"]
_SKIPS = pytest.StashKey()


class SkippedProbe(Exception):
    """The kernel skipped a probe during a scenario that then failed, so pytest runs it again."""


def repeat_if_skipped(request, count_skips):
    request.node.stash[_SKIPS] = count_skips, count_skips()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except AssertionError as failure:
        count_skips, before = item.stash.get(_SKIPS, (int, 0))
        if skips := count_skips() - before:
            raise SkippedProbe(f"the kernel skipped {skips} runs") from failure
        raise


@pytest.fixture(scope="session")
def how(variant):
    """The arguments of cmtrace.trace() for this kind of hook."""
    return {"engine": "bcc", "hooks": "kprobe"} if variant == "bcc" else {"hooks": variant}


@pytest.fixture(scope="session")
def shared_tracer(request, variant, how):
    """Loading is slow in a guest, so one tracer watches namespaces made for all the scenarios."""
    if IN_GUEST:
        subprocess.run(["modprobe", "-a", *MODULES], check=True)
    count = sum(
        NETWORKS[name].NAMESPACES
        for item in request.session.items
        for name in NETWORKS.keys() & item.fixturenames
        if item.callspec.params["variant"] == variant
    )
    # All are kept to the end: a later namespace could get the inode of one that had gone.
    namespaces = [Namespace() for _ in range(count + REPEATS * Routed.NAMESPACES)]
    inodes = [namespace.inode for namespace in namespaces]
    with cmtrace.trace(netns=inodes, events="all", phases=variant != "tracepoint", **how) as events:
        yield events.source, iter(namespaces)
        assert events.source.health().untracked == 0
    for namespace in namespaces:
        namespace.close()


def _share(request, shared_tracer):
    live, spare = shared_tracer
    repeat_if_skipped(request, live.session.missed_runs)
    network = NETWORKS[request.fixturename]
    world = network(*islice(spare, network.NAMESPACES), live=live)
    request.addfinalizer(world.kill_actors)
    return world


@pytest.fixture
def world(request, shared_tracer):
    return _share(request, shared_tracer)


@pytest.fixture
def routed(request, shared_tracer):
    return _share(request, shared_tracer)


@pytest.fixture
def docker(request, shared_tracer):
    return _share(request, shared_tracer)


@pytest.fixture
def cluster(request, shared_tracer):
    return _share(request, shared_tracer)


@pytest.fixture
def untraced():
    """A routed world, for `watch`."""
    world = Routed(*(Namespace() for _ in range(Routed.NAMESPACES)))
    yield world
    world.close()


@pytest.fixture
def watch(request, untraced, how):
    """Gives `untraced` a tracer of its own, with these filters."""
    with ExitStack() as tracers:

        def start(**filters):
            options = {"netns": untraced.inodes} | how | filters
            untraced.live = tracers.enter_context(cmtrace.trace(**options)).source
            repeat_if_skipped(request, untraced.live.session.missed_runs)

        yield start


@pytest.fixture
def net():
    """A world that nothing traces yet."""
    world = World(Namespace(), Namespace())
    yield world
    world.close()


@pytest.fixture
def stack(tmp_path):
    with closing(Stack(tmp_path)) as world:
        yield world


@pytest.fixture
def tracer(request, net, how):
    """Of all that happens in `net`, with nothing else to count."""
    namespaces, phases = [net.near.inode, net.far.inode], how["hooks"] != "tracepoint"
    with cmtrace.trace(netns=namespaces, events="all", phases=phases, **how) as tracer:
        repeat_if_skipped(request, tracer.source.session.counted_skips)
        yield tracer


@pytest.fixture
def program(request, net, tmp_path):
    programs = Programs(net, tmp_path)
    repeat_if_skipped(request, programs.skips_reported)
    yield programs
    programs.close()


@pytest.fixture(scope="module")
def container_cgroup():
    with containers.container_cgroup() as leaf:
        yield leaf


@pytest.fixture
def conntrack_limit():
    """Machine-wide, so only for a guest."""
    subprocess.run(["modprobe", "nf_conntrack"], check=True)
    path = Path("/proc/sys/net/netfilter/nf_conntrack_max")
    before = path.read_text()
    yield path
    path.write_text(before)
