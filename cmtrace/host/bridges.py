"""What lies behind each port of a bridge, for when the bridge itself has not learnt it."""

from cmtrace.host import links
from cmtrace.host.holders import is_scoped
from cmtrace.host.namespaces import Namespaces
from cmtrace.host.peers import PAIRS, Device, device_at, leads_out, peer_of

_MOST_BRIDGES = 4


class Beyond:
    """Made within `on_own_thread()`, in the bridge's namespace. Ports are given by index."""

    def __init__(
        self, namespaces: Namespaces, bridge: Device, came_by: int = 0, depth: int = 1
    ) -> None:
        self._namespaces, self._depth = namespaces, depth
        self.ports_by_address: dict[str, set[int]] = {}
        self.ways_out: set[int] = set()
        #: Those that lead to something that we cannot see into.
        self.obscure: set[int] = set()
        for port in links.links(master=bridge.link.ifindex):
            if not port.carrier or port.ifindex == came_by or port.kind == "dummy":
                continue
            if leads_out(port):
                self.ways_out.add(port.ifindex)
            elif port.kind in PAIRS and depth <= _MOST_BRIDGES:
                try:
                    self._cross(Device(bridge.netns, port))
                except OSError:
                    self.obscure.add(port.ifindex)
                namespaces.enter(bridge.netns)
            else:
                self.obscure.add(port.ifindex)

    def _cross(self, device: Device) -> None:
        port = device.link
        held = links.addresses(port.peer_nsid)
        on_peer = [each.address for each in held if each.ifindex == port.peer]
        # IPv4 answers ARP for the addresses of any of its devices.
        found = {*on_peer, *(each.address for each in held if ":" not in each.address)}
        if all(map(is_scoped, on_peer)):  # so it may be another bridge's port
            netns, peer = peer_of(self._namespaces, device)
            if peer.master_kind == "bridge":
                bridge = device_at(netns, peer.master)
                further = Beyond(self._namespaces, bridge, peer.ifindex, self._depth + 1)
                found.update(further.ports_by_address)
                found.update(each.address for each in held if each.ifindex == peer.master)
                if further.ways_out:
                    self.ways_out.add(port.ifindex)
                if further.obscure:
                    self.obscure.add(port.ifindex)
            elif peer.master:
                self.obscure.add(port.ifindex)
        for address in found:
            self.ports_by_address.setdefault(address, set()).add(port.ifindex)
