"""The facts of one failure, and the phrases that the sentences about it are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from signal import Signals
from typing import Any, NamedTuple

from cmtrace.events import NS_PER_S, Event
from cmtrace.firewall.finding import Finding
from cmtrace.host.netlink import Endpoint
from cmtrace.host.paths import Path
from cmtrace.model.text import duration, endpoint, plural
from cmtrace.session.owners import Owner, described
from cmtrace.tcp.listeners import Listener
from cmtrace.tcp.lookups import Lookups
from cmtrace.tcp.outcome import Outcome

LONG_SILENCE_NS = NS_PER_S
_ICMP_NAMES = {
    4: {
        (3, 0): "network unreachable",
        (3, 1): "host unreachable",
        (3, 2): "protocol unreachable",
        (3, 3): "port unreachable",
        (3, 9): "network prohibited",
        (3, 10): "host prohibited",
        (3, 13): "administratively prohibited",
        (11, 0): "time exceeded",
    },
    6: {
        (1, 0): "no route",
        (1, 1): "administratively prohibited",
        (1, 3): "address unreachable",
        (1, 4): "port unreachable",
        (1, 5): "source address failed policy",
        (1, 6): "reject route",
        (3, 0): "time exceeded",
    },
}


class Peer(NamedTuple):
    """The other end, on this kernel."""

    netns: int
    owner: Owner = Owner()
    cause: str | None = None
    unread_bytes: int = 0
    #: Whether it was found to be open still, after this end had failed.
    is_open: bool = False
    #: How its process was killed, if it was: see killing().
    death: str = ""


@dataclass(slots=True)
class Case:
    event: Event
    outcome: Outcome
    #: The record's sections, under the names of their structs in bpf/tcp.
    sections: dict[str, Any]
    #: On the monotonic clock, as the listeners' times are.
    time_ns: int
    lookups: Lookups

    # What the inquiry has found out.
    peer: Peer | None = None
    path: Path | None = None
    firewall: Finding | None = None
    #: Where NAT may have sent a request that conntrack has forgotten.
    nat_targets: Sequence[str] = ()

    @property
    def here(self) -> str:
        return endpoint(self.event.laddr, self.event.lport)

    @property
    def there(self) -> str:
        return endpoint(self.event.raddr, self.event.rport)

    @property
    def ends(self) -> tuple[Endpoint, Endpoint]:
        """This end and the other. A part that is not known is empty, or 0."""
        event = self.event
        return (event.laddr or "", event.lport or 0), (event.raddr or "", event.rport or 0)

    @property
    def call(self) -> str:
        return "bind" if self.outcome.has("in_bind") else self.event.event

    @property
    def retries(self) -> int:
        return getattr(self.event, "retries", None) or 0

    @property
    def syns(self) -> str:
        return plural(self.retries + 1, "SYN")

    @property
    def target(self) -> str:
        """Where the packet was going when it was dropped, which DNAT may have changed."""
        event, to = self.event, self.sections.get("destination")
        server = self.here if event.role == "server" else self.there
        if not to or self.outcome.has("drop_of_reply") or event.count > 1:
            return server
        found = endpoint(to.address, to.port)
        return server if found == server else f"{found} (after DNAT)"

    @property
    def packet(self) -> str:
        if self.outcome.is_of_connection:
            return "its traffic"
        if self.outcome.has("drop_of_reply"):
            return f"the SYN-ACK from {self.target}"
        return f"the {'last ACK' if self.event.event == 'accept' else 'SYN'} to {self.target}"

    @property
    def icmp(self) -> str:
        if not (icmp := self.sections.get("icmp_error")):
            return "an ICMP error"
        version = 6 if ":" in (self.event.raddr or self.event.laddr or "") else 4
        name = _ICMP_NAMES[version].get((icmp.type, icmp.code), "error")
        sender = "" if icmp.sender == "::" else f" from {icmp.sender}"
        return f"ICMP {name} (type {icmp.type}, code {icmp.code}){sender}"

    @property
    def earlier_drops(self) -> str:
        if not (earlier := self.sections.get("earlier_drops")):
            return ""
        packets = plural(earlier.drops, "earlier packet")
        return f"; this host dropped {packets} of it ({earlier.reason or 'a full queue'})"

    @property
    def silence(self) -> str:
        idle_ns = self.sections["totals"].idle_ns
        return f" after {duration(idle_ns)} of silence" if idle_ns >= LONG_SILENCE_NS else ""

    def amount(self, total: str) -> str:
        """One of a close's counts of bytes."""
        return plural(getattr(self.sections["totals"], total), "byte")

    def place_drop(self, hook: str | None) -> None:
        """The drop's device is the one that the packet came by, until it is on its way out."""
        if not (site := self.sections.get("drop_site")):
            return
        if hook in ("prerouting", "input"):
            site.out_device = ""  # a reject gives the packet a route, back to its sender
        leaving = hook in ("output", "postrouting", None)
        first, second = (site.out_device, site.in_device)[:: 1 if leaving else -1]
        self.event.drop_hook, self.event.drop_device = hook, first or second or None

    def netns_name(self, netns: int) -> str:
        return "this namespace" if netns == self.event.netns else self.lookups.name(netns)

    def listeners(self) -> Sequence[Listener]:
        """Those on the port in question, also the recently closed."""
        if to := self.sections.get("destination"):
            return self.lookups.listeners.on_port(to.netns, to.port)
        return self.lookups.listeners.on_port(self.event.netns or 0, self.event.lport or 0)

    def open_listeners(self) -> list[Listener]:
        return [each for each in self.listeners() if each.open_at(self.time_ns)]


def who(owner: Owner) -> str:
    return f" ({described(owner)})" if owner.comm else ""


def killing(outcome: Outcome, signal: int) -> str:
    if outcome.has("oom_killed"):
        return "was killed by the OOM killer (SIGKILL)"
    names = {each.value: each.name for each in Signals}
    return (
        f"was killed by {names[signal]} (signal {signal})"
        if signal in names
        else f"was killed by signal {signal}"
    )
