import subprocess
from pathlib import Path

import pytest

import cmtrace
from tests.conftest import IN_GUEST
from tests.live import containers
from tests.live.actors import Namespace
from tests.live.program import Programs
from tests.live.world import TracedWorld, World


@pytest.fixture(scope="session")
def how(variant):
    """The arguments of cmtrace.trace() for this kind of hook."""
    return {"engine": "bcc", "hooks": "kprobe"} if variant == "bcc" else {"hooks": variant}


@pytest.fixture(scope="session")
def shared_tracer(request, variant, how):
    """Loading is slow in a guest, so one tracer watches namespaces made for all the scenarios."""
    if IN_GUEST:
        subprocess.run(["modprobe", "-a", "nf_conntrack", "tun"], check=True)
    users = [item for item in request.session.items if "world" in item.fixturenames]
    count = sum(item.callspec.params["variant"] == variant for item in users)
    # All are kept to the end: a later namespace could get the inode of one that had gone.
    namespaces = [Namespace() for _ in range(2 * count)]
    inodes = [namespace.inode for namespace in namespaces]
    with cmtrace.trace(netns=inodes, events="all", phases=variant != "tracepoint", **how) as events:
        yield events.source, iter(namespaces)
        assert events.source.health().untracked == 0
    for namespace in namespaces:
        namespace.close()


@pytest.fixture
def world(shared_tracer):
    live, spare = shared_tracer
    world = TracedWorld(next(spare), next(spare), live)
    yield world
    world.kill_actors()


@pytest.fixture
def net():
    """A world that nothing traces yet."""
    world = World(Namespace(), Namespace())
    yield world
    world.close()


@pytest.fixture
def program(net, tmp_path):
    programs = Programs(net, tmp_path)
    yield programs
    programs.close()


@pytest.fixture(scope="module")
def container_cgroup():
    with containers.container_cgroup() as leaf:
        yield leaf


@pytest.fixture
def conntrack_limit():
    """Machine-wide, so only for a guest."""
    path = Path("/proc/sys/net/netfilter/nf_conntrack_max")
    before = path.read_text()
    yield path
    path.write_text(before)
