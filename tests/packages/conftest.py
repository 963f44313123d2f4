"""The packages, built once, and guests that have nothing else of cmtrace's."""

import shutil
import subprocess
import sys
from functools import cache

import pytest

from tests.guest import boot, systems
from tests.guest.project import REPOSITORY

GUEST_PATIENCE_S = 30 * 60


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """Gives the folder of one machine's packages."""

    @cache
    def build(machine):
        folder = tmp_path_factory.mktemp("dist")
        command = [sys.executable, "-m", "package", "--output", folder, machine]
        subprocess.run(command, check=True, cwd=REPOSITORY)
        return folder

    return build


@pytest.fixture(scope="session")
def on_guest(dist, tmp_path_factory):
    """Runs a command beside dist/, deploy/ and these files. Gives the folder of its results."""

    def run(name, command, files=()):
        system, folder = systems.SYSTEMS[name], tmp_path_factory.mktemp(name)
        systems.build(system)
        shutil.copytree(dist(system.machine), folder / "project/dist")
        shutil.copytree(REPOSITORY / "deploy", folder / "project/deploy")
        (folder / "project/results").mkdir()
        for file in files:
            shutil.copy(file, folder / "project")
        with (folder / "log").open("wb") as log:
            guest = boot.start(system, folder, command, stdout=log, stderr=subprocess.STDOUT)
        try:
            guest.wait(GUEST_PATIENCE_S)
        finally:
            guest.kill()
        assert boot.fetch_results(folder) == 0, (folder / "log").read_text(errors="replace")
        return folder / "results"

    return run
