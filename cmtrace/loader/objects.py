"""The compiled objects that ship in the package, and what an engine must do with one."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

from cmtrace.errors import Unavailable
from cmtrace.host.syscalls import MACHINE
from cmtrace.loader.btf import Btf
from cmtrace.loader.hooks import Hook
from cmtrace.loader.maps import Map

DIRECTORY = Path(__file__).parents[1] / "_bpf"


class BpfObject(NamedTuple):
    name: str
    path: Path
    types: Btf


class Engine(Protocol):
    name: str

    def require(self, hooks: str) -> None:
        """Raises Unavailable if a quick try shows that this choice of --hooks cannot work."""

    def load(
        self, source: BpfObject, hooks: Sequence[Hook], maps: Mapping[str, Map], settings: bytes
    ) -> dict[Hook, int | OSError]:
        """Gives a descriptor for each hook's program, or the reason why it has none."""


@cache
def open_object(name: str, plain_loads: bool = False) -> BpfObject:
    """bpf/build.py says which objects have a second form, with plain loads."""
    path = DIRECTORY / f"{name}{'.plain' * plain_loads}.{MACHINE}.o"
    try:
        return BpfObject(name, path, Btf(path.read_bytes()))
    except FileNotFoundError:
        raise Unavailable(
            f"this installation has no probes for {MACHINE}",
            "install cmtrace with pip, on an x86-64 or arm64 host",
        ) from None
