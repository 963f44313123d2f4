"""The systems that users run: each a Debian suite with its own kernel, libbpf and BCC."""

import fcntl
import hashlib
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from package import debian, wheels

_BCC = ["base-files", "coreutils", "dash", "libc-bin", "python3", "python3-bpfcc"]
_TO_BOOT = "base-passwd bash busybox-static grep iproute2 kmod mount util-linux"
_TOOLS = """
    conntrack ibverbs-providers ipset iptables ipvsadm libfabric-bin ncurses-base netbase
    nfs-kernel-server nftables nginx nvme-cli perftest rdmacm-utils
"""
_NODE_TOOLS = """
    catatonit crun dbus diffutils dpkg findutils init-system-helpers iptables man-db netbase
    nftables perl-base podman sed systemd
"""
#: No guest needs these, and they are most of the bytes.
_LEFT_OUT = ["./usr/share/doc", "./usr/share/man", "./usr/share/locale", "*/kernel/sound"]
_LEFT_OUT += [
    f"*/kernel/drivers/{name}"
    for name in ("gpu", "media", "net/ethernet", "net/wireless", "scsi", "staging", "usb")
]
_PYTHON_PACKAGES = """
    click msgspec prometheus-client pytest pytest-rerunfailures rich tabulate waitress
"""
#: Where a guest has this checkout.
PROJECT = "/opt/cmtrace"
#: It runs cmtrace and the tests. The suite's own, in /usr/bin, only runs BCC.
PYTHON = "/usr/local/bin/python3"
_LAUNCHER = f"#!{PYTHON}\nfrom cmtrace.cli import main\nmain()\n"


class System(NamedTuple):
    name: str
    suite: str
    architecture: str = "amd64"
    #: The suites of which the newest kernel is taken, if not its own.
    kernels: tuple[str, ...] = ()
    tools: str = _TOOLS
    #: Otherwise it has neither cmtrace nor pytest, as a user's host has not.
    runs_tests: bool = True

    @property
    def machine(self):
        return debian.MACHINES[self.architecture]

    @property
    def folder(self):
        return debian.CACHE / self.name

    @property
    def root(self):
        return self.folder / "root"

    @property
    def disk(self):
        return self.folder / "root.ext4"

    @property
    def release(self):
        (modules,) = (self.root / "lib/modules").iterdir()
        return modules.name


SYSTEMS = {
    system.name: system
    for system in (
        System("6.1", "bookworm"),
        System("6.12", "trixie"),
        System("newest", "sid", kernels=("sid", "trixie-backports")),
        System("arm64", "bookworm", "arm64"),
        # Debian 11's own libbpf is too old, and the tests need both engines.
        System("5.10", "bookworm", kernels=("bullseye",)),
        # Ubuntu 22.04 has the same BCC 0.18, and a libbpf as old.
        System("bullseye", "bullseye", tools="ibverbs-providers rdmacm-utils", runs_tests=False),
        System("node", "trixie", tools=_NODE_TOOLS, runs_tests=False),
    )
}


def _kernel(system):
    """The archive, and the packages of the kernel and its headers without the compiler."""
    meta = f"linux-image-{system.architecture}"
    suites = system.kernels or (system.suite,)
    source = debian.newest([debian.archive(each, system.architecture) for each in suites], meta)
    (image,) = [name for name in source.dependencies(meta) if name.startswith("linux-image-")]
    packages = [image, image.replace("-image-", "-headers-")]
    parts = re.compile(r"linux-(base|binary|modules|headers)-\d")
    packages += [
        part for each in packages for part in source.dependencies(each) if parts.match(part)
    ]
    return source, sorted({f"{name}={source.version(name)}" for name in packages})


def make_disk(folder, disk, size):
    """The file is sparse, so only what is in it takes room."""
    options = ["-q", "-t", "ext4", "-O", "^has_journal,^metadata_csum", "-d", folder]
    subprocess.run(["mke2fs", *options, disk, size], check=True, stdout=subprocess.DEVNULL)


