"""Names from each runtime's files, laid out as the runtime lays them out."""

import json
import os
import pwd

import pytest

from cmtrace.host import untrusted
from cmtrace.host.runtimes.files import Names
from cmtrace.host.runtimes.lookup import Runtimes
from cmtrace.model.containers import unit_of

ID, OTHER = "c0ffee12" * 8, "ab12" * 16
POD = "0d5e3f1a-7c44-4b6e-9a10-2f8e6b1c9d07"
IN_POD = f"/kubepods/burstable/pod{POD}/{ID}"
#: Root has no rootless containers.
ME = pwd.getpwuid(os.getuid()) if os.getuid() else pwd.getpwnam("nobody")
ROOTLESS = f"/user.slice/user-{ME.pw_uid}.slice/user@{ME.pw_uid}.service/libpod-{ID}.scope"
MY_LIST = f"{ME.pw_dir}/.local/share/containers/storage/overlay-containers/containers.json"
STORE, TASKS = "/var/lib/containers/storage", "/run/containerd/io.containerd.runtime.v2.task"
CRIO_BUNDLE = f"/run/containers/storage/overlay-containers/{ID}/userdata/config.json"
WEB, IN_SHOP = Names("web"), Names("nginx", "web-7d4b9", "shop")
SANDBOX = Names(None, "web-7d4b9", "shop", True)


def docker(root="/var/lib/docker", name="/web", labels=None):
    config = {"ID": ID, "Name": name, "Config": {"Hostname": ID[:12], "Labels": labels}}
    return {f"{root}/containers/{ID}/config.v2.json": config}


def listed(name="web"):
    """The metadata keeps the name from before a rename."""
    ours = {"id": ID, "names": [name], "metadata": json.dumps({"name": "first"})}
    return [{"id": OTHER, "names": ["other"]}, {"id": "1" * 64}, ours]


def kubelets(container):
    labels = {"pod.name": "web-7d4b9", "pod.namespace": "shop", "container.name": container}
    return {f"io.kubernetes.{key}": value for key, value in labels.items()}


def cri(kind, **more):
    keys = {"container-type": kind, "sandbox-name": "web-7d4b9", "sandbox-namespace": "shop"} | more
    return {"annotations": {f"io.kubernetes.cri.{key}": value for key, value in keys.items()}}


CRI = cri("container", **{"container-name": "nginx"})
NERDCTL = {f"{TASKS}/default/{ID}/config.json": {"annotations": {"nerdctl/name": "web"}}}
LAYOUTS = {
    "docker": (docker(), WEB),
    "docker's data-root": (
        docker("/srv/docker")
        | docker(name="/stale")
        | {"/etc/docker/daemon.json": {"data-root": "/srv/docker"}},
        WEB,
    ),
    "docker's userns-remap": (docker("/var/lib/docker/100000.100000"), WEB),
    "docker under kubelet": (docker(name="/k8s_nginx_x", labels=kubelets("nginx")), IN_SHOP),
    "podman": ({f"{STORE}/overlay-containers/containers.json": listed()}, WEB),
    "podman --rm": ({f"{STORE}/vfs-containers/volatile-containers.json": listed()}, WEB),
    "podman's graphroot": (
        {
            "/etc/containers/storage.conf": '[storage]\n# graphroot = "/no"\ngraphroot = "/srv/c"',
            "/srv/c/overlay-containers/containers.json": listed(),
        },
        WEB,
    ),
    "cri-o": ({CRIO_BUNDLE: {"annotations": kubelets("nginx")}}, IN_SHOP),
    "cri-o's sandbox": ({CRIO_BUNDLE: {"annotations": kubelets("POD")}}, SANDBOX),
    "containerd": ({f"{TASKS}/k8s.io/{ID}/config.json": CRI}, IN_SHOP),
    "containerd's sandbox": ({f"{TASKS}/k8s.io/{ID}/config.json": cri("sandbox")}, SANDBOX),
    "containerd's state": (
        {
            "/etc/containerd/config.toml": "'state' = '/srv/state'\n[plugins.x]\nstate = '/no'",
            f"{TASKS.replace('/run/containerd', '/srv/state')}/k8s.io/{ID}/config.json": CRI,
        },
        IN_SHOP,
    ),
    "a storage.conf that is no TOML": (
        {
            "/etc/containers/storage.conf": "[storage\ngraphroot = 1",
            f"{STORE}/overlay-containers/containers.json": listed(),
        },
        WEB,
    ),
    "k3s": ({f"{TASKS.replace('/run', '/run/k3s', 1)}/k8s.io/{ID}/config.json": CRI}, IN_SHOP),
    "nerdctl": (NERDCTL, WEB),
    "nerdctl rename": (NERDCTL | {"/var/lib/nerdctl/1935db59/names/default/new": ID}, Names("new")),
    "kubelet's link": ({f"/var/log/containers/web-7d4b9_shop_nginx-{ID}.log": ""}, IN_SHOP),
    "kubelet's folder": (
        {f"/var/log/pods/shop_web-7d4b9_{POD}/nginx/0.log": ""},
        Names(None, "web-7d4b9", "shop"),
    ),
    "nothing": ({}, None),
}


