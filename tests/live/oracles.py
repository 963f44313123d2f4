"""The kernel's own word on which rule dropped a packet, in the form of an event's `rule`."""

import json
import re
import socket
import struct
from contextlib import suppress

from cmtrace.host.netlink import NETFILTER, attributes, text
from tests.live.actors import family_of
from tests.live.networks import LAN, WAN
from tests.live.world import BEYOND, CLIENT

_NFNLGRP_NFTRACE = 9
_TABLE, _CHAIN, _HANDLE, _TYPE, _VERDICT, _POLICY = 1, 2, 3, 4, 5, 16
_BY_POLICY, _NF_DROP = 1, 0
_FAMILIES = {1: "inet", 2: "ip", 5: "netdev", 7: "bridge", 10: "ip6"}
#: For the raw table.
IPTABLES_TRACING = "-I PREROUTING -p tcp --syn -j TRACE\n-I OUTPUT -p tcp --syn -j TRACE\n"
TRACING = """table inet tracing {
    chain arriving { type filter hook prerouting priority -999; tcp flags syn meta nftrace set 1; }
    chain leaving { type filter hook output priority -999; tcp flags syn meta nftrace set 1; }
}
"""


def send_syn(address, port, source_port, ttl=64, tos=0, mark=0):
    """A veth delivers within the call, so the SYN has met its fate when this returns."""
    with socket.socket(family_of(address)) as connection:
        if ":" in address:
            connection.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, ttl)
            connection.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, tos)
        else:
            connection.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, ttl)
            connection.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        connection.bind(("", source_port))
        connection.setblocking(False)
        connection.connect_ex((address, port))


def know_all_neighbours(world):
    """So that no SYN waits for ARP."""
    links = ((world.near, CLIENT, "wan0", WAN), (world.far, BEYOND, "lan0", LAN))
    for host, own, device, gateway in links:
        ends = (host, "eth0", gateway), (world.router, device, own)
        for (side, name, addresses), (other, other_name, _) in (ends, ends[::-1]):
            mac = other.run("ip", "-brief", "link", "show", other_name).split()[2]
            side.ip(*(f"neigh replace {addresses[ip]} lladdr {mac} dev {name}" for ip in (4, 6)))


def _number(content):
    return int.from_bytes(content, "big")


class Trace:
    """The messages that `nft monitor trace` prints. They are queued before the packet is freed."""

    def __init__(self, namespace):
        self._namespace = namespace
        self._link = namespace.inside(
            lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETFILTER)
        )
        self._link.bind((0, 1 << _NFNLGRP_NFTRACE - 1))
        self._link.setblocking(False)

    def close(self):
        self._link.close()

    def _drops(self):
        with suppress(BlockingIOError):
            while message := self._link.recv(1 << 16):
                found = attributes(message[: struct.unpack_from("I", message)[0]], 20)
                by_policy = _number(found[_TYPE]) == _BY_POLICY
                verdict = (
                    found[_POLICY] if by_policy else attributes(found.get(_VERDICT, b"")).get(1)
                )
                if verdict and _number(verdict) & 0xFF == _NF_DROP:
                    handle = None if by_policy else _number(found[_HANDLE])
                    yield _FAMILIES[message[16]], text(found[_TABLE]), text(found[_CHAIN]), handle

    def dropper(self, through_iptables=False):
        """Of the one SYN since the last call, if it was dropped."""
        if not (drops := [*self._drops()]):
            return None
        ((family, table, chain, handle),) = drops
        run = self._namespace.run
        if not through_iptables:
            listing = run("nft", "--handle", "--stateless", "list", "chain", family, table, chain)
            found = re.search(rf"^\t\t(.*) # handle {handle}$", listing, re.MULTILINE)
            return f"{family} {table} {chain}: {found[1] if handle else 'policy drop'}"
        tool = "iptables" if family == "ip" else "ip6tables"
        listed = json.loads(run("nft", "--json", "list", "chain", family, table, chain))["nftables"]
        handles = [None, *(each["rule"]["handle"] for each in listed if "rule" in each)]
        lines = run(f"{tool}-nft", "-t", table, "-S", chain).splitlines()
        return f"{tool} -t {table} {lines[handles.index(handle)]}"


class LegacyCounters:
    """iptables-legacy has no such trace, but each of its rules and policies counts."""

    def __init__(self, namespace, ip):
        self._namespace, self._tool = namespace, f"ip{'6' * (ip == 6)}tables-legacy"
        self._counts = {}

    def dropper(self):
        earlier, self._counts = self._counts, {}
        for number, line in enumerate(self._namespace.run(f"{self._tool}-save", "-c").splitlines()):
            if line.startswith("*"):
                table = f"{self._tool} -t {line[1:]}"
            elif found := re.fullmatch(r":(\S+) DROP \[(\d+):\d+\]", line):
                self._counts[number, f"{table} -P {found[1]} DROP"] = int(found[2])
            elif found := re.fullmatch(r"\[(\d+):\d+\] (.* -j (DROP|REJECT --\S+ \S+))", line):
                self._counts[number, f"{table} {found[2]}"] = int(found[1])
        risen = [key[1] for key, count in self._counts.items() if count > earlier.get(key, 0)]
        assert len(risen) <= 1, risen
        return risen[0] if risen else None
