"""Kernel modules, which may come and go while a trace runs."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_MODULES = Path("/sys/module")


@cache
def _paths(name: str) -> tuple[Path, Path]:
    """Making them takes longer than asking the kernel, which is done ten times a second."""
    return _MODULES / name, _MODULES / name / "initstate"


def instance(name: str) -> int | None:
    """A number that differs for each time that the module is loaded. None until it is ready."""
    folder, state = _paths(name)
    try:
        number = folder.stat().st_ino
        # One that is built in has no state.
        return number if not state.exists() or state.read_text() == "live\n" else None
    except OSError:
        return None


def listed_built_in(name: str) -> bool:
    """By the kernel package's own list, which a container usually lacks."""
    try:
        return (
            f"/{name}.ko" in Path("/lib/modules", os.uname().release, "modules.builtin").read_text()
        )
    except OSError:
        return False


def is_loadable(name: str) -> bool:
    """Whether it is here as a module, and not built in. All that depend on it are then modules."""
    return _paths(name)[1].exists()


@cache
def _never_loaded(name: str) -> bool:
    return not Path("/proc/modules").exists() or listed_built_in(name)


def safe_to_use(name: str) -> bool:
    """Whether asking for what it provides is certain not to make the kernel load it."""
    return instance(name) is not None or _never_loaded(name)


class Arrivals:
    def __init__(self, names: Iterable[str]) -> None:
        self._known = {name: instance(name) for name in names}

    def since_last_look(self) -> list[str]:
        earlier, self._known = self._known, {name: instance(name) for name in self._known}
        return [name for name, now in self._known.items() if now and now != earlier[name]]