def _install_python_packages(system, requirements):
    site = system.root / f"usr/local/lib/{debian.PYTHON}/dist-packages"
    wheels.install(requirements, debian.PYTHON_VERSION, system.machine, site)
    (system.root / PYTHON[1:]).parent.mkdir(exist_ok=True)
    (system.root / PYTHON[1:]).symlink_to(f"../../bin/{debian.PYTHON}")
    (site / "cmtrace.pth").write_text(f"{PROJECT}\n")
    (system.root / "usr/local/bin/cmtrace").write_text(_LAUNCHER)
    (system.root / "usr/local/bin/cmtrace").chmod(0o755)


def _compile_python(system, folder, seen_at):
    """A guest would be slow at it. Bytecode does not depend on the architecture."""
    arguments = ["-m", "compileall", "-qq", "-x", "/test/"]
    if folder.name == debian.PYTHON:
        subprocess.run([sys.executable, *arguments, "-d", seen_at, folder])
    elif system.architecture == "amd64":
        subprocess.run(["chroot", system.root, "/usr/bin/python3", *arguments, seen_at])


def _make_bootable(system, requirements):
    """Does the little that the guests need of the packages' own scripts."""
    root = system.root
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    for name in ("iptables", "ip6tables"):
        (root / "usr/sbin" / name).symlink_to(f"{name}-nft")
    for library in root.glob("usr/lib/libpsm1/libpsm_infinipath.so.1.*"):  # for libfabric
        (root / "usr/lib/libpsm_infinipath.so.1").symlink_to(f"libpsm1/{library.name}")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    if not (image := root / f"boot/vmlinuz-{system.release}").exists():
        shutil.copy(root / "lib/modules" / system.release / "vmlinuz", image)
    subprocess.run(["depmod", "-b", root, system.release], check=True)
    if system.runs_tests:
        _install_python_packages(system, requirements)
    for folder in (*root.glob("usr/lib/python3*"), *root.glob("usr/local/lib/python3*")):
        _compile_python(system, folder, f"/{folder.relative_to(root)}")
    make_disk(root, system.disk, "4G")


def build(system):
    """Only when Debian, or the recipe here, has changed."""
    debian.CACHE.mkdir(parents=True, exist_ok=True)
    with (debian.CACHE / f"{system.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        programs = debian.archive(system.suite, system.architecture)
        wanted = [*_BCC, *_TO_BOOT.split(), *system.tools.split()]
        parts = [(programs, programs.closure(wanted)), _kernel(system)]
        if system.runs_tests:  # with the C library that it needs, in place of the suite's
            pythons = debian.archive(debian.PYTHON_SUITE, system.architecture)
            parts += [(pythons, sorted({*pythons.closure([debian.PYTHON])} - {*parts[0][1]}))]
        if system.architecture != "amd64":  # for its BCC, outside a guest
            emulators = debian.archive(system.suite, "amd64")
            parts += [(emulators, [f"qemu-user-static={emulators.version('qemu-user-static')}"])]
        requirements = wheels.as_installed(_PYTHON_PACKAGES.split())
        recipe = [Path(file).read_text() for file in (__file__, debian.__file__)]
        contents = repr([recipe, requirements, [packages for _, packages in parts]])
        stamp = system.folder / hashlib.sha256(contents.encode()).hexdigest()
        if stamp.exists():
            return

        shutil.rmtree(system.folder, ignore_errors=True)
        for name in ("bin", "lib", "lib64", "sbin"):
            (system.root / "usr" / name).mkdir(parents=True)
            (system.root / name).symlink_to(f"usr/{name}")
        for source, packages in parts:
            source.unpack(packages, system.root, _LEFT_OUT)
        for name in ("dev", "proc", "sys", "run", "lib/modules", PROJECT[1:]):
            (system.root / name).mkdir(parents=True, exist_ok=True)
        _make_bootable(system, requirements)
        stamp.touch()
