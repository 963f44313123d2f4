"""Fills tables from what nft prints: the rules' meaning from its JSON, their text from its own."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from cmtrace.firewall import nft_statements
from cmtrace.firewall.nft_sets import Scope
from cmtrace.firewall.rules import Rule, Table, politely
from cmtrace.model.text import printable

_NONE = msgspec.Raw(b"[]")
_TABLE = re.compile(r"table \w+ .* # handle (\d+)")
_CHANGES_SET = re.compile(
    rb'"op": "(add|update|delete)", "elem": .*?"(?:set|map)": "@((?:[^"\\]|\\.)*)"'
)
_COUNTED = re.compile(rb'"packets": [1-9]')


class _Object(msgspec.Struct, gc=False):
    """A table, rule, set, map or counter. What may be large is left as JSON until it is needed."""

    name: str = ""
    table: str = ""
    chain: str = ""
    handle: int = 0
    comment: str = ""
    packets: int = 0
    expr: msgspec.Raw = _NONE
    elem: msgspec.Raw = _NONE


class _Entry(msgspec.Struct, gc=False):
    table: _Object | None = None
    rule: _Object | None = None
    set: _Object | None = None
    map: _Object | None = None
    counter: _Object | None = None


class _Document(msgspec.Struct):
    nftables: list[msgspec.Raw]


class _Elements(Sequence[Any]):
    """Decodes a few at a time, as one call for a million would hold up every other thread."""

    def __init__(self, source: msgspec.Raw) -> None:
        self._raw = msgspec.json.decode(source, type=list[msgspec.Raw])

    def __len__(self) -> int:
        return len(self._raw)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [*map(msgspec.json.decode, self._raw[index])]
        return msgspec.json.decode(self._raw[index])


def _texts(listing: str) -> Iterator[tuple[tuple[int, int], str]]:
    """Each rule's text, by its table's handle and its own. A chain within a rule spans lines."""
    table, begun = 0, list[str]()
    for line in politely(listing.split("\n")):
        text, _, handle = line.rpartition(" # handle ")
        if found := _TABLE.match(line):
            table, begun = int(found[1]), []
        elif line.startswith("\t\t\t") and begun:
            begun.append(f"{(text or line).strip()};")
        elif line.startswith("\t\t") and text and handle.isdigit():
            yield (table, int(handle)), " ".join([*begun, text.strip()])
            begun = []
        elif line.startswith("\t\t") and line.endswith("{"):
            begun = [line.strip()]


def _rule(table: str, source: _Object, text: str | None, scope: Scope) -> Rule:
    return Rule(
        f"{table} {source.chain}: {text or f'handle {source.handle}'}",
        nft_statements.steps(msgspec.json.decode(source.expr), scope),
    )


def _note_effects(rule: _Object, table: Table, scope: Scope) -> None:
    """What must be known of a rule even if the packet never gets to it."""
    source = bytes(rule.expr)
    table.has_counted = table.has_counted or bool(_COUNTED.search(source))
    table.sets_templates |= b'"zone"' in source or b'"CT"' in source
    table.may_reject |= b"reject" in source or b"REJECT" in source
    if b'"CONNMARK"' in source:
        table.rewrites.add("ct_mark")
    for op, name in _CHANGES_SET.findall(source):
        scope.changed_by.setdefault(msgspec.json.decode(b'"%s"' % name), []).append(op.decode())
    if b'"mangle"' in source:
        for statement in msgspec.json.decode(source):
            key = statement.get("mangle", {}).get("key", {}) if isinstance(statement, dict) else {}
            table.rewrites.update(nft_statements.rewritten_fields(key))


def fill(
    family: str, tables: Mapping[str, Table], json: str, listing: str, ifindexes: Mapping[str, int]
) -> None:
    """`json` and `listing` have all the tables of one family. Only those in `tables` are kept."""
    decode = msgspec.json.Decoder(_Entry).decode
    entries = [decode(raw) for raw in politely(msgspec.json.decode(json, type=_Document).nftables)]
    for comment in {entry.rule.comment for entry in entries if entry.rule}:
        if "\n" in comment:
            listing = listing.replace(f'comment "{comment}"', f'comment "{printable(comment)}"')
    texts = dict(_texts(listing))
    handles = {entry.table.name: entry.table.handle for entry in entries if entry.table}
    scopes = {name: Scope(family, ifindexes) for name in tables}

    for entry in politely(entries):
        found = entry.rule or entry.set or entry.map or entry.counter
        if not found or found.table not in tables:
            continue
        table, scope = tables[found.table], scopes[found.table]
        if entry.rule:
            text = texts.get((handles[found.table], found.handle))
            parse = partial(_rule, table.name, found, text, scope)
            table.sources.setdefault(found.chain, []).append(parse)
            _note_effects(found, table, scope)
        elif entry.counter:
            scope.counters[found.name] = found.packets
            table.has_counted |= found.packets > 0
        else:
            scope.elements[found.name] = partial(_Elements, found.elem)
