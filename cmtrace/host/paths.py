"""Follows a TCP packet through this kernel's routes, wiring and NAT, as they are now.

It knows nothing of filters, so a path goes on past a rule that drops the packet. Nor does it see
marks, conntrack's zones, or a redirect by tc, XDP or TPROXY.
"""

from contextlib import suppress
from typing import NamedTuple

from cmtrace.host import conntrack, ipvs, links, netlink, procnet, routes
from cmtrace.host.conntrack import Ends
from cmtrace.host.namespaces import Namespaces, on_own_thread
from cmtrace.host.netlink import Endpoint
from cmtrace.host.peers import Device, device_at
from cmtrace.host.wiring import End, Frame
from cmtrace.model.addresses import WILDCARDS

_MOST_HOPS = 16
_BR_NF_CALL_IPTABLES, _BR_NF_CALL_IP6TABLES = 36, 37


class Route(NamedTuple):
    netns: int
    device: str
    kind: str | None
    #: None if the destination is on the link.
    next_hop: str | None


class Entry(NamedTuple):
    """The packet as it came to a namespace's netfilter hooks."""

    netns: int
    #: As rules see it, so a bridge and not its port. 0 at the sender.
    ifindex: int
    source: Endpoint
    destination: Endpoint


class Path(NamedTuple):
    #: Each route out of a namespace, the sender's first. Local delivery is not one.
    routes: tuple[Route, ...]
    #: The namespace that holds the destination, which may be the sender's.
    arrives: int | None
    #: It leaves this kernel after the last route. With neither: a dead end, or we cannot tell.
    leaves: bool
    #: After all NAT that was found.
    source: Endpoint
    destination: Endpoint
    #: The address asked for is translated or is an IPVS service, even if the real one is unknown.
    virtual: bool
    #: Where conntrack had no entry for it. A SYN that was dropped or reset leaves none, so a rule
    #: there may have sent it elsewhere than the rest of the path says.
    entries: tuple[Entry, ...]
    #: The receiving devices on the way that have an XDP program.
    xdp: tuple[str, ...]


def _services(namespaces: Namespaces, netns: int) -> ipvs.Services:
    return namespaces.recent.get(("ipvs", netns), ipvs.Services)


def _forwards_ipv6(netns: int, iif: int) -> bool:
    """Unlike IPv4's, its routing does not ask."""
    return bool(
        procnet.setting("ipv6/conf/all/forwarding")
        or procnet.setting(f"ipv6/conf/{device_at(netns, iif).link.name}/force_forwarding")
    )


