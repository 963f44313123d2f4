"""Runs a command in an emulated guest with no network card.

By hand: python -m tests.guest.boot 6.1 pytest tests/live/test_refusals.py
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.guest import kernels

REPOSITORY = Path(__file__).resolve().parents[2]
# These save a quarter of the time under emulation. QEMU is slow at AVX, and translates a program
# again for each address that it is loaded at.
_CPU = "Nehalem"
_KERNEL_FLAGS = "mitigations=off norandmaps init_on_alloc=0 rcupdate.rcu_expedited=1"


def boot(kernel, command, writable=None, **popen_options):
    """The guest sees this machine's files, and can change only those under `writable`."""
    kernels.unpack(kernel)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
    variables = [f"PATH={path}", "CMTRACE_GUEST=1", "CI=true", "PYTHONDONTWRITEBYTECODE=1"]
    options = ["--disable-kvm", "--force-9p", "--cpus", "1", "--memory", "2G", "--user", "root"]
    options += ["--cwd", str(REPOSITORY), "--append", _KERNEL_FLAGS, f"--qemu-opts=-cpu {_CPU}"]
    if writable:
        options += ["--rwdir", str(writable)]
    script = shlex.join(["env", *variables, *command])
    return subprocess.Popen(
        ["vng", "--run", kernel.image, *options, "--exec", script],
        env=os.environ | {"PATH": path},
        stdin=subprocess.PIPE,
        **popen_options,
    )


if __name__ == "__main__":
    by_series = {kernel.series: kernel for kernel in kernels.offered()}
    if len(sys.argv) < 3 or sys.argv[1] not in by_series:
        sys.exit(f"usage: python -m tests.guest.boot {'|'.join(by_series)} COMMAND...")
    sys.exit(boot(by_series[sys.argv[1]], sys.argv[2:], os.environ.get("WRITABLE")).wait())
