"""The demo's RDMA cases: rping talks to itself, at this host's own addresses."""

import os
import random
import select
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv6Address
from pathlib import Path

from cmtrace.host import programs
from cmtrace.host.rdma_ports import DEVICES

_PATIENCE_S = 10


def _addresses_of(port: Path) -> list[str]:
    """A RoCE port has a GID for each address of its interface."""
    found = set()
    with suppress(OSError, ValueError):
        if "ACTIVE" in (port / "state").read_text():
            found = {IPv6Address(gid.read_text().strip()).ipv4_mapped for gid in _gids(port)}
    return sorted(str(address) for address in found if address)


def _gids(port: Path) -> list[Path]:
    """The table has up to a thousand entries, and fills from the start."""
    return [gid for index in range(16) if (gid := port / "gids" / str(index)).exists()]


def _addresses() -> list[str]:
    return next(filter(None, map(_addresses_of, sorted(DEVICES.glob("*/ports/*")))), [])


def available() -> bool:
    usable = os.access("/dev/infiniband/rdma_cm", os.R_OK | os.W_OK)
    return bool(usable and programs.find("rping") and _addresses())


def provoke() -> None:
    address, *others = _addresses()
    port = random.randrange(20000, 30000)
    with _server(address, port) as listening:
        # The port may be a real service's, and the demo must not connect to that.
        if not listening:
            return
        _run("-s", address, port)  # address_in_use
        for other in others[:1]:
            _run("-c", other, port)  # listener_mismatch
        _run("-c", address, port)
    _run("-c", address, port)  # no_listener


def _command(role: str, address: str, port: int) -> list[str]:
    return [str(programs.find("rping")), role, "-a", address, "-p", str(port), "-C", "1"]


def _run(role: str, address: str, port: int) -> None:
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(_command(role, address, port), capture_output=True, timeout=_PATIENCE_S)


@contextmanager
def _server(address: str, port: int) -> Iterator[bool]:
    # It says when it listens, but only a terminal makes it flush that.
    ours, theirs = os.openpty()
    server = subprocess.Popen([*_command("-s", address, port), "-d"], stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        yield _says(ours, b"rdma_listen")
        with suppress(subprocess.TimeoutExpired):
            server.wait(1)
    finally:
        server.kill()
        server.wait()
        os.close(ours)


def _says(terminal: int, words: bytes) -> bool:
    said, deadline = b"", time.monotonic() + _PATIENCE_S
    with suppress(OSError):  # EIO, once it has exited
        while words not in said:
            if not select.select([terminal], [], [], max(deadline - time.monotonic(), 0))[0]:
                break
            said += os.read(terminal, 4096)
    return words in said