def host(root, files):
    for name, content in files.items():
        path = root / name[1:]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        os.chown(path, ME.pw_uid, -1)
    return Runtimes([str(root)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_names(tmp_path, layout):
    files, expected = LAYOUTS[layout]
    assert host(tmp_path, files).names_of(ID, IN_POD) == expected


@pytest.mark.parametrize(
    "files",
    [
        {MY_LIST: listed()},
        {
            f"{ME.pw_dir}/.config/containers/storage.conf": 'storage.graphroot = "/scratch/$USER"',
            f"/scratch/{ME.pw_name}/overlay-containers/containers.json": listed(),
        },
        docker(f"{ME.pw_dir}/.local/share/docker", labels={}),
    ],
    ids=["podman", "podman's graphroot", "docker"],
)
def test_rootless(tmp_path, files):
    runtimes = host(tmp_path, files)
    assert runtimes.names_of(ID, ROOTLESS) == WEB
    assert runtimes.names_of(ID, f"/machine.slice/libpod-{ID}.scope") is None


def test_a_user_s_cgroup_cannot_borrow_the_name_of_root_s_container(tmp_path):
    assert host(tmp_path, docker()).names_of(ID, ROOTLESS) is None


@pytest.mark.parametrize(
    ("written", "cgroup", "container"),
    [
        ("/default/web", "/default/web", "web"),
        ("/default/web", "/default/web/init.scope", "web"),
        ("/default/web", "/default/web2", None),
        ("system.slice:ctr:web", "/system.slice/ctr-web.scope", "web"),
        ("/", "/system.slice/ssh.service", None),
    ],
)
def test_the_id_that_ctr_was_given(tmp_path, written, cgroup, container):
    bundle = {"linux": {"cgroupsPath": written}}
    runtimes = host(tmp_path, {f"{TASKS}/default/web/config.json": bundle})
    assert runtimes.container_of(cgroup) == container
    assert runtimes.names_of("web", cgroup) == WEB


def test_a_rename_is_seen(tmp_path):
    runtimes = host(tmp_path, docker())
    assert runtimes.names_of(ID, f"/docker/{ID}") == WEB
    host(tmp_path, docker(name="/renamed"))
    assert runtimes.names_of(ID, f"/docker/{ID}") == Names("renamed")


def huge(path):
    with path.open("w") as file:
        file.truncate(1 << 40)


HOSTILE = {
    "fifo": os.mkfifo,
    "folder": os.mkdir,
    "device": lambda path: path.symlink_to("/dev/zero"),
    "loop": lambda path: path.symlink_to(path),
    "huge": huge,
    "cut short": lambda path: path.write_text(json.dumps(listed())[:-9]),
    "deep": lambda path: path.write_text('[{"id":"x","y":' + "[" * 10**6),
    "not text": lambda path: path.write_bytes(b'[{"id":"\xff\xfe"}]'),
    "wrong types": lambda path: path.write_text(json.dumps([{"id": ID, "names": [7]}])),
    **{
        name[:9]: lambda path, name=name: path.write_text(json.dumps(listed(name)))
        for name in ("x" * 254, "\x1b[2Jweb", "=1+1", "web\n", "a,b", "-rf", "\ud800")
    },
}


@pytest.mark.parametrize("kind", HOSTILE, ids=ascii)
def test_a_hostile_file_gives_no_name(tmp_path, kind):
    runtimes = host(tmp_path, {MY_LIST: ""})
    (path := tmp_path / MY_LIST[1:]).unlink()
    HOSTILE[kind](path)
    os.chown(path, ME.pw_uid, -1, follow_symlinks=False)
    assert runtimes.names_of(ID, ROOTLESS) in (None, Names())


def test_a_link_does_not_lead_to_another_user_s_file(tmp_path):
    host(tmp_path, {"/file": "secret"})
    (tmp_path / "link").symlink_to("file")
    assert untrusted.read(f"{tmp_path}/link", owner=ME.pw_uid) == b"secret"
    assert untrusted.read(f"{tmp_path}/link", owner=ME.pw_uid + 1) == b""


@pytest.mark.parametrize(
    ("cgroup", "unit"),
    [
        ("/system.slice/nginx.service", "nginx.service"),
        ("/system.slice/system-getty.slice/getty@tty1.service", "getty@tty1.service"),
        ("/system.slice/udev.service/inner.service", "udev.service"),
        ("/system.slice/_cpu.service", "cpu.service"),
        ("/user.slice/user-1000.slice/session-3.scope", "session-3.scope"),
        ("/user.slice/user-1000.slice/user@1000.service/app.slice/sync.service", "sync.service"),
        (f"/machine.slice/libpod-{ID}.scope/system.slice/nginx.service", f"libpod-{ID}.scope"),
        (f"/docker/{ID}/system.slice/nginx.service", None),
        ("/system.slice", None),
        ("/", None),
    ],
)
def test_units(cgroup, unit):
    assert unit_of(cgroup) == unit
