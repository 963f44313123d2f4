"""The names of real containers. Each scenario is seen by several tracers at once."""

import json

import pytest

import cmtrace
from tests import program as command
from tests.live.actors import Namespace
from tests.live.containers import with_cgroup_v1
from tests.live.program import Programs
from tests.live.runtimes import ROOTFS, Host
from tests.live.world import PORT, SERVER, World, eventually
from tests.program import hiding

pytestmark = pytest.mark.native
CLOSED_PORT = 9009


def knock(address="127.0.0.1", port=CLOSED_PORT):
    return f"! nc {address} {port} </dev/null"


def seen(rows, *fields):
    return [tuple(row[field] for field in fields) for row in rows]


@pytest.fixture
def host():
    host = Host()
    yield host
    host.close()


@pytest.fixture
def start(host, program):
    """Starts cmtrace on that host. With `scope`, other filters limit it than the namespaces."""
    return lambda *arguments, **options: program.json(*arguments, prefix=host.prefix, **options)


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    """`web` listens in the far namespace. Then `job` runs twice in the near one, each time as a new
    container that lives for a moment, and `other` once."""
    host, net, folder = Host(), World(Namespace(), Namespace()), tmp_path_factory.mktemp("podman")
    programs, near, far = Programs(net, folder), f"ns:{net.near.path}", f"ns:{net.far.path}"
    try:
        web = host.podman("web", f"nc -ll -p {PORT} -e sleep 0", "--detach", network=far)
        eventually(lambda: (PORT, 0) in net.far.ss(), "web to listen")
        runs = {
            "all": [],
            "job": ["--container", "job"],
            "web": ["--container", "web", "--events", "reject"],
            "table": ["summary", "--by", "container_name,event", "--events", "connect,reject"],
            "job_table": ["summary", "--by", "event", "--container", "job", "--events", "connect"],
        }
        tracers = {name: programs.json(*runs[name], prefix=host.prefix) for name in runs}
        recorder = programs.start("record", "-o", folder / "all.jsonl", prefix=host.prefix)
        for name in ("job", "other", "job"):
            host.podman(name, knock(SERVER[4]), "--rm", network=near)
        listed = command.rows("sockets", *programs.scope, "--container=web", prefix=host.prefix)
        recorder.stop()
        yield {name: tracer.rows() for name, tracer in tracers.items()} | {
            "id": web,
            "said": {name: tracer.err.read_text() for name, tracer in tracers.items()},
            "sockets": listed,
            "recording": folder / "all.jsonl",
        }
    finally:
        programs.close()
        host.close()
        net.close()


def test_a_container_that_lives_for_a_moment_is_named(podman):
    connects = [row for row in podman["all"] if row["event"] == "connect"]
    assert seen(connects, "comm", "container_name") == [("nc", n) for n in ("job", "other", "job")]
    assert len({row["container"] for row in connects}) == 3


def test_a_reject_has_the_name_of_the_container_whose_namespace_it_is_in(podman):
    rejects = [row for row in podman["all"] if row["event"] == "reject"]
    assert seen(rejects, "comm", "container_name") == [(None, "web")] * 3
    assert seen(podman["web"], "event", "container_name") == [("reject", "web")] * 3


def test_a_name_goes_on_matching_when_its_container_is_replaced(podman):
    assert seen(podman["job"], "event", "container_name") == [("connect", "job")] * 2
    assert podman["said"]["job"].count("--container job: no container of that name runs now") == 1
    assert "--container web" not in podman["said"]["web"]


def test_tables_that_the_kernel_counts(podman):
    counts = set(seen(podman["table"], "container_name", "event", "count"))
    assert counts == {("job", "connect", 2), ("other", "connect", 1), ("web", "reject", 3)}
    assert seen(podman["job_table"], "event", "count") == [("connect", 2)]


def test_sockets(podman):
    listener = ("LISTEN", podman["id"], "web")
    assert seen(podman["sockets"], "state", "container", "container_name") == [listener]


@pytest.mark.parametrize(("name", "kinds"), [("job", ["connect"] * 2), ("web", ["reject"] * 3)])
def test_a_recording_keeps_the_names(podman, name, kinds):
    events = cmtrace.read(podman["recording"], container=name, events="connect,reject")
    assert [(e.event, e.container_name) for e in events] == [(kind, name) for kind in kinds]


