"""A ruleset, in one form for nftables and iptables."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

lazy from cmtrace.firewall.view import View

ALL_BITS = 0xFFFFFFFF
#: Whether a packet matches. None is "maybe".
Test = Callable[["View"], bool | None]


class Counter(NamedTuple):
    packets: int


class SetMark(NamedTuple):
    """The mark becomes `mark & keep ^ flip`, but for bits whose new value is not known."""

    keep: int = ALL_BITS
    flip: int = 0
    unknown: int = 0

    @property
    def bits(self) -> int:
        return ~self.keep & ALL_BITS | self.flip | self.unknown


class Rewrite(NamedTuple):
    """Changes fields of a View other than the mark."""

    fields: tuple[str, ...]


class Verdict(NamedTuple):
    #: accept, drop, reject, continue, return, jump or goto. What is "unknown" may do any of the
    #: first four.
    kind: str
    chain: str = ""


class VerdictMap(NamedTuple):
    #: The verdicts that may apply, with "continue" if the key may be missing.
    choose: Callable[[View], Sequence[Verdict]]


class Nat(NamedTuple):
    #: Where it may send the packet. Source NAT gives none.
    targets: Callable[[View], Sequence[str]] = lambda _: ()
    #: It takes a device's address, and drops the packet if there is none.
    takes_address: bool = False


Step = Test | Counter | SetMark | Rewrite | Verdict | VerdictMap | Nat
CONTINUE = Verdict("continue")
#: What a statement that is not understood may do.
ANYTHING: tuple[Step, ...] = (SetMark(unknown=ALL_BITS), Verdict("unknown"))


def maybe(_view: View) -> None:
    """The test for a match that cannot be judged."""


class Rule(NamedTuple):
    text: str
    #: Run in order, until a test fails.
    steps: tuple[Step, ...]

    @property
    def packets(self) -> int | None:
        """How many packets its verdict has had, if a counter follows all of its tests."""
        for step in reversed(self.steps):
            if isinstance(step, Counter):
                return step.packets
            if callable(step) or isinstance(step, VerdictMap):
                break
        return None


def politely[T](items: Sequence[T]) -> Iterator[T]:
    """Lets other threads run often. Each would otherwise wait 5 ms after every system call."""
    for start in range(0, len(items), 32):
        if start:
            time.sleep(0)
        yield from items[start : start + 32]


@dataclass(eq=False)
class Table:
    #: Such as "inet filter" or "iptables -t nat".
    name: str
    #: Each chain's rules. They are parsed only once a packet gets to that chain.
    sources: dict[str, list[Callable[[], Rule]]] = field(default_factory=dict)
    policies: dict[str, Rule] = field(default_factory=dict)
    #: Whether any of its counters is above zero. If not, they may just have been zeroed.
    has_counted: bool = False
    may_reject: bool = False
    #: The fields of a View that its rules may change, but for the mark.
    rewrites: set[str] = field(default_factory=set)
    #: Whether a rule may give a packet a template for its conntrack entry, as to choose a zone.
    sets_templates: bool = False
    #: Why its rules are missing.
    unread: str | None = None
    _parsed: dict[str, list[Rule]] = field(default_factory=dict)

    def rules(self, chain: str) -> list[Rule]:
        if chain not in self._parsed:
            self._parsed[chain] = [parse() for parse in politely(self.sources.pop(chain, []))]
        return self._parsed[chain]


class BaseChain(NamedTuple):
    table: Table
    name: str
    #: ip (for IPv6 and inet too), bridge or netdev.
    family: str
    hook: str
    priority: int
    #: filter, nat or route.
    type: str = "filter"
    #: For ingress and egress. A name may end in a wildcard.
    devices: tuple[str, ...] = ()
    #: Rises with each chain that is added to its table.
    handle: int = 0
