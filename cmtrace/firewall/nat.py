"""The addresses that NAT gives a packet."""

from cmtrace.firewall import facts
from cmtrace.firewall.rules import Nat
from cmtrace.firewall.view import View


def destination(view: View, address: str | None, port: str | None) -> str:
    """What the rule does not give stays as it was. Either part may be a range."""
    address = address or view.packet.addresses.daddr or "*"
    port = port or str(view.packet.addresses.dport or "*")
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def own_address(view: View) -> str | None:
    """One that a redirect or masquerade can give it, in this chain."""
    is_ipv6 = view.packet.ip_version == 6
    if view.chain.hook == "output":
        return "::1" if is_ipv6 else "127.0.0.1"
    device = view["oif" if view.chain.hook == "postrouting" else "iif"]
    own = view.facts.ask(facts.addresses_of, device) if device else []
    usable = (each for each in own if (":" in each) == is_ipv6 and not each.startswith("fe80:"))
    return next(usable, None)


def redirection(port: str | None) -> Nat:
    return Nat(lambda view: [destination(view, own_address(view) or "*", port)], takes_address=True)