def test_a_sentence_a_rename_and_a_shared_namespace(host, net, start):
    """The container listens on its loopback alone, which the client's sentence then says."""
    listen = f"busybox httpd -f -p 127.0.0.1:{PORT}"
    host.podman("blue", listen, "--detach", network=f"ns:{net.far.path}")
    eventually(lambda: (PORT, 0) in net.far.ss(), "blue to listen")
    tracer = start("--events", "connect,reject")

    def rows():
        lines = tracer.out.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def reject_names():
        return [row["container_name"] for row in rows() if row["event"] == "reject"]

    def details():
        with pytest.raises(ConnectionRefusedError):
            net.client.connect(SERVER[4], PORT)
        return [row["detail"] for row in rows()]

    assert "in container blue)" in eventually(details)[0]
    host.run("podman", "rename", "blue", "green")
    eventually(lambda: "in container green)" in details()[-1], "the new name in a sentence")
    eventually(lambda: details() and reject_names()[-1] == "green", "the new name on a reject")
    host.podman("sidecar", "sleep 600", "--detach", network=f"ns:{net.far.path}")
    eventually(lambda: details() and reject_names()[-1] is None, "the namespace to be shared")
    assert [*dict.fromkeys(reject_names())] == ["blue", "green", None]
    tracer.stop()


def test_containerd(host, start):
    """Each container has a namespace of its own, with nothing but its loopback."""
    host.start_daemon(["containerd"], "/run/containerd/containerd.sock")
    tracer = start("--events", "connect", scope=["--container", "cmtrace-ctr,cmtrace-cri"])
    of_pod = start("--events", "connect", scope=["--pod", "shop/web-7d4b9"])
    cri = {"container-type": "container", "container-name": "cmtrace-cri"}
    cri |= {"sandbox-name": "web-7d4b9", "sandbox-namespace": "shop"}
    annotations = [f"--annotation=io.kubernetes.cri.{key}={cri[key]}" for key in cri]
    # A container's names go with its bundle, and a tracer on a busy machine may be late.
    with host.ctr("cmtrace-ctr", knock()), host.ctr("unwanted", knock()):
        tracer.saying('"cmtrace-ctr"')
        with host.ctr("c0ffee12" * 8, knock(), *annotations):
            tracer.saying('"cmtrace-cri"')
            of_pod.saying('"cmtrace-cri"')
    assert seen(tracer.rows(), "container", "container_name", "pod", "pod_namespace") == [
        ("cmtrace-ctr", "cmtrace-ctr", None, None),
        ("c0ffee12" * 8, "cmtrace-cri", "web-7d4b9", "shop"),
    ]
    assert seen(of_pod.rows(), "container_name") == [("cmtrace-cri",)]


@pytest.mark.whole_matrix
def test_docker(host, start):
    settings = {"data-root": "/run/elsewhere", "bridge": "none", "iptables": False}
    settings |= {"storage-driver": "vfs", "exec-opts": ["native.cgroupdriver=cgroupfs"]}
    host.run("sh", "-c", 'echo "$1" > /etc/docker/daemon.json', "sh", json.dumps(settings))
    host.start_daemon(["dockerd"], "/run/docker.sock")
    host.run("sh", "-c", f"tar -C {ROOTFS} -c . | docker import - busybox")
    tracer = start("--events", "connect", scope=["--container", "cmtrace-job"])
    options = ["--rm", "--network=none", f"--cgroup-parent={host.cgroup}"]
    for name in ("cmtrace-job", "unwanted", "cmtrace-job"):
        host.run("docker", "run", *options, "--name", name, "busybox", "sh", "-c", knock())
    assert seen(tracer.rows(), "comm", "container_name") == [("nc", "cmtrace-job")] * 2


@pytest.mark.parametrize(
    "host_has", [pytest.param("only v1", marks=pytest.mark.whole_matrix), "both"]
)
@with_cgroup_v1
def test_a_runtime_that_uses_only_cgroup_v1(host, net, program, host_has):
    only_v1 = hiding("umount -a -t cgroup2")
    prefix = host.prefix + only_v1 * (host_has == "only v1")
    tracer = program.json("--container", "job", "--events", "connect", prefix=prefix)
    for name in ("job", "other"):
        host.podman(name, knock(SERVER[4]), "--rm", network=f"ns:{net.near.path}", prefix=only_v1)
    (row,) = tracer.rows()
    assert row["container_name"] == "job"
    assert row["cgroup"] == f"{host.cgroup}/libpod-{row['container']}"
