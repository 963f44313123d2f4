"""Finds the rule that dropped a packet, by ruling out all others.

The true rule is never ruled out: what cannot be judged may have matched. So if one is left, and
nothing but a rule can have dropped the packet, it is certain.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from cmtrace.firewall import nat
from cmtrace.firewall.finding import Finding
from cmtrace.firewall.packet import Packet, Tracking
from cmtrace.firewall.passage import Stage, may_be_back, passages
from cmtrace.firewall.rules import ALL_BITS, BaseChain
from cmtrace.firewall.view import DST_NAT, SRC_NAT, Case
from cmtrace.firewall.walk import END, Change, Drop, Suspect, Walk
from cmtrace.model.text import printable

MAX_CANDIDATES, MAX_TARGETS = 4, 16
_MAX_SET, _MAX_TEXT = 100, 600
_QUOTED_OR_SET = re.compile(r'"[^"]*"|\{ ([^{}]*) \}')


@dataclass
class _Remaining:
    drops: dict[Suspect, Drop] = field(default_factory=dict)
    #: The hooks at which something other than a rule may have dropped it.
    others: set[str] = field(default_factory=set)
    unread: str | None = None
    met_counter: bool = False


def _unknown_throughout(chains: Sequence[BaseChain]) -> Change:
    """All that rules may change, for as long as it is not known which of them ran."""
    return Change(END, tuple({name for each in chains for name in each.table.rewrites}), ALL_BITS)


def _follow(case: Case, stages: list[Stage], heed_counters: bool, left: _Remaining) -> None:
    chains = [stage.chain for stage in stages if stage.chain]
    left.unread = left.unread or next(filter(None, (chain.table.unread for chain in chains)), None)
    anything = _unknown_throughout(chains)

    def reached(stage: Stage, wall: Stage | None) -> bool:
        return wall is None or stage.rank == wall.rank

    # The kernel reports the packet as it was at the drop. First find what may have changed it.
    surveys: list[tuple[Stage, Walk | None, list[Change]]] = []
    wall = None
    for stage in stages:
        if not reached(stage, wall):
            break
        if stage.chain and not stage.chain.table.unread:
            later = [Change(END, each.rewrites) for each in stages if each.rank >= stage.rank]
            first = Walk(case, stage.chain, [anything, *later], heed_counters)
            surveys.append((stage, first, first.changes))
            if not (first.passes or stage.optional):
                wall = stage
        else:
            surveys.append((stage, None, [Change(END, stage.rewrites)]))

    wall = None
    for stage, walk, own in surveys:
        if not reached(stage, wall):
            break
        if stage.may_drop and not stage.only_rejects:
            left.others.add(stage.hook)
        if not (walk and stage.chain):
            continue
        passes = walk.passes
        if walk.view.met_unsettled:
            # If it was dropped in this chain, no later one has changed it. If it passed, they may.
            walk = Walk(case, stage.chain, own, heed_counters)
            later = [
                change._replace(position=END)
                for other, _, changes in surveys
                if other is not stage and other.rank >= stage.rank
                for change in changes
            ]
            passes = walk.passes or Walk(case, stage.chain, own + later, heed_counters).passes
        for suspect, drop in walk.drops.items():
            if drop.rejects is not False or not stage.only_rejects:
                left.drops[suspect] = drop
        left.met_counter |= walk.met_counter
        if any(each.takes_address for each in walk.nats) and not nat.own_address(walk.view):
            left.others.add(stage.hook)
        if not (passes or stage.optional):
            wall = stage


def _remaining(case: Case, chains: Sequence[BaseChain], heed_counters: bool) -> _Remaining:
    left = _Remaining()
    for stages in passages(case, chains):
        _follow(case, stages, heed_counters, left)
    return left


def _rerouted(case: Case, chains: Sequence[BaseChain]) -> bool:
    tracking = case.packet.tracking
    if tracking and tracking.status & (SRC_NAT if tracking.reply else DST_NAT):
        return True
    for chain in chains:
        if chain.type == "route":
            changes = Walk(case, chain, [_unknown_throughout([chain])]).changes
            if any(change.mark_bits or change.fields != ("ct_mark",) for change in changes):
                return True
    return False


def _without_the_answers_mark(packet: Packet, chains: Sequence[BaseChain]) -> Packet:
    """The answer to a rejected packet shares its conntrack entry, and is sent before the drop."""
    leaving = [chain for chain in chains if chain.hook in ("output", "postrouting")]
    may_mark = any("ct_mark" in chain.table.rewrites for chain in leaving)
    if packet.tracking and may_mark and any(chain.table.may_reject for chain in chains):
        return packet._replace(tracking=packet.tracking._replace(mark=None))
    return packet


def _only_one_counted(left: _Remaining, earlier: Sequence[BaseChain]) -> dict[Suspect, Drop]:
    """The one whose counter has risen since before the drop, if all the others' stood still."""
    tables = {chain.table.name: chain.table for chain in earlier}
    risen = {}
    for suspect, drop in left.drops.items():
        if not (table := tables.get(suspect.table)) or table.unread:
            return left.drops
        is_policy = suspect.number < 0
        rules = [table.policies[suspect.chain]] if is_policy else table.rules(suspect.chain)
        before, now = rules[suspect.number].packets, drop.rule.packets
        if now is None or now < (before or 0):
            return left.drops
        if now > (before or 0):
            risen[suspect] = drop
    return risen or left.drops


