"""Which namespaces have an address, however they are wired."""

from contextlib import suppress
from functools import partial

from cmtrace.host import links
from cmtrace.host.namespaces import Namespaces, on_own_thread
from cmtrace.model.addresses import is_loopback

_KEPT_S = 1


def is_scoped(address: str) -> bool:
    """Loopback and link-local addresses mean something else in each namespace."""
    return is_loopback(address) or address.startswith(("169.254.", "fe80:"))


def _census(namespaces: Namespaces) -> dict[str, list[tuple[int, int]]]:
    found: dict[str, list[tuple[int, int]]] = {}
    for netns in namespaces.all():
        with suppress(OSError):
            namespaces.enter(netns)
            for each in links.addresses():
                found.setdefault(each.address, []).append((netns, each.ifindex))
    return found


def devices_with(namespaces: Namespaces, address: str) -> list[tuple[int, links.Link]]:
    """Only for use within `on_own_thread()`. One that was added a moment ago may be missing."""
    found = []
    census = namespaces.recent.get("addresses", partial(_census, namespaces), _KEPT_S)
    for netns, ifindex in dict.fromkeys(census.get(address, ())):
        with suppress(OSError):
            namespaces.enter(netns)
            still = any(each[:2] == (ifindex, address) for each in links.addresses())
            if still and (link := links.link(ifindex)):
                found.append((netns, link))
    return found


def holders(namespaces: Namespaces, address: str) -> list[tuple[int, str]]:
    """Each namespace and device that has the address. None has a loopback or link-local one."""
    if is_scoped(address):
        return []

    def look() -> list[tuple[int, str]]:
        return [(netns, link.name) for netns, link in devices_with(namespaces, address)]

    return on_own_thread(lambda: namespaces.recent.get(("holders", address), look))
