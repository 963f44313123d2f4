"""Makes tables of what iptables-save prints, with counters."""

import re
from collections.abc import Container, Iterator, Mapping
from functools import partial

from cmtrace.firewall import xt_matches, xt_targets
from cmtrace.firewall.rules import BaseChain, Counter, Rule, Step, Table, Verdict, maybe, politely
from cmtrace.firewall.xt_matches import Option

#: The priority of each table's chain at each hook.
HOOKS = {
    "raw": dict.fromkeys(("prerouting", "output"), -300),
    "mangle": dict.fromkeys(("prerouting", "input", "forward", "output", "postrouting"), -150),
    "nat": {"prerouting": -100, "output": -100, "input": 100, "postrouting": 100},
    "filter": dict.fromkeys(("input", "forward", "output"), 0),
    "security": dict.fromkeys(("input", "forward", "output"), 50),
}
_WORD = re.compile(r'"(?:[^"\\]|\\.)*"|\S+', re.DOTALL)
#: Only the end of a quoted word that it has begun is missing from such a line.
_OPEN_QUOTE = re.compile(r'(?:(?:"(?:[^"\\]|\\.)*"|[^\s"]\S*) +)*"(?:[^"\\]|\\.)*', re.DOTALL)
_RULE = re.compile(r"\[(\d+):\d+\] (-A (\S+).*)", re.DOTALL)
_CHAIN = re.compile(r":(\S+) (\S+) \[(\d+):\d+\]")
_TARGET = re.compile(r" -j (\w+)")
_CHANGES_SET = re.compile(r" (--add-set|--del-set) (\S+)")
#: What follows these is text, even if it looks like an option.
_BEFORE_TEXT = {"-i", "-o", "--comment", "--log-prefix", "--nflog-prefix", "--name", "--string"}


def _lines(listing: str) -> Iterator[str]:
    """A comment may have newlines in it."""
    begun = ""
    for line in politely(listing.split("\n")):
        line = begun + line
        doubtful = line.count('"') % 2 or "\\" in line
        begun = f"{line}\n" if doubtful and _OPEN_QUOTE.fullmatch(line) else ""
        if not begun:
            yield line


def _options(text: str) -> Iterator[Option]:
    option, negated = None, False
    for word in _WORD.findall(text):
        is_text = option and option.name in _BEFORE_TEXT and not option.arguments
        if word == "!" and not is_text:
            negated = True
        elif option and (is_text or not word.startswith("-")):
            option.arguments.append(word)
        else:
            if option:
                yield option
            option, negated = Option(word, negated, []), False
    if option:
        yield option


def _rule(
    prefix: str, text: str, packets: int, chains: Container[str], sets: Mapping[str, set[str]]
) -> Rule:
    # Each match or target, with the options that follow it.
    groups: list[tuple[str, str, list[Option]]] = [("-m", "", [])]
    for option in _options(text):
        if option.name in ("-m", "-j", "-g"):
            groups.append((option.name, "".join(option.arguments[:1]), []))
        elif option.name != "-A":
            groups[-1][2].append(option)

    steps: list[Step] = []
    for kind, name, options in groups:
        if kind == "-m":
            try:
                steps += [*xt_matches.tests(name, options, sets)]
            except ValueError, IndexError:
                steps.append(maybe)
    steps.append(Counter(packets))
    kind, name, options = groups[-1]
    if kind != "-m" and name in chains:
        steps.append(Verdict("jump" if kind == "-j" else "goto", name))
    elif kind != "-m":
        steps += xt_targets.steps(name, {each.name: each.arguments for each in options})
    return Rule(f"{prefix} {text}", tuple(steps))


def _note_effects(text: str, table: Table, sets: dict[str, set[str]]) -> None:
    """What must be known of a rule even if the packet never gets to it."""
    for target in _TARGET.findall(text):
        if "--restore-mark" not in text:
            table.rewrites.update(xt_targets.REWRITES.get(target, ()))
        table.may_reject |= target == "REJECT"
        table.sets_templates |= target == "CT" and "--notrack" not in text
        for change, name in _CHANGES_SET.findall(text) if target == "SET" else ():
            sets.setdefault(name, set()).add(change)


def tables(tool: str, listing: str, sets: dict[str, set[str]]) -> dict[str, Table]:
    """`tool` is the command that changes them. `sets` gathers what rules do to each ipset."""
    found: dict[str, Table] = {}
    table, chains = Table(""), set[str]()
    for line in _lines(listing):
        if rule := _RULE.fullmatch(line):
            packets, text = int(rule[1]), rule[2]
            parse = partial(_rule, table.name, text, packets, chains, sets)
            table.sources.setdefault(rule[3], []).append(parse)
            table.has_counted |= packets > 0
            _note_effects(text, table, sets)
        elif chain := _CHAIN.fullmatch(line):
            name, policy, packets = chain[1], chain[2], int(chain[3])
            chains.add(name)
            if policy != "-":
                steps = Counter(packets), Verdict(policy.lower())
                table.policies[name] = Rule(f"{table.name} -P {name} {policy}", steps)
                table.has_counted |= packets > 0
        elif line.startswith("*"):
            table = found[line[1:]] = Table(f"{tool} -t {line[1:]}")
            chains = set()
    return found


def base_chains(name: str, table: Table) -> Iterator[BaseChain]:
    """As iptables-legacy registers them. A table that it does not come with may be anywhere."""
    for hook, priority in HOOKS.get(name, HOOKS["mangle"]).items():
        kind = "nat" if name == "nat" else "filter"
        if (name, hook) == ("mangle", "output"):
            kind = "route"
        if table.unread or hook.upper() in table.policies:
            yield BaseChain(table, hook.upper(), "ip", hook, priority, kind)
