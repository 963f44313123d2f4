"""The guests run beside the other tests, and each keeps a core busy."""

import os
import signal
import subprocess
import sys
from concurrent import futures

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
        self._process = self._running = None

    def start(self):
        self._running = self._running or futures.ThreadPoolExecutor().submit(self._run)

    def wait(self):
        futures.wait([self._running], PATIENCE_S)
        self.stop()
        self.status = self._running.result()

    def _run(self):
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
    kernels_chosen = dict.fromkeys(item.callspec.params["guest"] for item in chosen)
    for index, kernel in enumerate(kernels_chosen):
        _guests[kernel] = Guest(kernel, session.config._tmp_path_factory.mktemp(kernel.series))
        # The first has the most to do. One that lacks a core of its own would only slow it.
        if index == 0 or index + 1 < len(os.sched_getaffinity(0)):
            _guests[kernel].start()


def pytest_sessionfinish():
    for guest in _guests.values():
        guest.stop()


@pytest.fixture(params=kernels.offered(), ids=lambda kernel: kernel.series)
def guest(request):
    """A guest that has finished."""
    for guest in _guests.values():
        guest.start()
    _guests[request.param].wait()
    return _guests[request.param]
