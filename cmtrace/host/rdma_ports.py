"""The ports of the RDMA devices, and their GID tables, as sysfs shows them."""

import socket
from pathlib import Path
from typing import NamedTuple

DEVICES = Path("/sys/class/infiniband")
#: By enum ib_gid_type.
GID_TYPES = {0: "IB", 1: "RoCE v1", 2: "RoCE v2"}
_ACTIVE = "ACTIVE"


class Gid(NamedTuple):
    """An entry of a port's table."""

    place: int
    gid: str | None
    type: str | None
    #: For RoCE.
    netdev: str | None


def _read(device: str, port: int, name: str) -> str | None:
    """An empty entry cannot be read, and a device may go at any moment."""
    try:
        return (DEVICES / device / f"ports/{port}/{name}").read_text().strip()
    except OSError, UnicodeError:
        return None


def netdev_of(device: str, port: int) -> str | None:
    """The interface under a RoCE port."""
    return _read(device, port, "gid_attrs/ndevs/0")


def is_active(device: str, port: int) -> bool:
    return _ACTIVE in (_read(device, port, "state") or "")


def down() -> list[tuple[str, int]]:
    """Each device and port that carries nothing."""
    ports = [(path.parts[-3], int(path.name)) for path in DEVICES.glob("*/ports/*")]
    return [port for port in ports if not is_active(*port)]


def gids(device: str, port: int) -> list[Gid]:
    """The entries that are in use."""
    found = []
    for place in sorted(int(path.name) for path in (DEVICES / device).glob(f"ports/{port}/gids/*")):
        raw = socket.inet_pton(socket.AF_INET6, _read(device, port, f"gids/{place}") or "::")
        if any(raw[8:]):  # on InfiniBand, an empty one still has the subnet's prefix
            netdev = _read(device, port, f"gid_attrs/ndevs/{place}")
            kind = _read(device, port, f"gid_attrs/types/{place}") or ""
            kind = kind.replace("IB/RoCE v1", "RoCE v1" if netdev else "IB")
            found.append(Gid(place, socket.inet_ntop(socket.AF_INET6, raw), kind or None, netdev))
    return found