class _Walk:
    def __init__(self, namespaces: Namespaces, ends: Ends) -> None:
        self._namespaces, self._ends = namespaces, ends
        self._ipv6 = ":" in ends.destination[0]
        self._routes: list[Route] = []
        self._entries: list[Entry] = []
        self._xdp: list[str] = []
        self._arrives: int | None = None
        self._leaves = self._virtual = False

    def run(self, netns: int, iif: int) -> Path:
        with suppress(OSError):
            self._namespaces.enter(netns)
            while len(self._routes) < _MOST_HOPS and (taken_by := self._hop(netns, iif)):
                netns, iif = taken_by.netns, taken_by.link.ifindex
        return Path(
            tuple(self._routes),
            self._arrives,
            self._leaves,
            *self._ends,
            self._virtual,
            tuple(self._entries),
            tuple(self._xdp),
        )

    def _hop(self, netns: int, iif: int) -> Device | None:
        """Through one namespace, to the device that takes the packet in next."""
        before = self._ends
        tracked = self._translate(netns, iif)
        route = self._route(before.source, iif)
        if self._ends.destination == before.destination:
            services = _services(self._namespaces, netns)
            servers = services.servers(before.destination)
            if servers is not None and (route.type == "local" or not iif):
                self._virtual = True
                real = ipvs.server_for(before)
                if not real or not any(each.nat for each in servers if each.endpoint == real):
                    return None
                self._ends = self._ends._replace(destination=real)
                route, iif = routes.get(real[0]), 0
            elif self._ends == before:
                self._answer_as_service(services, tracked)
        if route.type == "local":
            self._arrives = netns
        if route.type != "unicast" or (iif and self._ipv6 and not _forwards_ipv6(netns, iif)):
            return None
        return self._send(device_at(netns, route.ifindex), route)

    def _translate(self, netns: int, iif: int) -> bool:
        """Says whether conntrack had an entry."""
        if not (after := conntrack.translated(self._ends)):
            self._entries.append(Entry(netns, iif, *self._ends))
            return False
        self._virtual |= after.destination != self._ends.destination
        self._ends = after
        return True

    def _answer_as_service(self, services: ipvs.Services, tracked: bool) -> None:
        """IPVS gives a real server's answer the service's address."""
        if not services.has_server(self._ends.source):
            return
        # With this setting, IPVS keeps conntrack's entry up to date, which is quicker to ask.
        if tracked and procnet.setting("ipv4/vs/conntrack"):
            return
        if service := ipvs.service_for(self._ends):
            servers = services.servers(service) or ()
            if any(each.nat for each in servers if each.endpoint == self._ends.source):
                self._ends = self._ends._replace(source=service)

    def _route(self, source: Endpoint, iif: int) -> routes.Decision:
        """It comes after the destination's translation, and before the source's."""
        (saddr, sport), (daddr, dport) = source, self._ends.destination
        oif = 0
        if daddr.startswith("fe80:") and not iif:
            devices = {each.ifindex for each in links.addresses() if each.address == saddr}
            if len(devices) != 1:
                return routes.Decision("unknown")
            (oif,) = devices
        route = routes.get(daddr, saddr, iif=iif, oif=oif, sport=sport, dport=dport)
        # The reverse path filter refuses a packet, yet its destination may be here.
        if iif and route.type == "blackhole" and (plain := routes.get(daddr)).type == "local":
            return plain
        return route

    def _send(self, device: Device, route: routes.Decision) -> Device | None:
        self._routes.append(Route(device.netns, device.link.name, device.link.kind, route.gateway))
        saddr, sport = self._ends.source
        if saddr in WILDCARDS and route.preferred_source:
            self._ends = self._ends._replace(source=(route.preferred_source, sport))
        frame = Frame(self._namespaces, route.gateway or self._ends.destination[0], self._diverted)
        try:
            end = frame.send(device)
        finally:
            self._xdp += frame.xdp
        self._leaves = end is End.LEAVES
        return end if isinstance(end, Device) else None

    def _diverted(self, bridge: Device) -> bool:
        """With br_netfilter, NAT sees bridged frames. One with a new destination is routed anew."""
        name, own = ("ip6", _BR_NF_CALL_IP6TABLES) if self._ipv6 else ("ip", _BR_NF_CALL_IPTABLES)
        for_all = procnet.setting(f"bridge/bridge-nf-call-{name}tables")
        if for_all is None or not (for_all or any(netlink.attributes(bridge.link.settings)[own])):
            return False
        after = conntrack.translated(self._ends)
        if after and after.destination != self._ends.destination:
            return True
        before = self._ends
        tracked = self._translate(bridge.netns, bridge.link.ifindex)
        if self._ends == before:
            self._answer_as_service(_services(self._namespaces, bridge.netns), tracked)
        return False


def follow(
    namespaces: Namespaces, netns: int, source: Endpoint, destination: Endpoint, iif: int = 0
) -> Path:
    """From a socket at either end of a connection, or else from its coming in by `iif`."""
    if (":" in source[0]) != (":" in destination[0]):
        return Path((), None, False, source, destination, False, (), ())
    return on_own_thread(lambda: _Walk(namespaces, Ends(source, destination)).run(netns, iif))


def conntrack_state(namespaces: Namespaces, netns: int) -> conntrack.State | None:
    """None where conntrack is not loaded, or we cannot look."""
    return namespaces.inside(netns, conntrack.state)


def ipvs_service(namespaces: Namespaces, netns: int, address: str, port: int) -> int | None:
    """How many of its real servers have a weight above 0. None if no such service is seen."""
    services = namespaces.inside(netns, lambda: _services(namespaces, netns))
    servers = services.servers((address, port)) if services else None
    return None if servers is None else sum(server.weight > 0 for server in servers)
