"""A copy of this checkout for one guest, and a way into its system without booting it."""

import shutil
import subprocess
from pathlib import Path

from tests.guest.systems import PROJECT, PYTHON

REPOSITORY = Path(__file__).resolve().parents[2]
ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/bin:/usr/sbin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "CMTRACE_GUEST": "1",
    "CACHE_DIRECTORY": f"{PROJECT}/bcc",
    "KEEP": f"{PROJECT}/results",
}
#: Enters the root $1 with the checkout $2. The headers in the root $3, of the release $4, look
#: like the running kernel's, as those are what BCC seeks.
_ENTER = f"""
root=$1 modules=$1/lib/modules/$(uname -r)
mount --bind "$2" "$root{PROJECT}"
mount --bind "$3/usr/src" "$root/usr/src"
links=$(cd "$3/lib/modules/$4" && find . -maxdepth 1 -type l -printf '%P=%l\\n')
for folder in dev lib/modules tmp; do mount -t tmpfs none "$root/$folder"; done
mknod "$root/dev/null" c 1 3
mount -t proc none "$root/proc"
mkdir "$modules"
for link in $links; do ln -s "${{link#*=}}" "$modules/${{link%%=*}}"; done
shift 4
exec unshare --root="$root" --wd={PROJECT} "$@"
"""


def copy_to(folder):
    ignored = shutil.ignore_patterns("__pycache__")
    for name in ("bench", "cmtrace", "deploy", "docs", "tests"):
        shutil.copytree(REPOSITORY / name, folder / name, ignore=ignored)
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, folder)
    (folder / "results").mkdir()


def run_python(system, folder, arguments, headers=None, input=None, python=PYTHON):
    """Runs a system's Python on this machine's kernel, which is far quicker than a guest."""
    headers = headers or system
    places = [system.root, folder, headers.root, headers.release]
    emulator = [] if system.architecture == "amd64" else [f"qemu-{system.machine}-static"]
    command = ["unshare", "--mount", "sh", "-ec", _ENTER, "sh", *places]
    command += [*emulator, python, *arguments]
    result = subprocess.run(command, env=ENVIRONMENT, input=input, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def prepare(system, folder, bcc=True):
    """Makes the copy, with all compiled that a guest would be slow at."""
    copy_to(folder)
    run_python(system, folder, ["-m", "compileall", "-q", "cmtrace"])
    run_python(system, folder, ["-m", "pytest", "--collect-only", "tests/live", "tests/rdma"])
    if bcc:
        said = run_python(system, folder, ["-m", "tests.guest.precompile"])
        assert "compiling the tcp probes" in said and "compiling the rdma probes" in said
