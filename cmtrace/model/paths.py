"""What an event says of its connection's way: the addresses on each side of NAT, and drops."""

from typing import NamedTuple

from cmtrace.events import Event

Endpoint = tuple[str | None, int | None]
#: Only the TCP of the host that a request is for can find these.
_SERVERS_CAUSES = frozenset(
    {"no_listener", "accept_queue_full", "syn_queue_full", "tuple_in_use", "auth_mismatch"}
)


class Addresses(NamedTuple):
    client: Endpoint
    server: Endpoint


def own_addresses(event: Event, is_client: bool) -> Addresses:
    local, remote = (event.laddr, event.lport), (event.raddr, event.rport)
    return Addresses(local, remote) if is_client else Addresses(remote, local)


def beyond_nat(event: Event, own: Addresses) -> Addresses:
    """The addresses as the other end has them, as far as this one knows."""
    if not (event.nat_addr or event.snat_addr):
        return own
    return Addresses(
        (event.snat_addr or own.client[0], event.snat_port or own.client[1]),
        (event.nat_addr or own.server[0], event.nat_port or own.server[1]),
    )


def is_on_the_way(event: Event) -> bool:
    """Whether it is of a drop at neither end: on a router or bridge, or before the packet was
    known to be for the host that dropped it."""
    if event.conn or event.role == "client" or event.drop_hook == "input":
        return False
    if event.pid or event.comm or event.cause in _SERVERS_CAUSES:
        return False
    return bool(event.drop_hook or event.drop_reason or event.drop_netns)
