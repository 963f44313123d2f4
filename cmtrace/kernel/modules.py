"""Kernel modules, which may come and go while a trace runs."""

from collections.abc import Iterable
from pathlib import Path

_MODULES = Path("/sys/module")


def instance(name: str) -> int | None:
    """A number that differs for each time that the module is loaded. None until it is ready."""
    try:
        number = (_MODULES / name).stat().st_ino
        state = _MODULES / name / "initstate"  # one that is built in has none
        return number if not state.exists() or state.read_text() == "live\n" else None
    except OSError:
        return None


class Arrivals:
    def __init__(self, names: Iterable[str]) -> None:
        self._known = {name: instance(name) for name in names}

    def since_last_look(self) -> list[str]:
        earlier, self._known = self._known, {name: instance(name) for name in self._known}
        return [name for name, now in self._known.items() if now and now != earlier[name]]
