"""The guests run beside the other tests, and each keeps a core busy."""

import os
import shlex
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.guest import boot, matrix, project, systems

PATIENCE_S, THOROUGH_PATIENCE_S = 60 * 60, 3 * 60 * 60
_PYTEST = ["python3", "-m", "pytest", "-q", "--tb=short", "--durations=5"]


def _boots(config):
    return matrix.MORE * config.getoption("--all") + matrix.CI


class Farm:
    """Runs the boots in turn, a few at once."""

    def __init__(self, config):
        self._folders = config._tmp_path_factory
        # A guest often waits for a timer, so there is one more than there are cores.
        workers = len(os.sched_getaffinity(0)) + 1
        # This machine's own tests take longest, so the guests give way to them.
        self._pool = ThreadPoolExecutor(workers, initializer=os.nice, initargs=(3,))
        self._host_done = threading.Event()
        self._pool.submit(self._host_done.wait)  # this machine's own tests are the first
        self._locks = {name: threading.Lock() for name in systems.SYSTEMS}
        self._projects, self._boots, self._processes = {}, {}, []
        self._with_bcc = {each.system for each in _boots(config) if each.may_use_bcc}
        self._stopped = False

    def start(self, chosen):
        if chosen.name not in self._boots:
            folder = self._folders.mktemp("boot")
            self._boots[chosen.name] = self._pool.submit(self._run, chosen, folder)

    def wait(self, chosen):
        """Gives the folder with the guest's log and results."""
        self._host_done.set()
        self.start(chosen)
        return self._boots[chosen.name].result()

    def project(self, name):
        """The checkout as prepared for a system, which is built first."""
        with self._locks[name]:
            if name not in self._projects:
                systems.build(systems.SYSTEMS[name])
                folder = self._folders.mktemp("project") / "project"
                project.prepare(systems.SYSTEMS[name], folder, name in self._with_bcc)
                self._projects[name] = folder
            return self._projects[name]

    def stop(self):
        self._stopped = True
        self._host_done.set()
        self._pool.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()

    def _run(self, chosen, folder):
        shutil.copytree(self.project(chosen.system), folder / "project")
        script = "; ".join(
            shlex.join([*_PYTEST, *arguments, f"--junitxml=results/{suite}.xml"])
            for suite, arguments in chosen.runs().items()
        )
        # With two CPUs, QEMU now and then runs a stale copy of code that the kernel has patched.
        # A kernel that dies of that before any program has run gets a second boot.
        for _ in range(2):
            self._boot(chosen, folder, ["sh", "-c", script])
            if self._stopped or boot.BOOTED.encode() in (folder / "log").read_bytes():
                break
        boot.fetch_results(folder)
        return folder

    def _boot(self, chosen, folder, command):
        system = systems.SYSTEMS[chosen.system]
        with (folder / "log").open("wb") as log:
            output = {"stdout": log, "stderr": subprocess.STDOUT}
            guest = boot.start(system, folder, command, chosen.cpus, chosen.kernel_flags, **output)
        self._processes.append(guest)
        patience_s = THOROUGH_PATIENCE_S if chosen.thorough else PATIENCE_S
        try:
            guest.wait(0 if self._stopped else patience_s)
        except subprocess.TimeoutExpired:
            guest.kill()


_FARM = pytest.StashKey()


def pytest_generate_tests(metafunc):
    if "chosen" in metafunc.fixturenames:
        metafunc.parametrize("chosen", _boots(metafunc.config), ids=lambda each: each.name)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: ("after_guests" in item.keywords, "farm" in item.fixturenames))


def pytest_collection_finish(session):
    users = [item for item in session.items if "farm" in item.fixturenames]
    if users and not session.config.option.collectonly:
        farm = session.config.stash[_FARM] = Farm(session.config)
        for item in users:
            if "chosen" in item.fixturenames:
                farm.start(item.callspec.params["chosen"])


def pytest_sessionfinish(session):
    if farm := session.config.stash.get(_FARM, None):
        farm.stop()


@pytest.fixture(scope="session")
def farm(request):
    return request.config.stash[_FARM]
