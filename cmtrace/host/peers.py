"""What is at the other end of a link."""

from contextlib import suppress
from typing import NamedTuple

from cmtrace.host import links, nsfs
from cmtrace.host.namespaces import Namespaces

PAIRS = ("veth", "netkit")
_WAYS_OUT = {
    None, "bond", "team", "dsa", "ipoib", "ppp", "tun", "macvtap", "ipvtap", "wireguard", "ovpn",
    "vxlan", "geneve", "gre", "gretap", "ip6gre", "ip6gretap", "ipip", "sit", "ip6tnl", "vti",
    "vti6", "xfrm",
}  # fmt: skip
_LOOPBACK = 1


class Device(NamedTuple):
    netns: int
    link: links.Link


def device_at(netns: int, ifindex: int | None) -> Device:
    """The calling thread must be in `netns`."""
    if not (link := links.link(ifindex or 0)):
        raise FileNotFoundError(f"netns {netns} has no device {ifindex}")
    return Device(netns, link)


def leads_out(link: links.Link) -> bool:
    """Whether what it sends leaves this kernel: a NIC, a tap, a tunnel, or a VLAN on one."""
    if link.kind == "vlan" and link.peer:
        lower = links.link(link.peer, link.peer_nsid)
        return lower is not None and lower.kind in _WAYS_OUT
    return link.kind in _WAYS_OUT and link.ifindex != _LOOPBACK


def peer_of(namespaces: Namespaces, device: Device) -> Device:
    """Moves the calling thread from the device's namespace to its peer's, or its parent's."""
    netns = netns_of_peer(namespaces, *device)
    namespaces.enter(netns)
    return device_at(netns, device.link.peer)


def netns_of_peer(namespaces: Namespaces, netns: int, link: links.Link) -> int:
    """The calling thread must be in `netns`, where the link is. Raises OSError if none is found.

    A link names it by an id. The kernel gives a namespace's id but not the reverse, so we try each.
    """
    if (wanted := link.peer_nsid) is None:
        return netns
    ids = namespaces.ids[netns]
    tried = {netns}

    def is_it(other: int) -> bool:
        if other in tried or other not in namespaces.paths:
            return False
        with suppress(OSError), nsfs.opened(namespaces.paths[other], other) as fd:
            nsid = links.nsid_of(fd)
            tried.add(other)
            ids[nsid] = other
            return nsid == wanted >= 0
        return False

    def among_known() -> int | None:
        placed = set(ids.values())
        return next(filter(is_it, sorted(namespaces.paths, key=placed.__contains__)), None)

    if wanted in ids and is_it(ids[wanted]):
        return ids[wanted]
    found = next(filter(is_it, namespaces.peers), None)
    if not (found := found or namespaces.search((netns, link.ifindex, wanted), among_known)):
        raise FileNotFoundError(f"no path leads to the other end of {link.name}")
    namespaces.peers.appendleft(found)
    return found
