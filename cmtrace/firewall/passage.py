"""Which base chains may have dropped a packet, and in what order it met them."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from typing import NamedTuple

from cmtrace.firewall import facts
from cmtrace.firewall.rules import BaseChain
from cmtrace.firewall.view import (
    CONFIRMED,
    CONNTRACK_PRIORITY,
    DST_NAT,
    DST_NAT_DONE,
    LOOPBACK,
    SRC_NAT,
    SRC_NAT_DONE,
    Case,
    is_first,
)

_ROUTES = (
    ("ingress", "prerouting", "input"),
    ("ingress", "prerouting", "forward", "postrouting", "egress"),
    ("output", "postrouting", "egress"),
)
#: NAT runs all of its chains at one priority, whatever their own. The bit says that it has.
_NAT = {
    "prerouting": (-100, DST_NAT_DONE),
    "output": (-100, DST_NAT_DONE),
    "input": (100, SRC_NAT_DONE),
    "postrouting": (100, SRC_NAT_DONE),
}
_IPVS_PRIORITIES = {"input": 99, "output": -98}
_FIRST, _LAST = -(2**31), 2**31 - 1
_TRANSLATED = ("saddr", "sport", "daddr", "dport", "ct_status")


class Stage(NamedTuple):
    """A base chain, or else something that the kernel does itself."""

    #: The hook's place on the packet's route, and the priority. Equal ranks run in any order.
    rank: tuple[int, int, int]
    hook: str
    chain: BaseChain | None = None
    may_drop: bool = False
    rewrites: tuple[str, ...] = ()
    #: The packet may have gone by without it.
    optional: bool = False
    #: The packet seems to have passed it, but a reject's answer would make it seem so too.
    only_rejects: bool = False


def passages(case: Case, chains: Sequence[BaseChain]) -> Iterator[list[Stage]]:
    """The packet was dropped in one of these, having passed all that come before in it."""
    disguised = _hooks_that_a_reject_disguises(case)
    hooks = {*case.packet.hooks, *disguised}
    routes = [tuple(hook for hook in route if hook in hooks) for route in _ROUTES]
    for route in dict.fromkeys(routes):
        if route and not any(set(route) < set(other) for other in routes):
            stages = [
                stage._replace(only_rejects=True) if stage.hook in disguised else stage
                for stage in _ip_stages(case, chains, route)
            ]
            stages = _narrowed(case, chains, route, stages)
            yield sorted(filter(_matters, stages), key=lambda stage: stage.rank)
    if case.packet.bridged:
        for route in _bridge_routes(case):
            yield sorted(_chain_stages(chains, "bridge", route), key=lambda stage: stage.rank)


def _matters(stage: Stage) -> bool:
    table = stage.chain and stage.chain.table
    return not (table and stage.only_rejects) or table.may_reject or bool(table.unread)


def _hooks_that_a_reject_disguises(case: Case) -> set[str]:
    """To answer a packet, a reject gives it what it would only have had at a later hook."""
    packet, saddr = case.packet, case.packet.addresses.saddr
    if packet.ip_version == 6 and packet.device == LOOPBACK and "postrouting" in packet.hooks:
        return {"output"}.difference(packet.hooks)
    # A packet that has no route yet gets the one back to its source.
    routed = "forward" in packet.hooks or "output" in packet.hooks
    if routed and packet.arrived_by and not packet.bridged:
        back = saddr and case.facts.ask(facts.route, saddr).ifindex
        if not saddr or back == packet.route_device:
            return {"ingress", "prerouting"}.difference(packet.hooks)
    return set()


def _chain_stages(chains: Sequence[BaseChain], family: str, route: Sequence[str]) -> list[Stage]:
    def rank(chain: BaseChain) -> tuple[int, int, int]:
        priority = _NAT[chain.hook][0] if chain.type == "nat" else chain.priority
        return route.index(chain.hook), priority, 0

    chosen = [chain for chain in chains if chain.family == family and chain.hook in route]
    stages = []
    for (place, priority, _), group in groupby(sorted(chosen, key=rank), key=rank):
        equals = list(group)
        # Of equals, the one that was registered last runs first. Only a table's own handles tell.
        ordered = len({(chain.table, chain.type, chain.priority) for chain in equals}) == 1
        ordered &= priority not in (CONNTRACK_PRIORITY, -100, 100) or family != "ip"
        stages += [
            Stage((place, priority, -chain.handle if ordered else 0), chain.hook, chain)
            for chain in equals
        ]
    return stages


def _ip_stages(case: Case, chains: Sequence[BaseChain], route: Sequence[str]) -> Iterator[Stage]:
    packet, tracking = case.packet, case.packet.tracking
    for stage in _chain_stages(chains, "netdev", route):
        link = case.facts.link(packet.device)
        if not link:
            yield stage._replace(optional=True)
        elif stage.chain and any(fnmatchcase(link.name, each) for each in stage.chain.devices):
            yield stage

    called = case.facts.ask(facts.bridges_call_iptables, packet.ip_version) if packet.bridged else 1
    if called is None:
        return
    for stage in _chain_stages(chains, "ip", route):
        if stage.chain and stage.chain.type != "nat":
            yield stage._replace(optional=not called)
        elif tracking and tracking.state in ("new", "related"):
            # NAT's chains see only the first packet of a connection.
            done = bool(tracking.status & _NAT[stage.hook][1])
            if not (done and tracking.status & CONFIRMED):
                yield stage._replace(optional=done or not called, only_rejects=done)
    for place, hook in enumerate(route):
        for priority, may_drop, rewrites in _kernel_work(case, hook):
            yield Stage((place, priority, 0), hook, None, may_drop, rewrites)


def _kernel_work(case: Case, hook: str) -> Iterator[tuple[int, bool, tuple[str, ...]]]:
    """At what priority it works, whether it may drop the packet, and what it may change."""
    packet, tracking, ask = case.packet, case.packet.tracking, case.facts.ask
    if hook == "forward" and not packet.bridged:
        yield _FIRST, False, ("ttl",)
    if hook in ("prerouting", "output") and not tracking:
        yield CONNTRACK_PRIORITY, ask(facts.conntrack_may_have_dropped), ()
    if hook in _NAT and tracking and tracking.status & (SRC_NAT | DST_NAT):
        # What this host sends is routed again, and dropped if its new destination has no route.
        daddr = packet.addresses.daddr if hook == "output" else None
        lost = daddr is not None and not ask(facts.route, daddr, None, packet.mark or 0).ifindex
        yield _NAT[hook][0], lost, _TRANSLATED
    if hook in _IPVS_PRIORITIES and (ports := ask(facts.ipvs_ports)):
        served = packet.addresses.dport is None or bool(ports & {0, packet.addresses.dport})
        yield _IPVS_PRIORITIES[hook], served, _TRANSLATED
    if hook in ("input", "postrouting") and tracking and tracking.state in ("new", "related"):
        yield _LAST, ask(facts.conntrack_may_have_dropped), ()


def may_be_back(case: Case) -> bool:
    """Loopback, IPVS and VRFs pass a packet to a hook with the entry that it got earlier."""
    packet = case.packet
    if "prerouting" in packet.hooks and packet.arrived_by in (None, LOOPBACK):
        return True
    if ("output" in packet.hooks or "postrouting" in packet.hooks) and case.facts.ask(
        facts.ipvs_ports
    ):
        return True
    links = map(case.facts.link, {packet.arrived_by, packet.device, packet.route_device})
    return any(link and "vrf" in (link.kind, link.master_kind) for link in links)


def _narrowed(
    case: Case, chains: Sequence[BaseChain], route: Sequence[str], stages: list[Stage]
) -> list[Stage]:
    """Without what its conntrack entry shows that it had passed, or had yet to reach."""
    tracking = case.packet.tracking
    if not tracking or tracking.state == "untracked" or case.may_be_back:
        return stages
    first = translated = 0, _FIRST
    last = len(route), _LAST
    has_nat = any(chain.type == "nat" for chain in chains) and not case.packet.bridged
    for place, hook in enumerate(route):
        if hook in ("prerouting", "output"):
            first = place, CONNTRACK_PRIORITY
        if is_first(tracking) and hook in _NAT:
            priority, done = _NAT[hook]
            if tracking.status & done:
                translated = place, priority
            elif has_nat:
                last = min(last, (place, priority))
    return [
        stage._replace(only_rejects=True) if stage.rank[:2] < translated else stage
        for stage in stages
        if first <= stage.rank[:2] <= last
    ]


def _bridge_routes(case: Case) -> list[tuple[str, ...]]:
    """A bridge sets the packet's device to the port that it leaves by, or to the bridge."""
    came_by, device = case.facts.link(case.packet.arrived_by), case.facts.link(case.packet.device)
    entering, forwarding, sending = ("prerouting",), ("forward", "postrouting"), ("output",)
    if not device or case.packet.arrived_by is None:
        return [("prerouting", "input"), forwarding, (*sending, "postrouting")]
    if device.master_kind != "bridge":
        return [("prerouting", "input")]
    if device == came_by:
        return [entering, forwarding] if device.hairpin else [entering]
    if came_by and came_by.master == device.master:
        return [forwarding]
    return [(*sending, "postrouting")]
