"""Python packages for another Python and machine than those that run this."""

import subprocess
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path


def as_installed(names: Iterable[str]) -> list[str]:
    """Each pinned to the version that is installed, and so tested, here."""
    return [f"{name}=={metadata.version(name)}" for name in names]


def install(requirements: Iterable[str], python_version: str, machine: str, site: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--only-binary=:all:", "--no-compile"]
    pip += [f"--platform=manylinux{age}_{machine}" for age in ("2014", "_2_28")]
    pip += [f"--python-version={python_version}", f"--target={site}"]
    subprocess.run([*pip, *requirements], check=True)
