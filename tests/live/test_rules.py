"""A drop names its rule, as the rule's own tool prints it, or none."""

import os
import shutil
from functools import partial

import pytest

from tests.live import loads
from tests.live.world import (
    BEYOND,
    CLIENT,
    PORT,
    SERVER,
    assert_has,
    assert_mentions,
    both_versions_natively,
    once,
)

native = pytest.mark.native

#: No rule has a counter, as is usual in nftables.
TWO_CHAINS_AND_A_POLICY = """
table inet guard {
    set admin_ports { type inet_service; elements = { 22, 9090 }; }
    chain databases {
        tcp dport 3306 accept
        tcp dport 5432 drop comment "ask the DBA"
    }
    chain admin {
        tcp dport @admin_ports drop
    }
    chain incoming {
        type filter hook input priority 0; policy drop;
        meta l4proto ipv6-icmp accept
        ct state established,related accept
        jump databases
        jump admin
    }
}
"""


def knock(world, ip, port):
    """Gives the rule that both ends' events name, for a SYN that arrives and gets no further."""
    arrived = partial(world.far.counter, "IpInReceives" if ip == 4 else "Ip6InReceives")
    before = arrived()
    world.client.give_up(SERVER[ip], port, after=lambda: arrived() > before)
    assert world.far.counter("TcpInSegs") == 0
    connect = world.find("connect", rport=port)
    assert_has(connect, cause="firewall_drop")
    assert_has(world.find("reject", lport=port), rule=connect.rule)
    return connect


@once
@both_versions_natively
def test_nftables(world, ip):
    world.far.run("nft", "-f", "-", input=TWO_CHAINS_AND_A_POLICY)
    before = world.far.run("nft", "--handle", "list ruleset")
    database, admin, other = (knock(world, ip, port).rule for port in (5432, 9090, 8080))
    assert_mentions(database, "guard", "databases", 'tcp dport 5432 drop comment "ask the DBA"')
    assert_mentions(admin, "guard", "admin", "tcp dport @admin_ports drop")
    assert_mentions(other, "guard", "incoming", "policy drop")
    assert world.far.run("nft", "--handle", "list ruleset") == before


@once
@both_versions_natively
@pytest.mark.parametrize("backend", ["nft", "legacy"])
def test_iptables(world, ip, backend):
    rules = {
        5432: '-A DATABASES -p tcp -m tcp --dport 5432 -m comment --comment "ask the DBA" -j DROP',
        9090: "-A ADMIN -p tcp -m multiport --dports 22,9090 -j DROP",
    }
    filtering = f"""
        :INPUT DROP
        :DATABASES -
        :ADMIN -
        -A INPUT ! -p tcp -j ACCEPT
        -A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
        -A INPUT -j DATABASES
        -A INPUT -j ADMIN
        -A DATABASES -p tcp --dport 3306 -j ACCEPT
        {rules[5432]}
        {rules[9090]}"""
    world.far.iptables(ip, {"filter": filtering}, backend)
    named = {port: knock(world, ip, port).rule for port in (*rules, 8080)}
    for port, rule in rules.items():
        assert world.far.iptables_count(ip, rule, backend)
        assert_mentions(named[port], "filter", rule)
    assert_mentions(named[8080], "filter", "-P INPUT DROP")


@once
@native
@pytest.mark.parametrize("backend", ["nft", "legacy"])
def test_an_ipset(world, backend):
    sets = (
        f"create spam hash:net\nadd spam {BEYOND[4]}\ncreate bans hash:ip\nadd bans {CLIENT[4]}\n"
    )
    world.far.run("ipset", "restore", input=sets)
    spam, bans = (f"-A INPUT -m set --match-set {name} src -j DROP" for name in ("spam", "bans"))
    world.far.iptables(4, {"filter": f"{spam}\n{bans}"}, backend)
    connect = knock(world, 4, PORT)
    assert world.far.iptables_count(4, bans, backend)
    assert_mentions(connect.rule, bans)


@once
@native
def test_three_tools_in_one_namespace(world):
    world.far.firewall("input", "tcp dport 1001 drop")
    world.far.iptables(4, {"raw": "-A PREROUTING -p tcp --dport 1002 -j DROP"}, "nft")
    world.far.iptables(4, {"mangle": "-A INPUT -p tcp --dport 1003 -j DROP"}, "legacy")
    assert_mentions(knock(world, 4, 1001).rule, "test", "tcp dport 1001 drop")
    assert_mentions(knock(world, 4, 1002).rule, "raw", "PREROUTING", "--dport 1002")
    assert_mentions(knock(world, 4, 1003).rule, "mangle", "INPUT", "--dport 1003")


