"""Reads all the rules that one version of IP can meet in the calling thread's namespace."""

import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from cmtrace.firewall import legacy, nfnetlink, nft_listing, xt_listing
from cmtrace.firewall.finding import Unreadable
from cmtrace.firewall.nfnetlink import HookedChain
from cmtrace.firewall.rules import BaseChain, Rule, Table, Verdict
from cmtrace.firewall.tools import Tools
from cmtrace.host import modules
from cmtrace.host.programs import find

_SO_NETNS_COOKIE = 71
#: nft joins its arguments into a script, in which any other name could be a command.
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_IPTABLES = {4: "iptables", 6: "ip6tables"}
#: The hooks of each table of ebtables-legacy. Nothing shows which namespaces use them.
_EBTABLES = {
    "filter": ("input", "forward", "output"),
    "nat": ("prerouting", "output", "postrouting"),
}


def _namespace_cookie() -> object:
    """A later namespace can have this one's inode and generation, but never its cookie."""
    with socket.socket(socket.AF_UNIX) as handle, suppress(OSError):
        return handle.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)
    return object()  # before Linux 5.14, so nothing that was read earlier is trusted


class Fingerprint(NamedTuple):
    namespace: object
    rules: object


def fingerprint(ip_version: int) -> Fingerprint:
    """Equal for as long as the rules are. It costs far less than reading them."""
    generation = nfnetlink.generation()
    sums = {name: legacy.checksum(ip_version, name) for name in legacy.table_names(ip_version)}
    return Fingerprint(_namespace_cookie(), (generation, sums))


class Reader:
    def __init__(self, tools: Tools, ip_version: int) -> None:
        self._tools, self._version, self._iptables = tools, ip_version, _IPTABLES[ip_version]
        self._changed_ipsets: dict[str, set[str]] = {}

    def base_chains(self) -> list[BaseChain]:
        chains = [*self._legacy()]
        if nfnetlink.generation() is not None:
            for family in ("ip" if self._version == 4 else "ip6", "inet", "bridge", "netdev"):
                chains += self._nftables(family)
        for name, hooks in _EBTABLES.items():
            if modules.instance(f"ebtable_{name}"):
                table = Table(f"ebtables -t {name}", unread="ebtables-legacy is not supported")
                chains += [BaseChain(table, hook, "bridge", hook, 0) for hook in hooks]
        return chains

    def _legacy(self) -> Iterator[BaseChain]:
        if not (names := legacy.table_names(self._version)):
            return
        label = f"{self._iptables}-legacy"
        tool, plain = f"{label}-save", find(f"{self._iptables}-save")
        if not find(tool) and plain and "nft" not in Path(plain).resolve().name:
            tool = f"{self._iptables}-save"
        try:
            tables = xt_listing.tables(label, self._tools.run(tool, "-c"), self._changed_ipsets)
            unread = f"{tool} does not list it"
        except Unreadable as error:
            tables, unread = {}, str(error)
        for name in names:
            table = tables.get(name) or Table(f"{label} -t {name}", unread=unread)
            yield from xt_listing.base_chains(name, table)

    def _through_iptables(self, names: Sequence[str], are_all: bool) -> dict[str, Table]:
        """iptables-save may give up on a table that nft wrote, so it is never shown one."""
        tables: dict[str, Table] = {}
        for choice in [()] if are_all else [("-t", name) for name in names]:
            listing = self._tools.run(f"{self._iptables}-nft-save", "-c", *choice)
            tables |= xt_listing.tables(self._iptables, listing, self._changed_ipsets)
        return {name: tables[name] for name in names if name in tables}

    def _through_nft(self, family: str, tables: dict[str, Table]) -> None:
        def fill(chosen: dict[str, Table], *what: str) -> None:
            json = self._tools.run("nft", "--json", "--numeric", "list", *what)
            ifindexes = {name: index for index, name in socket.if_nameindex()}
            text = self._tools.run("nft", "--handle", "--stateless", "--terse", "list", *what)
            nft_listing.fill(family, chosen, json, text, ifindexes)

        with suppress(msgspec.DecodeError):
            return fill(tables, "ruleset", family)
        # nft 1.0.6 may break off its JSON at a table that has a flag, such as a dormant one.
        for name, table in tables.items():
            table.unread = "nft printed JSON that is not valid"
            if _PLAIN_NAME.fullmatch(name):
                with suppress(msgspec.DecodeError):
                    fill({name: table}, "table", family, name)
                    table.unread = None
        return None

    def _tables(self, family: str, hooked: Mapping[str, list[HookedChain]]) -> dict[str, Table]:
        """nft shows iptables' own matches without their values, so it comes second."""
        names = [name for name, chains in hooked.items() if _is_iptables(family, name, chains)]
        tables, complaint = {}, None
        try:
            if names:
                are_all = len(names) == len(hooked.keys() & xt_listing.HOOKS.keys())
                tables = self._through_iptables(names, are_all)
        except Unreadable as error:
            complaint = str(error)

        for_nft = {}
        for name, chains in hooked.items():
            if name in tables and all(chain.name in tables[name].policies for chain in chains):
                _forget_missing_counters(tables[name], chains)
                continue
            table = tables[name] = Table(f"{family} {name}")
            table.policies = {chain.name: _policy(table, chain) for chain in chains}
            if any(chain.has_rules for chain in chains):
                for_nft[name] = table
        try:
            if for_nft:
                self._through_nft(family, for_nft)
        except Unreadable as error:
            for name, table in for_nft.items():
                table.unread = complaint if complaint and name in names else str(error)
        return tables

    def _nftables(self, family: str) -> Iterator[BaseChain]:
        hooked: dict[str, list[HookedChain]] = {}
        for chain in nfnetlink.hooked_chains(family):
            # NAT's own work shows how far a packet got, whether or not its chains have rules.
            if chain.has_rules or chain.drops or chain.type == "nat":
                hooked.setdefault(chain.table, []).append(chain)
        tables, layer = self._tables(family, hooked), "bridge" if family == "bridge" else "ip"
        for name, chains in hooked.items():
            for chain in chains:
                yield BaseChain(
                    table=tables[name],
                    name=chain.name,
                    family="netdev" if chain.hook in ("ingress", "egress") else layer,
                    hook=chain.hook,
                    priority=chain.priority,
                    type=chain.type,
                    devices=chain.devices,
                    handle=chain.handle,
                )


def _is_iptables(family: str, table: str, chains: Sequence[HookedChain]) -> bool:
    if family not in ("ip", "ip6") or table not in xt_listing.HOOKS:
        return False
    named_so = all(chain.name == chain.hook.upper() for chain in chains)
    return named_so and nfnetlink.written_by_iptables(family, table)


def _forget_missing_counters(table: Table, chains: Sequence[HookedChain]) -> None:
    """iptables-save prints zeros for a policy that has no counter."""
    for chain in chains:
        if not chain.counts:
            text, (_, verdict) = table.policies[chain.name]
            table.policies[chain.name] = Rule(text, (verdict,))


def _policy(table: Table, chain: HookedChain) -> Rule:
    verdict = "drop" if chain.drops else "accept"
    return Rule(f"{table.name} {chain.name}: policy {verdict}", (Verdict(verdict),))
