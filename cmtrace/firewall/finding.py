"""What can be said of the rule that dropped a packet."""

from typing import NamedTuple


class Finding(NamedTuple):
    #: The rule or policy, as its own tool prints it. None unless it is certain.
    rule: str | None = None
    #: If none is certain, the first few that may have dropped it.
    candidates: tuple[str, ...] = ()
    #: Where all that remain agree: one of the packet's hooks, or "bridge".
    hook: str | None = None
    #: Whether all that remain answer the packet, or all drop it in silence.
    rejects: bool | None = None
    #: Every ruleset was read, and nothing in them can have dropped it.
    none_matches: bool = False
    #: Why a ruleset that the packet passed could not be read, such as "nft is not installed".
    unread: str | None = None
    #: How many candidates are left out.
    more_candidates: int = 0


class Unreadable(Exception):
    """Its text is a finding's `unread`."""