@once
@native
def test_two_rules_that_cannot_be_told_apart_are_candidates(world):
    heads, tails = "numgen random mod 2 0 drop", f"tcp dport {PORT} drop"
    world.far.firewall("input", f"tcp dport 23 drop; {heads}; {tails}")
    connect = knock(world, 4, PORT)
    assert_has(connect, rule=None, drop_hook="input")
    assert_mentions(connect.detail, heads, tails)
    assert "dport 23" not in connect.detail


@once
@native
def test_a_rule_that_has_been_replaced_is_not_named_again(world):
    world.far.firewall("input", 'meta l4proto tcp drop comment "old"')
    assert_mentions(knock(world, 4, 1001).rule, "old")
    world.far.run("nft", "flush ruleset")
    world.far.firewall("input", 'meta l4proto tcp drop comment "new"')
    assert_mentions(knock(world, 4, 1002).rule, "new")


@native
def test_a_comment_stays_text_in_a_terminal(net, program):
    net.far.firewall("input", f'tcp dport {PORT} counter drop comment "red\x1b[31m alert"')
    tracer = program.start("--failed")
    net.client.give_up(SERVER[4], PORT, after=net.far.nft_count)
    shown = tracer.stop()
    assert "alert" in shown and "\x1b" not in shown


@pytest.fixture
def spies(tmp_path):
    """An environment in which the firewall's tools note each run, and a function to list those."""
    folder, log = tmp_path / "bin", tmp_path / "runs"
    folder.mkdir()
    log.touch()
    savers = [f"ip{v}tables{kind}-save" for v in ("", "6") for kind in ("", "-nft", "-legacy")]
    for name in ("nft", "ipset", *savers):
        script = f'#!/bin/sh\necho {name} "$@" >> {log}\nexec {shutil.which(name)} "$@"\n'
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    path = f"{folder}:{os.environ['PATH']}"
    return os.environ | {"PATH": path}, lambda: log.read_text().splitlines()


@native
def test_no_ruleset_is_read_while_no_firewall_drops(net, program, spies):
    environment, runs = spies
    net.far.firewall("input", "ct state established accept; tcp dport 23 drop")
    net.far.iptables(4, {"filter": "-A INPUT -p tcp --dport 24 -j DROP"}, "legacy")
    tracer = program.json("--events", "connect", env=environment)
    loads.exchange(net, SERVER[4], PORT, 20)
    assert net.client.call(loads.knock, SERVER[4], [81]) == 1
    assert [row["cause"] for row in tracer.rows()] == [None] * 20 + ["no_listener"]
    assert runs() == []


@native
def test_a_flood_of_drops_causes_few_reads(net, program, spies):
    environment, runs = spies
    net.far.firewall("input", f"tcp dport {PORT} counter drop")
    tracer = program.json("--events", "connect", env=environment)
    net.client.call(loads.knock, SERVER[4], [81])  # ARP keeps only a few packets waiting
    for _ in range(10):
        assert net.client.call(loads.start_connects, SERVER[4], PORT, 200, 100) == 200
        net.client.call(loads.end_connects)
    assert net.far.nft_count() >= 2000
    rules = [row["rule"] for row in tracer.rows() if row["rport"] == PORT]
    assert 0 < len(runs()) <= 20, runs()
    assert len(rules) == 2000 and all(f"tcp dport {PORT}" in (rule or "") for rule in rules)


@native
def test_reading_20_000_rules_loses_no_event(net, program):
    decoys = [f"-A INPUT -s 10.0.{n // 250}.{n % 250} -p tcp -j DROP" for n in range(20_000)]
    rule = "-A INPUT -p tcp -m tcp --dport 23 -j DROP"
    net.far.iptables(4, {"filter": "\n".join([*decoys, rule])})
    tracer = program.json("--events", "connect")
    net.client.give_up(SERVER[4], 23, after=partial(net.far.counter, "IpInReceives"))
    net.client.call(loads.churn, PORT, 5000)
    tracer.saying("firewall_drop")
    rows = tracer.rows()
    assert sum(row.get("ok", False) for row in rows) == 5000 == len(rows) - 1
    assert_mentions(next(row["rule"] for row in rows if not row["ok"]), rule)
