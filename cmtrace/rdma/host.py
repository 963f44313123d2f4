"""Names what hook records only point to: owners, kernel modules and interfaces."""

from contextlib import suppress
from pathlib import Path

from cmtrace.model.memo import Memo
from cmtrace.rdma.ends import End
from cmtrace.session.owners import Owner, Owners, described

DEVICES = Path("/sys/class/infiniband")
_SYMBOLS = Path("/proc/kallsyms")


def netdev_of(device: str, port_number: int) -> str | None:
    """The interface under a RoCE port."""
    try:
        return (DEVICES / device / f"ports/{port_number}/gid_attrs/ndevs/0").read_text().strip()
    except (OSError, UnicodeError):
        return None


def _module_at(address: int) -> str | None:
    """None for a function that is built in, and where the kernel hides its addresses."""
    wanted = b"%016x " % address
    with suppress(OSError), _SYMBOLS.open("rb") as symbols:
        for line in symbols:
            if line.startswith(wanted):
                return line.partition(b"\t[")[2].rstrip(b"]\n").decode() or None
    return None


class LiveHost:
    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._modules = Memo(_module_at)
        self._netdevs: Memo[tuple[str, int], str | None] = Memo(lambda port: netdev_of(*port))

    def refresh(self) -> None:
        self._netdevs.clear()

    def name_owner(self, end: End) -> str:
        owner = self._owners.named[end.owner] if end.owner else Owner(comm=end.module)
        return described(owner)

    def module_of_owner(self, owner: bytes) -> str | None:
        named = self._owners.named[owner]
        return named.comm if named.uid is None else None

    def module_at(self, address: int) -> str | None:
        return self._modules[address]

    def netdev_of(self, device: str, port_number: int) -> str | None:
        return self._netdevs[device, port_number]
