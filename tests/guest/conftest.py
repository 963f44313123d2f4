"""The guests boot as the session starts, and run beside the other tests."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.guest import kernels
from tests.guest.boot import REPOSITORY, boot

PATIENCE_S = 20 * 60
#: Runs a command to which the folder $0 looks like this kernel's modules, where BCC seeks headers.
_AS_OURS = """
mkdir -p /lib/modules
mount -t tmpfs none /lib/modules
ln -s "$0" "/lib/modules/$(uname -r)"
exec "$@"
"""


class Guest:
    def __init__(self, kernel, folder):
        self.kernel, self.folder = kernel, folder
        self.log = folder / "log"
        self._process = None

    def run(self):
        """One boot runs the live scenarios with each kind of hook, and then RDMA."""
        kernels.unpack(self.kernel)
        cache = {"CACHE_DIRECTORY": str(self.folder / "bcc")}
        if self.kernel.with_headers:
            modules = self.kernel.root / "lib/modules" / self.kernel.release
            command = ["unshare", "--mount", "sh", "-ec", _AS_OURS, modules]
            command += [sys.executable, "-m", "tests.guest.precompile"]
            subprocess.run(command, env=os.environ | cache, cwd=REPOSITORY, check=True)
        command = ["env", f"CACHE_DIRECTORY={cache['CACHE_DIRECTORY']}", f"KEEP={self.folder}"]
        command += [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
        command += ["--hooks", "fentry,kprobe" + ",bcc" * self.kernel.with_headers]
        command += [f"--junitxml={self.folder}/junit.xml", "tests/live", "tests/rdma"]
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "start_new_session": True,
        }
        self._process = boot(self.kernel, command, self.folder, **options)
        with self._process, self.log.open("wb", buffering=0) as log:
            log.writelines(self._process.stdout)
        return self._process.returncode

    def stop(self):
        if self._process and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)


_guests = {}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "guest" in item.fixturenames)


def pytest_collection_finish(session):
    chosen = [item for item in session.items if "guest" in item.fixturenames]
    if session.config.option.collectonly or not chosen:
        return
    pool = ThreadPoolExecutor()
    for kernel in dict.fromkeys(item.callspec.params["guest"] for item in chosen):
        guest = Guest(kernel, session.config._tmp_path_factory.mktemp(kernel.series))
        _guests[kernel] = guest, pool.submit(guest.run)


def pytest_sessionfinish():
    for guest, _ in _guests.values():
        guest.stop()


@pytest.fixture(params=kernels.offered(), ids=lambda kernel: kernel.series)
def guest(request):
    """A guest that has finished."""
    guest, running = _guests[request.param]
    try:
        guest.status = running.result(PATIENCE_S)
    except TimeoutError:
        guest.stop()
        guest.status = running.result()
    return guest
