"""Runs a command in an emulated guest that has no way to any network of this machine.

By hand: python -m tests.guest.boot 6.1 python3 -m pytest tests/live/test_queues.py
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from tests.guest import project, systems

# These save a quarter of the time under emulation. QEMU is slow at AVX, and translates a program
# again for each address that it is loaded at.
_KERNEL_FLAGS = "mitigations=off norandmaps init_on_alloc=0 rcupdate.rcu_expedited=1"
_MACHINES = {
    "x86_64": ("-M q35 -cpu Nehalem -vga none", "ttyS0"),
    "aarch64": ("-M virt -cpu cortex-a72", "ttyAMA0"),
}
BOOTED = "the guest has booted"
_DISK_MODULES = ("virtio_pci", "virtio_blk", "ext4")
_FIRST_STAGE = f"""#!/bin/busybox sh
busybox echo {BOOTED}
for module in /modules/*; do busybox insmod "$module"; done
busybox mount -t devtmpfs none /dev
until [ -e /dev/vdb ]; do busybox sleep 0.1; done
busybox mount -t ext4 /dev/vda /root
busybox mount -t ext4 /dev/vdb /root{systems.PROJECT}
busybox mount --move /dev /root/dev
exec busybox switch_root /root /bin/sh {systems.PROJECT}/init
"""
_SECOND_STAGE = """
export {variables}
mount -t proc none /proc
mount -t sysfs none /sys
mount -t cgroup2 none /sys/fs/cgroup
mount -t configfs none /sys/kernel/config 2>/dev/null || true
mount -t securityfs none /sys/kernel/security
mount -t tracefs none /sys/kernel/tracing
mkdir /dev/pts && mount -t devpts none /dev/pts
mount -t tmpfs none /run
mount -t tmpfs none /tmp
ln -s /proc/self/fd /dev/fd
ip link set lo up
"""
_LAST_STAGE = """
ulimit -n 4096
cd {project}
(setsid -w {command}; echo $? > results/status) </dev/null 2>&1 | cat
tail -n 30 /tmp/cmtrace-verifier-*.log 2>/dev/null
sync
busybox poweroff -f
"""
#: In place of the second stage, systemd sets the guest up, and runs the last stage as a unit.
_UNDER_SYSTEMD = """
[ $$ != 1 ] || {{
    touch /etc/machine-id  # or it would ask its first-boot questions
    cat > /etc/systemd/system/command.service <<END
[Unit]
Requires=basic.target dbus.service
After=basic.target dbus.service
[Service]
ExecStart=/bin/sh $0
StandardOutput=tty
TasksMax=infinity
END
    exec /lib/systemd/systemd --unit=command.service --show-status=error
}}
export {variables}
"""


def _make_initramfs(system, folder):
    tree = folder / "initramfs"
    for name in ("bin", "dev", "modules", "root"):
        (tree / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(system.root / "bin/busybox", tree / "bin")
    modprobe = ["modprobe", "-d", system.root, "-S", system.release, "--show-depends", "-a"]
    steps = subprocess.check_output([*modprobe, *_DISK_MODULES], text=True).splitlines()
    files = dict.fromkeys(step.split()[1] for step in steps if step.startswith("insmod"))
    for number, file in enumerate(files):
        shutil.copy(file, tree / f"modules/{number:02}-{Path(file).name}")
    (tree / "init").write_text(_FIRST_STAGE)
    (tree / "init").chmod(0o755)
    archive = "find . | cpio --quiet -o -H newc > ../initramfs.cpio"
    subprocess.run(archive, shell=True, cwd=tree, check=True)
    return folder / "initramfs.cpio"


def start(system, folder, command, cpus=1, kernel_flags="", cable=None, more=(), **popen_options):
    """The guest has the prepared checkout in `folder`/project. Its own disk never changes.

    It has a network card only with a `cable`: a MAC address, and a socket that carries its frames.
    `more` are arguments for QEMU.
    """
    variables = shlex.join(f"{name}={value}" for name, value in project.ENVIRONMENT.items())
    init = (_UNDER_SYSTEMD if "systemd" in system.tools.split() else _SECOND_STAGE) + _LAST_STAGE
    (folder / "project/init").write_text(
        init.format(variables=variables, project=systems.PROJECT, command=shlex.join(command))
    )
    systems.make_disk(folder / "project", folder / "project.ext4", "256M")
    board, console = _MACHINES[system.machine]
    flags = f"console={console} loglevel=3 panic=-1 {_KERNEL_FLAGS} {kernel_flags}"
    qemu = [f"qemu-system-{system.machine}", *board.split(), "-accel", "tcg", "-nic", "none"]
    qemu += more
    qemu += ["-smp", str(cpus), "-m", "3G", "-display", "none", "-serial", "stdio", "-no-reboot"]
    qemu += ["-kernel", system.root / f"boot/vmlinuz-{system.release}", "-append", flags]
    qemu += ["-initrd", _make_initramfs(system, folder)]
    qemu += ["-drive", f"file={system.disk},format=raw,if=virtio,snapshot=on"]
    qemu += ["-drive", f"file={folder}/project.ext4,format=raw,if=virtio,cache=unsafe"]
    if cable:
        qemu += ["-netdev", f"socket,id=cable,fd={cable.plug.fileno()}"]
        qemu += ["-device", f"virtio-net-pci,netdev=cable,mac={cable.mac},romfile="]
        popen_options["pass_fds"] = [cable.plug.fileno()]
    return subprocess.Popen(qemu, stdin=subprocess.DEVNULL, **popen_options)


def fetch_results(folder):
    """Copies what the guest left to `folder`/results. Gives the command's status, if it ended."""
    dump = ["debugfs", "-R", "rdump results .", "project.ext4"]
    subprocess.run(dump, cwd=folder, check=True, capture_output=True)
    status = folder / "results/status"
    return int(status.read_text()) if status.exists() else None


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--cpus", default=1)
@click.option("--kernel-flags", default="")
@click.option("--count-instructions", is_flag=True, help="Each takes a nanosecond of its clock.")
@click.argument("name", type=click.Choice([n for n, s in systems.SYSTEMS.items() if s.runs_tests]))
@click.argument("command", nargs=-1, required=True)
def main(cpus, kernel_flags, count_instructions, name, command):
    more = ["-icount", "shift=0,sleep=off"] * count_instructions
    command = ["env", *["CMTRACE_COUNTS_INSTRUCTIONS=1"] * count_instructions, *command]
    system = systems.SYSTEMS[name]
    systems.build(system)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        project.prepare(system, folder / "project")
        start(system, folder, command, cpus, kernel_flags, more=more).wait()
        status = fetch_results(folder)
    sys.exit("the guest died" if status is None else status)


if __name__ == "__main__":
    main()
