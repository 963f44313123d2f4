"""Real container runtimes, on a host of their own: a network namespace, and mounts that keep what
is written in memory. So they use their usual paths, and leave nothing on this machine."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tests.live.actors import PATIENCE_S
from tests.live.world import eventually

ROOTFS = "/run/rootfs"
_NUMBERS = count()
_SETUP = f"""
mount -t tmpfs none /run
for folder in /etc /opt /var/lib; do
    layer=/run/layers$folder
    mkdir -p $layer/upper $layer/work
    mount -t overlay none -o lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work $folder
done
for folder in /dev/shm /etc/docker /var/lib/containers /var/lib/containerd; do
    mkdir -p $folder
    mount -t tmpfs none $folder
done
mkdir -p {ROOTFS}/bin
cp "$1" {ROOTFS}/bin/busybox
for name in sh nc sleep; do ln -s busybox {ROOTFS}/bin/$name; done
cat > /run/containers.conf <<END
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
conmon_path = ["$2"]
[engine.runtimes]
runc = ["$3"]
END
echo ready
read -r _
"""


def _program(name):
    path = shutil.which(name)
    assert path, f"{name} is missing: scripts/test unpacks it"
    return os.path.realpath(path)


def static_busybox():
    unpacked = Path(_program("podman")).parents[2] / "bin/busybox"
    return unpacked if unpacked.exists() else _program("busybox")


class Host:
    def __init__(self):
        #: Every container's cgroup is below this one.
        self.cgroup = f"/cmtrace-runtimes-{os.getpid()}-{next(_NUMBERS)}"
        programs = [static_busybox(), _program("conmon"), _program("runc")]
        argv = ["unshare", "--mount", "--net", "sh", "-ec", _SETUP, "sh", *programs]
        self._holder = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"ready\n"
        #: Runs a program on this host.
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--mount", "--net"]
        self.prefix += ["env", "CONTAINERS_CONF=/run/containers.conf"]
        self._daemons, self._last_steps = [], []

    def run(self, *argv, check=True, prefix=()):
        argv = [*self.prefix, *prefix, *map(str, argv)]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE_S)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def podman(self, name, script, *options, network="none", prefix=()):
        common = ["--name", name, "--network", network, "--cgroup-parent", self.cgroup]
        self._last_steps = [["podman", "rm", "--all", "--force", "--time=0"]]
        command = ["--rootfs", ROOTFS, "/bin/sh", "-c", script]
        return self.run("podman", "run", *common, *options, *command, prefix=prefix)

    @contextmanager
    def ctr(self, name, script, *options):
        """The container runs its script, and stays until the block ends."""
        common = ["--rm", "--cgroup", f"{self.cgroup}/default/{name}", "--env", "PATH=/bin"]
        command = ["--rootfs", ROOTFS, name, "sh", "-c", f"{script} && echo done && read -r _"]
        argv = [*self.prefix, "ctr", "run", *common, *options, *command]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
            try:
                assert client.stdout.readline() == b"done\n"
                yield
            finally:
                client.communicate(b"\n", PATIENCE_S)

    def start_daemon(self, argv, socket):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._daemons.append(subprocess.Popen([*self.prefix, *argv], **quiet))
        eventually(Path(f"/proc/{self._holder.pid}/root{socket}").exists, argv[0])

    def close(self):
        for argv in self._last_steps:
            self.run(*argv, check=False)
        for daemon in reversed(self._daemons):
            daemon.terminate()
            daemon.wait(PATIENCE_S)
        self._holder.communicate()
        eventually(self._remove_cgroups, "the containers' cgroups to be empty")

    def _remove_cgroups(self):
        root = Path("/sys/fs/cgroup")
        try:
            for top in (root / self.cgroup[1:], *root.glob(f"*{self.cgroup}")):
                for folder, _, _ in os.walk(top, topdown=False):
                    Path(folder).rmdir()
        except OSError:  # a runtime's monitor has yet to exit
            return False
        return True
