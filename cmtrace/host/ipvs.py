"""The TCP services and connections of IPVS in the calling thread's namespace."""

import re
from typing import NamedTuple

from cmtrace.host import procnet
from cmtrace.host.conntrack import Ends
from cmtrace.host.netlink import Endpoint, packed, unpacked

_SERVER = r"-> (\S+) +(\w+) +(\d+)"


class Server(NamedTuple):
    endpoint: Endpoint
    #: Whether IPVS reaches it by NAT, and not by direct routing or a tunnel.
    nat: bool
    weight: int


def _spelt(address: str) -> str:
    """As the tables have it."""
    raw = packed(address)
    return raw.hex().upper() if len(raw) == 4 else raw.hex(":", 2)


def _endpoint(address: str, port: str) -> Endpoint:
    return unpacked(bytes.fromhex(address.strip("[]").replace(":", ""))), int(port, 16)


def _in_services(address: str, port: int) -> str:
    return f"[{_spelt(address)}]:{port:04X}" if ":" in address else f"{_spelt(address)}:{port:04X}"


def _in_connections(address: str, port: int) -> str:
    return f"{_spelt(address)} {port:04X}"


class Services:
    """Kept as text: a node may have thousands, of which one is wanted."""

    def __init__(self) -> None:
        try:
            self._text = "".join(procnet.table("ip_vs"))
        except FileNotFoundError:
            self._text = ""

    def servers(self, service: Endpoint) -> list[Server] | None:
        """None if there is no such service. One on port 0 takes every port."""
        for port in (service[1], 0) if self._text else ():
            start = self._text.find(f"\nTCP  {_in_services(service[0], port)} ")
            if start >= 0:
                block = re.compile(r"\n.*(\n  ->.*)*").match(self._text, start)
                return [
                    Server(_endpoint(*where.rsplit(":", 1)), method == "Masq", int(weight))
                    for where, method, weight in re.findall(_SERVER, block[0] if block else "")
                ]
        return None

    def has_server(self, server: Endpoint) -> bool:
        return bool(self._text) and f"-> {_in_services(*server)} " in self._text


def server_for(ends: Ends) -> Endpoint | None:
    """The real server that a client's connection to a service was given."""
    start = f"TCP {_in_connections(*ends.source)} {_in_connections(*ends.destination)} "
    for line in procnet.table("ip_vs_conn"):
        if line.startswith(start):
            return _endpoint(*line.split()[5:7])
    return None


def service_for(ends: Ends) -> Endpoint | None:
    """The service that a real server's answer to a client will seem to come from."""
    client, server = f"TCP {_in_connections(*ends.destination)} ", _in_connections(*ends.source)
    for line in procnet.table("ip_vs_conn"):
        if line.startswith(client) and line.split()[5:7] == server.split():
            return _endpoint(*line.split()[3:5])
    return None
