"""Follows a frame from the device that sends it to the one that takes it in.

All of it is for use within `on_own_thread()`, as it enters each namespace on the way.
"""

from collections.abc import Callable
from enum import Enum
from functools import partial

from cmtrace.host import links, modules, neighbours, netlink, procnet, routes
from cmtrace.host.bridges import Beyond
from cmtrace.host.holders import devices_with
from cmtrace.host.links import Link
from cmtrace.host.namespaces import Namespaces
from cmtrace.host.peers import PAIRS, Device, device_at, leads_out, netns_of_peer, peer_of

_CHILDREN = ("macvlan", "ipvlan")
_MODE, _MACVLAN_BRIDGE, _IPVLAN_L2 = 1, 4, 0


class End(Enum):
    LEAVES = "leaves this kernel"
    UNKNOWN = "is lost, or we cannot tell"


def _mode(link: Link) -> int:
    return netlink.number(netlink.attributes(link.settings).get(_MODE, b""))


class Frame:
    """On its way to the next hop. Each method starts with the thread in its device's namespace."""

    def __init__(
        self, namespaces: Namespaces, next_hop: str, diverted: Callable[[Device], bool]
    ) -> None:
        """`diverted` says if NAT takes the frame from a bridge that was about to pass it on."""
        self._namespaces, self._next_hop, self._diverted = namespaces, next_hop, diverted
        self._mac: bytes | None = None
        self._sent_by: set[tuple[int, int]] = set()
        #: The receiving devices so far that have an XDP program.
        self.xdp: list[str] = []

    def send(self, device: Device) -> Device | End:
        """The device by which it reaches an IP stack. The thread is then in that namespace."""
        if not leads_out(device.link):
            self._mac = neighbours.mac_of(self._next_hop, device.link.ifindex)
        return self._transmit(device)

    def _transmit(self, device: Device) -> Device | End:
        netns, link = device
        if not link.carrier or (netns, link.ifindex) in self._sent_by:
            return End.UNKNOWN
        self._sent_by.add((netns, link.ifindex))
        if link.kind == "bridge":
            return self._switch(device, came_by=link.ifindex)
        if link.kind in PAIRS:
            return self._receive(peer_of(self._namespaces, device))
        if link.kind in _CHILDREN:
            return self._transmit_by_parent(device)
        return End.LEAVES if leads_out(link) else End.UNKNOWN

    def _receive(self, device: Device) -> Device | End:
        netns, link = device
        if link.xdp:
            self.xdp.append(link.name)
        if link.master_kind == "bridge":
            return self._switch(device_at(netns, link.master), came_by=link.ifindex)
        if link.master_kind not in (None, "vrf"):
            return End.UNKNOWN
        if not any(link.mac):  # netkit in its layer 3 mode
            return device
        if self._mac == link.mac:
            # An ipvlan shares its parent's MAC address, and comes first.
            child = self._child(device) if modules.instance("ipvlan") else None
            return child or device
        if not self._mac and self._answers(link):
            return device
        return self._child(device) or End.UNKNOWN

    def _answers(self, link: Link) -> bool:
        """Whether it would answer ARP or neighbour discovery for the next hop."""
        if ":" in self._next_hop:
            return any(each[:2] == (link.ifindex, self._next_hop) for each in links.addresses())
        route = routes.get(self._next_hop)
        if route.type == "unicast" and route.ifindex != link.ifindex:
            return any(
                procnet.setting(f"ipv4/conf/{name}/proxy_arp") for name in (link.name, "all")
            )
        return route.type == "local"

    def _child(self, parent: Device) -> Device | None:
        """The macvlan or ipvlan on this device that has the next hop's address."""
        for netns, link in devices_with(self._namespaces, self._next_hop):
            if link.kind in _CHILDREN and link.peer == parent.link.ifindex and link.up:
                self._namespaces.enter(netns)
                ours = netns_of_peer(self._namespaces, netns, link) == parent.netns
                if ours and self._mac in (None, link.mac):
                    return Device(netns, link)
        self._namespaces.enter(parent.netns)
        return None

    def _transmit_by_parent(self, device: Device) -> Device | End:
        link, parent = device.link, peer_of(self._namespaces, device)
        if link.kind == "ipvlan" or _mode(link) == _MACVLAN_BRIDGE:
            sibling = self._child(parent)
            if sibling and (link.kind == "ipvlan" or _mode(sibling.link) == _MACVLAN_BRIDGE):
                return sibling
            self._namespaces.enter(parent.netns)
        if link.kind == "ipvlan" and _mode(link) != _IPVLAN_L2:
            return End.UNKNOWN
        return self._transmit(parent)

    def _switch(self, bridge: Device, came_by: int) -> Device | End:
        own = bridge.link.ifindex
        port = neighbours.port_of(self._mac, own) if self._mac else None
        if came_by != own and not port and self._mac in (None, bridge.link.mac):
            port = own if self._mac or self._answers(bridge.link) else None
        if not (port := port or self._port_by_address(bridge, came_by)) or port == came_by:
            return End.UNKNOWN
        if port == own:
            return (self._mac not in (None, bridge.link.mac) and self._child(bridge)) or bridge
        if came_by != own and self._diverted(bridge):
            return bridge
        return self._transmit(device_at(bridge.netns, port))

    def _port_by_address(self, bridge: Device, came_by: int) -> int | None:
        """For a frame that the bridge would flood."""
        key = ("beyond", bridge.netns, bridge.link.ifindex, bridge.link.mac)
        beyond = self._namespaces.recent.get(key, partial(Beyond, self._namespaces, bridge))
        ports = beyond.ports_by_address.get(self._next_hop, set()) - {came_by}
        if ports or beyond.obscure - {came_by}:
            return ports.pop() if len(ports) == 1 else None
        return min(beyond.ways_out - {came_by}, default=None)
