"""Who has a port: for a request that is refused, and for a bind that fails."""

from cmtrace.model.addresses import WILDCARDS, is_loopback
from cmtrace.model.text import endpoint
from cmtrace.rdma.end import End, Stage
from cmtrace.rdma.ends import Ends
from cmtrace.rdma.host import Host

_DATAGRAM_SPACES = (0x0002, 0x0111)
_NAMED_AT_MOST = 4


def takes_any(address: str | None) -> bool:
    """To rdma_cm, loopback is a wildcard too."""
    return address in WILDCARDS or is_loopback(address)


def _clashes(ours: str | None, theirs: str | None) -> bool:
    if (":" in (ours or "")) != (":" in (theirs or "")):
        return "::" in (ours, theirs)
    return ours == theirs or takes_any(ours) or takes_any(theirs)


class Holders:
    def __init__(self, ends: Ends, host: Host) -> None:
        self._ends, self._host = ends, host

    def names(self, ends: list[End]) -> list[str]:
        named = (f"{endpoint(end.laddr, None)} ({end.named})" for end in ends)
        return list(dict.fromkeys(named))[:_NAMED_AT_MOST]

    def in_the_way_of(self, end: End) -> list[End]:
        others = self._ends.holding(end.lport, end.netns)
        return [
            other
            for other in others
            if other is not end and other.port_space == end.port_space
            if _clashes(end.laddr, other.laddr)
        ]

    def listeners(self, request: End) -> list[End]:
        space = (request.service_id or 0) >> 16
        return [each for each in self._any_listeners(request) if each.port_space == space]

    def open_elsewhere(self, request: End) -> str | None:
        """For a request that found no listener on its device."""
        if not (port := request.lport):
            return None
        in_its_space = self.listeners(request)
        if listeners := [e for e in in_its_space if e.device != request.device]:
            devices = " and ".join(sorted({each.device or "other devices" for each in listeners}))
            where = f"{devices} only, at {', '.join(self.names(listeners))}"
            return f"the request came on {request.device}, and port {port} is open on {where}"
        if others := [e for e in self._any_listeners(request) if e not in in_its_space]:
            sort = "datagrams" if others[0].port_space in _DATAGRAM_SPACES else "connections"
            same_sort = (sort == "datagrams") == bool(
                request.request and request.request.name != "REQ"
            )
            use = "another of RDMA's port spaces" if same_sort else f"RDMA {sort}"
            return f"port {port} is open for {use} only, at {', '.join(self.names(others))}"
        if (owner := self._host.tcp_listener(port)) is not None:
            return f"port {port} is open for TCP only" + f" ({owner})" * bool(owner)
        return None

    def _any_listeners(self, request: End) -> list[End]:
        others = self._ends.holding(request.lport, request.netns)
        return [other for other in others if other.stage is Stage.LISTENING]
