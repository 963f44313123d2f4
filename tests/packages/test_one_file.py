"""cmtrace-ARCH, in a root that holds only busybox."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cmtrace.version import VERSION
from tests.live.actors import PATIENCE_S
from tests.live.runtimes import static_busybox

NOBODY = 65534
#: It has a network of its own, and its mounts end with it.
_ENTER = """
cd "$1"; shift
mount --bind . .
cd "$PWD"
mount -t proc none proc
mount --rbind /sys sys
ip link set lo up
{prepare}
exec chroot {user} . /busybox env -i "$@"
"""
KNOCK = ["--", "/busybox", "nc", "127.0.0.1", "81"]
FULL, READ_ONLY, NOEXEC = (
    f"mount -t tmpfs -o mode=755,{option} none var/cache" for option in ("size=60m", "ro", "noexec")
)


class Root:
    def __init__(self, folder, file):
        self.folder, self.unpacked = folder, folder / "var/cache/cmtrace-unpacked-0"
        for name in ("proc", "sys"):
            (folder / name).mkdir(parents=True)
        shutil.copy(static_busybox(), folder)
        shutil.copy(file, folder / "cmtrace")

    def make(self, path, mode=0o755, owner=0):
        (folder := self.folder / path).mkdir(parents=True)
        folder.chmod(mode)
        os.chown(folder, owner, owner)

    def run(self, *arguments, env=(), prepare="", uid=0, status=0):
        script = _ENTER.format(prepare=prepare, user=f"--userspec={uid}:{uid}")
        argv = ["unshare", "--mount", "--net", "sh", "-ec", script, "sh", self.folder]
        argv += [*env, "/cmtrace", *arguments]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE_S)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    def traces_a_refusal(self, **options):
        done = self.run("--json", *KNOCK, status=1, **options)
        (event,) = map(json.loads, done.stdout.splitlines())
        assert "Connection refused" in done.stderr  # nc's own word for it
        return (event["comm"], event["errno"], event["cause"]) == (
            "busybox",
            "ECONNREFUSED",
            "no_listener",
        )

    def files(self):
        return {each for each in self.folder.glob("*/**/*") if each.is_file()}


@pytest.fixture
def root(dist, tmp_path):
    machine = os.uname().machine
    yield Root(tmp_path / "root", dist(machine) / f"cmtrace-{machine}")
    shutil.rmtree(tmp_path / "root")


def test_it_traces_a_refused_connect_and_unpacks_once(root):
    assert (root.folder / "cmtrace").stat().st_size <= 30 << 20
    assert root.traces_a_refusal()
    unpacked = {each: each.stat().st_ctime_ns for each in root.files()}
    assert "address_in_use" in root.run("demo").stdout
    assert {each: each.stat().st_ctime_ns for each in root.files()} == unpacked


def test_every_module_of_cmtrace_imports_and_every_library_has_its_licence(root):
    root.run("--version")
    (bundle,) = root.unpacked.iterdir()
    program = """if True:
        import cmtrace, importlib, pkgutil
        for each in pkgutil.walk_packages(cmtrace.__path__, "cmtrace."):
            importlib.import_module(each.name)
        print(open("/proc/self/maps").read())
    """
    maps = subprocess.check_output([bundle / "bin/python3", "-c", program], text=True)
    mapped = {Path(line.split()[-1]) for line in maps.splitlines() if ".so" in line}
    assert mapped and [each for each in mapped if bundle not in each.parents] == []

    licences = (bundle / "LICENSES").read_text()
    for name in ("cmtrace", "libbpf1", "libc6", "musl", "/usr/share/common-licenses/LGPL-2.1"):
        assert f"=\n{name}\n=" in licences
    assert "PYTHON SOFTWARE FOUNDATION LICENSE" in licences and "=\nclick-" in licences


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_command_gets_the_users_environment_mask_and_descriptors(root, in_memory):
    env = ["A=1\n2", "LD_LIBRARY_PATH=/a", "LD_PRELOAD=/b.so", "LD_DEBUG=all", "PYTHONHOME=/c"]
    env += ["CMTRACE_HIDDEN_LD_PRELOAD=mine", "SUDO_UID=1000", "SUDO_GID=1000"]
    root.make("var/cache")
    root.make("etc")
    (root.folder / "etc/ld.so.preload").write_text("/agent.so\n")
    script = "/busybox cat /proc/$$/environ; umask; /busybox id -u; /busybox ls /proc/$$/fd; :"
    prepare = f"umask 027; {READ_ONLY * in_memory}"
    done = root.run("--json", "--", "/busybox", "sh", "-c", script, env=env, prepare=prepare)

    assert "ld.so" not in done.stderr and "symbol=" not in done.stderr
    *variables, rest = done.stderr[done.stderr.index("A=1") :].split("\0")
    assert sorted(variables) == sorted(env)
    assert rest.partition("cmtrace:")[0].split() == ["0027", "1000", "0", "1", "2"]


@pytest.mark.parametrize("disk", [FULL, READ_ONLY, NOEXEC], ids=["full", "read-only", "noexec"])
def test_it_runs_from_memory_when_the_disk_will_not_do(root, disk):
    root.make("var/cache")
    assert "address_in_use" in root.run("demo", prepare=disk).stdout


@pytest.mark.parametrize(
    ("path", "mode", "owner"),
    [
        ("var", 0o775, 0),
        ("var/cache", 0o1777, 0),
        ("var/cache", 0o755, NOBODY),
        ("var/cache/cmtrace-unpacked-0", 0o700, NOBODY),
        ("var/cache/cmtrace-unpacked-0", 0o755, 0),
    ],
)
def test_root_keeps_out_of_a_folder_that_is_not_its_own_alone(root, path, mode, owner):
    root.make(path, mode, owner)
    root.make("home", owner=NOBODY)
    root.make("tmp", 0o1777)
    done = root.run("--version", env=["HOME=/home", "XDG_CACHE_HOME=/home", "TMPDIR=/tmp"])
    assert done.stdout == f"cmtrace {VERSION}\n" and root.files() == set()


def test_a_bundle_that_was_opened_to_others_is_no_longer_run(root):
    root.run("--version")
    (loader,) = root.unpacked.glob("*/libexec/cmtrace")
    loader.write_bytes(bytes(loader.stat().st_size))
    root.run("--version", status=126)
    root.unpacked.chmod(0o777)
    root.run("--version")


def test_runs_that_start_together_unpack_and_repair_one_bundle(root):
    def run_together():
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: root.run("explain", "no_listener"), range(3)))
        return {each: each.stat().st_size for each in root.files()}

    whole = run_together()
    (bundle,) = root.unpacked.iterdir()
    (bundle / "lib/libc.so.6").write_bytes(b"")
    shutil.rmtree(bundle / "lib/python3")
    assert run_together() == whole


def test_another_user_has_a_copy_of_their_own_or_a_remedy(root):
    said = root.run("--version", uid=NOBODY, status=126).stderr
    assert "/.cache: Permission denied" in said and "set XDG_CACHE_HOME" in said
    root.make("tmp", 0o1777)
    assert "needs root" in root.run(*KNOCK, uid=NOBODY, status=125).stderr
    root.make("home", owner=NOBODY)
    root.run("--version", env=["HOME=/home"], uid=NOBODY)
    copies = {
        str(each.parent.relative_to(root.folder)) for each in root.folder.rglob("cmtrace-un*")
    }
    assert copies == {"tmp", "home/.cache"}


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_copy_says_so(root, damage):
    contents = bytearray((root.folder / "cmtrace").read_bytes())
    contents[len(contents) // 2] ^= 1
    (root.folder / "cmtrace").write_bytes(contents[: 1 << 20] if damage == "cut" else contents)
    assert "cut short or damaged: copy it again" in root.run("--version", status=126).stderr
    assert root.files() == set()
