"""Ports that are down and GIDs that have gone, or lately were, and what that did to an end."""

from dataclasses import dataclass, field

from cmtrace.events import NS_PER_S
from cmtrace.host.rdma_ports import Gid
from cmtrace.model.addresses import address_of_gid
from cmtrace.model.text import duration
from cmtrace.rdma.end import End, Failure, Hindrance

#: An outage is mentioned for this long after it has ended: a consumer notices by a time-out.
_RECALLED_NS = 60 * NS_PER_S
_MOST_GIDS = 4096
#: What an outage looks like to those who do not know of it.
_SYMPTOMS = (None, "abandoned", "no_reply", "disconnect_timeout", "local_error", "transport_error")
_SYMPTOMS_IN_RESOLVING = ("no_neighbor", "no_route", "no_rdma_device", "neighbor_changed")


@dataclass(slots=True)
class Outage:
    cause: str
    #: Such as "port 1 of mlx5_0".
    subject: str
    since_ns: int
    #: Whether it was found at the start, and so began earlier.
    is_older: bool = False
    until_ns: int | None = None
    netdev: str | None = None
    #: For a GID, its places in the table. Another interface may have the same address.
    places: set[int] = field(default_factory=set)

    def sentence(self, time_ns: int) -> str:
        is_port = self.cause == "port_down"
        if self.until_ns and self.until_ns <= time_ns:
            lasted = "" if self.is_older else f" for {duration(self.until_ns - self.since_ns)}"
            ago = duration(time_ns - self.until_ns)
            return (
                f"{self.subject} was {'down' if is_port else 'gone'}{lasted}, until {ago} earlier"
            )
        if self.is_older:
            return f"{self.subject} is {'down' if is_port else 'gone'}"
        ago = f" {duration(time_ns - self.since_ns)} earlier" * (time_ns > self.since_ns)
        return f"{self.subject} {'went down' if is_port else 'was removed'}{ago}"


class Outages:
    def __init__(self) -> None:
        self._ports: dict[tuple[str, int], Outage] = {}
        self._gids: dict[tuple[str | None, int | None, str | None], Outage] = {}

    def port_down(
        self, device: str, port: int, netdev: str | None, time_ns: int, is_older: bool = False
    ) -> None:
        known = self._ports.get((device, port))
        if not known or known.until_ns:
            subject = f"port {port} of {device}" + (f" ({netdev})" if netdev else "")
            outage = Outage("port_down", subject, time_ns, is_older, netdev=netdev)
            self._ports[device, port] = outage

    def port_up(self, device: str, port: int, time_ns: int) -> None:
        if outage := self._ports.get((device, port)):
            outage.until_ns = outage.until_ns or time_ns

    def ports_down(self, before_ns: int) -> list[tuple[str, int]]:
        down = (each for each in self._ports.items() if not each[1].until_ns)
        return [port for port, outage in down if outage.since_ns < before_ns]

    def gid_removed(
        self, device: str, port: int, entry: Gid, time_ns: int, is_older: bool = False
    ) -> None:
        outage = self._gids.pop((device, port, entry.gid), None)
        if not outage or outage.until_ns:
            subject = f"the address {address_of_gid(entry.gid)} of {entry.netdev or device}"
            outage = Outage("address_removed", subject, time_ns, is_older)
        outage.places.add(entry.place)
        self._gids[device, port, entry.gid] = outage
        if len(self._gids) > _MOST_GIDS:
            del self._gids[next(iter(self._gids))]

    def gid_added(self, device: str, port: int, entry: Gid, time_ns: int) -> None:
        if outage := self._gids.get((device, port, entry.gid)):
            outage.until_ns = outage.until_ns or time_ns

    def hindrance(self, end: End, now_ns: int) -> Hindrance | None:
        if not (outage := next((each for each in self._of(end) if not each.until_ns), None)):
            return None
        return Hindrance(outage.since_ns, Failure(outage.cause, outage.sentence(now_ns)))

    def explain(self, end: End, failure: Failure | None, time_ns: int) -> Failure | None:
        """What an end that finishes at this time, with this failure or with none, really met.

        A driver may tell of a dead port only after sends have failed, so a failure is also put
        down to an outage that is known to have begun just after it.
        """
        resolving = _SYMPTOMS_IN_RESOLVING if not end.request else ()
        if failure and failure.cause not in (*_SYMPTOMS, *resolving):
            return failure
        began_ns = time_ns if failure else end.closing_ns or time_ns
        for outage in self._of(end):
            if (outage.until_ns or time_ns) >= time_ns and (failure or outage.since_ns <= began_ns):
                errno = failure.errno if failure else None
                return Failure(outage.cause, outage.sentence(time_ns), errno)
        if failure and (earlier := self.recall(end, time_ns)):
            return failure._replace(detail=f"{failure.detail}; {earlier}")
        return failure

    def recall(self, end: End, time_ns: int) -> str | None:
        """A sentence on an outage that has ended a short while ago, within the end's life."""
        oldest_ns = max(time_ns - _RECALLED_NS, end.opened_ns or end.ready_ns or 0)
        recent = (each for each in self._of(end) if oldest_ns < (each.until_ns or 0) <= time_ns)
        return next((outage.sentence(time_ns) for outage in recent), None)

    def _of(self, end: End) -> list[Outage]:
        """The port's comes first, as a link that goes down takes its IPv6 addresses with it."""
        if not (self._ports or self._gids):
            return []
        if not end.device:  # an address that does not resolve has only an interface
            return [
                each for each in self._ports.values() if end.netdev and each.netdev == end.netdev
            ]
        port = self._ports.get((end.device, end.device_port or 0))
        gid = self._gids.get((end.device, end.device_port, end.lgid))
        is_its_gid = gid and (gid.is_older or end.gid_index in (None, *gid.places))
        return [outage for outage in (port, gid if is_its_gid else None) if outage]