def judge(
    case: Case, chains: Sequence[BaseChain], earlier: Sequence[BaseChain] = (), current: bool = True
) -> Finding:
    """`earlier` is the same ruleset, read before the drop. Unless `current`, it changed after."""
    case.may_be_back = may_be_back(case)
    case.has_templates = any(chain.table.sets_templates for chain in chains)
    case.packet = _without_the_answers_mark(case.packet, chains)
    if not case.packet.arrived_by:
        case.rerouted = _rerouted(case, [chain for chain in chains if not chain.table.unread])
    left = _remaining(case, chains, heed_counters=False)
    if left.drops and left.met_counter and case.read_after_drop:
        counted = _remaining(case, chains, heed_counters=True)
        if not counted.drops:
            # The counters were zeroed, or these rules are newer than the drop.
            current = False
        elif all(drop.base.table.has_counted for drop in counted.drops.values()):
            left = counted
        if earlier and len(left.drops) > 1:
            left.drops = _only_one_counted(left, earlier)
    elif left.met_counter and len(left.drops) > 1:
        case.wants_reading = True

    drops = [*left.drops.values()]
    texts = [shown(drop.rule.text) for drop in drops[:MAX_CANDIDATES]]
    if left.unread or not drops:
        return Finding(
            candidates=tuple(texts),
            more_candidates=len(drops) - len(texts),
            none_matches=current and not left.unread,
            unread=left.unread,
        )
    hooks = {"bridge" if drop.base.family == "bridge" else drop.base.hook for drop in drops}
    hooks |= left.others
    rejects = {drop.rejects for drop in drops} | ({False} if left.others else set())
    certain = len(drops) == 1 and current and not left.others
    return Finding(
        rule=texts[0] if certain else None,
        candidates=() if certain else tuple(texts),
        more_candidates=len(drops) - len(texts),
        hook=hooks.pop() if len(hooks) == 1 and current else None,
        rejects=rejects.pop() if len(rejects) == 1 and current else None,
    )


def nat_targets(case: Case, chains: Sequence[BaseChain]) -> tuple[str, ...]:
    """Where destination NAT may send a connection's first packet, given as it was sent."""
    case.packet = case.packet._replace(tracking=Tracking("new", original=case.packet.addresses))
    targets: list[str] = []
    for chain in chains:
        if chain.type == "nat" and chain.hook in case.packet.hooks and not chain.table.unread:
            walk = Walk(case, chain, [_unknown_throughout(chains)])
            targets += [target for each in walk.nats for target in each.targets(walk.view)]
    return tuple(map(printable, dict.fromkeys(targets)))[:MAX_TARGETS]


def _cut_set(found: re.Match[str]) -> str:
    if not found[1] or len(found[1]) <= _MAX_SET:
        return found[0]
    kept = found[1][:_MAX_SET].rpartition(", ")[0]
    return f"{{ {kept}, ... {found[1].count(', ', len(kept)):,} more }}" if kept else found[0]


def shown(text: str) -> str:
    """Short enough to read, and safe for a terminal. Its verdict and comment are at its end."""
    text = _QUOTED_OR_SET.sub(_cut_set, text)
    if len(text) > _MAX_TEXT:
        text = f"{text[: _MAX_TEXT // 2]} ... {text[-_MAX_TEXT // 2 :]}"
    return printable(text)
