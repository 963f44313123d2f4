"""Follows a packet through one base chain, by every way that it may have taken."""

from collections.abc import Sequence
from typing import NamedTuple

from cmtrace.firewall.finding import Unreadable
from cmtrace.firewall.rules import (
    ALL_BITS,
    BaseChain,
    Counter,
    Nat,
    Rewrite,
    Rule,
    SetMark,
    Verdict,
    VerdictMap,
)
from cmtrace.firewall.view import Case, Mark, View

#: Jumps that cannot be judged multiply the ways through a ruleset.
_MAX_RULES = 1_000_000
#: A rule's index in its chain, after those of the jumps that led there. They sort as rules run.
Position = tuple[int, ...]
END: Position = (_MAX_RULES,)


class Change(NamedTuple):
    """What may be changed in the packet at a position."""

    position: Position
    fields: tuple[str, ...] = ()
    mark_bits: int = 0


class Suspect(NamedTuple):
    """A rule's place. A policy's index is -1."""

    table: str
    chain: str
    number: int


class Drop(NamedTuple):
    rule: Rule
    base: BaseChain
    rejects: bool | None


class Walk:
    def __init__(
        self, case: Case, base: BaseChain, changes: Sequence[Change], heed_counters: bool = False
    ) -> None:
        """Up to the last of the `changes` to a field, its value at the drop is not used."""
        self._base, self._heed_counters = base, heed_counters
        self._ahead = sorted(changes, reverse=True)
        self._rules_left = _MAX_RULES
        self.view = View(case, base, set(), 0)
        self._at_drop = View(case, base, set(), 0)
        self._unsettle()

        self.drops: dict[Suspect, Drop] = {}
        self.nats: list[Nat] = []
        #: Whether the packet may have left this chain for the next.
        self.passes = False
        self.met_counter = False
        #: The last position of each kind of change.
        self._changes: dict[tuple[tuple[str, ...], int], Position] = {}

        if mark := self._chain(base.name, base.table.rules(base.name), Mark(), ()):
            self._chain(base.name, [base.table.policies[base.name]], mark, END)

    @property
    def changes(self) -> list[Change]:
        return [Change(position, *what) for what, position in self._changes.items()]

    def _unsettle(self) -> None:
        self.view.unsettled = {name for change in self._ahead for name in change.fields}
        self.view.unsettled_bits = 0
        for change in self._ahead:
            self.view.unsettled_bits |= change.mark_bits

    def _chain(self, name: str, rules: list[Rule], mark: Mark, via: Position) -> Mark | None:
        """Gives the mark with which the packet may come back, or None if it cannot."""
        self._rules_left -= len(rules) + 1
        if self._rules_left < 0:
            raise Unreadable("there are too many ways through it")
        view, ahead = self.view, self._ahead
        returned: Mark | None = None
        for index, rule in enumerate(rules):
            while ahead and ahead[-1].position < min((*via, index), END):
                ahead.pop()
                self._unsettle()
            view.tracked = mark
            onward: Mark | None = None
            for step in rule.steps:
                if callable(step):
                    if not (matches := step(view)):
                        onward = mark.merged(onward)
                        if matches is not None:
                            break
                elif isinstance(step, Counter):
                    self.met_counter = True
                    if self._heed_counters and not step.packets:
                        break
                elif isinstance(step, SetMark):
                    self._changes[(), step.bits] = (*via, index)
                    view.tracked = mark = mark.after(step)
                elif isinstance(step, Rewrite):
                    self._changes[step.fields, 0] = (*via, index)
                elif isinstance(step, Nat):
                    self.nats.append(step)
                    break
                else:
                    verdicts = step.choose(view) if isinstance(step, VerdictMap) else [step]
                    suspect = Suspect(self._base.table.name, name, -1 if via == END else index)
                    for branch, verdict in enumerate(verdicts):
                        after = self._obey(verdict, suspect, rule, mark, (*via, index, branch))
                        if after and verdict.kind in ("return", "goto"):
                            returned = after.merged(returned)
                        elif after:
                            onward = after.merged(onward)
                    break
            else:
                onward = mark.merged(onward)
            if not onward:
                return returned
            mark = onward
        return mark.merged(returned)

    def _obey(
        self, verdict: Verdict, suspect: Suspect, rule: Rule, mark: Mark, position: Position
    ) -> Mark | None:
        """Gives the mark with which the packet may go on in this base chain."""
        kind = verdict.kind
        if kind in ("jump", "goto"):
            return self._chain(verdict.chain, self._base.table.rules(verdict.chain), mark, position)
        if kind in ("drop", "reject", "unknown") and self._fits_the_drop(rule, mark):
            rejects = None if kind == "unknown" else kind == "reject"
            self.drops[suspect] = Drop(rule, self._base, rejects)
        self.passes |= kind in ("accept", "unknown")
        return mark if kind in ("continue", "return", "unknown") else None

    def _fits_the_drop(self, rule: Rule, mark: Mark) -> bool:
        """The rule that dropped the packet saw it just as the kernel reported it."""
        final = self.view.packet.mark
        if final is not None and (final ^ mark.value) & mark.known & ALL_BITS:
            return False
        if any(isinstance(step, SetMark | Rewrite) for step in rule.steps):
            return True
        return all(step(self._at_drop) is not False for step in rule.steps if callable(step))
