"""When a ruleset is read and when it is not, and what is answered if it cannot be."""

import ctypes
import json
import os
import subprocess
import threading
import time
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path

import pytest

from cmtrace.firewall import tools, worker
from cmtrace.firewall.firewalls import Finding, Firewalls
from cmtrace.firewall.packet import Addresses, Packet, Tracking
from cmtrace.host import programs
from cmtrace.host.namespaces import on_own_thread
from cmtrace.host.syscalls import libc
from tests.features import kernel_has
from tests.live.actors import PATIENCE_S, Namespace
from tests.live.oracles import send_syn
from tests.live.world import LOOPBACK, eventually

native = pytest.mark.native


class Host:
    """A namespace that sends SYNs to itself."""

    def __init__(self, firewalls):
        self.firewalls, self.namespace = firewalls, Namespace()
        self.namespace.ip("link set lo up")

    def syn(self, port, source_port=30_000, ip=4):
        addresses = Addresses(LOOPBACK[ip], source_port, LOOPBACK[ip], port)
        devices = {"arrived_by": 1, "device": 1, "route_device": 1}
        return Packet(self.namespace.inode, ("input",), ip, 6, addresses, 2, mark=0, **devices)

    def drop(self, port):
        self.namespace.inside(lambda: send_syn(LOOPBACK[4], port, 30_000))
        return self.syn(port), time.monotonic_ns()

    def ask(self, packet, dropped_ns):
        return self.firewalls.rule_for(self.namespace.path, packet, dropped_ns)

    def finding(self, port):
        return self.ask(*self.drop(port)).result(PATIENCE_S)

    def nft(self, rules, declarations=""):
        chain = f"chain c {{ type filter hook input priority 0; {rules}; }}"
        script = f"flush ruleset\ntable inet t {{\n{declarations}\n{chain}\n}}"
        self.namespace.run("nft", "-f", "-", input=script)


@pytest.fixture
def host():
    with closing(Firewalls()) as firewalls:
        host = Host(firewalls)
        yield host
        host.namespace.close()


@pytest.fixture
def fake_nft(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "nft").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nft").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


def loaded_modules():
    return {state.parent.name for state in Path("/sys/module").glob("*/initstate")}


def test_reading_registers_no_table_and_loads_no_module(host):
    modules = loaded_modules()
    assert host.ask(host.syn(1), time.monotonic_ns()).result(PATIENCE_S).none_matches
    assert loaded_modules() == modules

    host.nft("tcp dport 1 drop")
    host.namespace.iptables(4, {"filter": "-A INPUT -p tcp --dport 3 -j DROP"})
    modules = loaded_modules()
    before = host.namespace.run("nft", "--handle", "list ruleset")
    assert host.finding(1) == Finding("inet t c: tcp dport 1 drop", hook="input", rejects=False)
    assert host.finding(2) == Finding(none_matches=True)
    assert host.namespace.run("nft", "--handle", "list ruleset") == before
    assert host.namespace.run("sh", "-c", "cat /proc/net/ip*_tables_names || true") == ""
    assert loaded_modules() == modules


@pytest.mark.parametrize("backend", ["nft", "legacy"])
def test_one_read_serves_until_a_rule_is_replaced(host, backend):
    host.namespace.iptables(4, {"filter": "-A INPUT -p tcp --dport 1:2 -j DROP"}, backend)
    assert all("--dport 1:2" in host.finding(1).rule for _ in range(3))
    reads = 1 if kernel_has("namespace_cookies") else 3  # it cannot know the namespace again
    assert host.firewalls.reads == reads
    host.namespace.iptables(4, {"filter": "-R INPUT 1 -p tcp --dport 1:3 -j DROP"}, backend)
    assert "--dport 1:3" in host.finding(1).rule
    assert host.firewalls.reads == reads + 1


@native
@pytest.mark.parametrize(
    ("kind", "element", "directions"),
    [
        ("hash:ip", "127.0.0.1", "src"),
        ("hash:ip netmask 24", "127.0.0.9", "dst"),
        ("hash:net,port", "127.0.0.0/8,tcp:1", "src,dst"),
        ("hash:ip,port,net", "127.0.0.1,tcp:1,127.0.0.0/9", "dst,dst,src"),
        ("hash:net,iface", "127.0.0.0/8,lo", "src,src"),
        ("bitmap:port range 1-9", "1", "dst"),
        ("bitmap:ip range 127.0.0.0/24", "127.0.0.1", "dst"),
        ("list:set", "member", "src"),
    ],
)
def test_an_ipset_is_judged_as_it_is_now(host, kind, element, directions):
    sets = f"create s {kind}\ncreate member hash:ip\nadd member 127.0.0.1\n"
    host.namespace.run("ipset", "restore", input=sets)
    rules = f"-A INPUT -m set --match-set s {directions} -j DROP\n-A INPUT -p tcp -j DROP"
    host.namespace.iptables(4, {"filter": rules})
    for change, hits in (("flush s", 0), (f"add s {element}", 1), (f"del s {element}", 1)):
        host.namespace.run("ipset", *change.split())
        assert ("match-set" in host.finding(1).rule) == change.startswith("add")
        assert host.namespace.iptables_count(4, "match-set") == hits
    assert host.firewalls.reads == 1


@native
def test_a_set_that_packets_change_is_read_again(host):
    rules = "tcp dport 1 ip saddr @banned drop; tcp dport 2 add @banned { ip saddr }; drop"
    host.nft(rules, "set banned { type ipv4_addr; flags dynamic; }")
    assert host.finding(1).rule == "inet t c: drop"
    host.drop(2)
    # Nothing shows whether the address was there before this packet.
    assert "inet t c: tcp dport 1 ip saddr @banned drop" in host.finding(1).candidates


@native
def test_an_element_that_has_expired_is_not_blamed(host):
    host.nft("ip saddr @banned drop; drop", "set banned { type ipv4_addr; flags timeout; }")
    host.namespace.run("nft", "add element inet t banned { 127.0.0.1 timeout 1500ms }")
    assert "@banned" in host.finding(1).rule
    eventually(lambda: "127.0.0.1" not in host.namespace.run("nft", "list set inet t banned"))
    assert host.finding(1).rule == "inet t c: drop"


@native
def test_rules_that_came_after_the_drop_are_not_blamed(host):
    host.nft('drop comment "first"')
    early = host.drop(1)
    assert "first" in host.finding(1).rule
    host.nft('drop comment "second"')
    assert "second" in host.finding(1).rule
    assert "first" in host.ask(*early).result(PATIENCE_S).rule
    host.nft('drop comment "third"')
    assert "third" in host.finding(1).rule
    assert host.ask(*early).result(PATIENCE_S).rule is None


@native
def test_zeroed_counters_rule_nothing_out(host):
    rules = ":INPUT DROP\n-A INPUT -m limit --limit 1/hour -j DROP"
    host.namespace.iptables(4, {"filter": rules}, "legacy")
    dropped = host.drop(1)
    host.namespace.run("iptables-legacy", "--zero")
    finding = host.ask(*dropped).result(PATIENCE_S)
    assert finding.rule is None and len(finding.candidates) == 2


@native
def test_a_later_namespace_with_the_same_inode_has_its_own_rules(host):
    """The kernel soon gives a number out again, so the packets here only claim to share one."""
    host.nft('drop comment "first"')
    assert "first" in host.finding(1).rule
    rulesets = host.firewalls._worker._rulesets
    later = Host(host.firewalls)
    rulesets[later.namespace.inode, 4] = rulesets.pop((host.namespace.inode, 4))
    later.nft('drop comment "second"')
    assert "second" in later.finding(1).rule
    later.namespace.close()


def test_a_namespace_that_is_gone(host):
    packet, dropped_ns = host.drop(1)
    gone = Finding(unread="its namespace is gone")
    assert host.ask(packet._replace(netns=1), dropped_ns).result(PATIENCE_S) == gone
    host.namespace.close()
    assert host.ask(packet, dropped_ns).result(PATIENCE_S) == gone


@native
def test_nothing_is_certain_without_a_tool_for_each_ruleset(host, monkeypatch):
    host.nft("tcp dport 2 drop")
    host.namespace.iptables(4, {"filter": "-A INPUT -p tcp -j DROP"})
    real = programs.installed
    monkeypatch.setattr(programs, "installed", lambda name: real("gone" if name == "nft" else name))
    expected = ("iptables -t filter -A INPUT -p tcp -j DROP",)
    assert host.finding(1) == Finding(candidates=expected, unread="nft is not installed")
    host.namespace.run("nft", "delete table inet t")
    assert host.finding(1).rule == expected[0]


@native
@pytest.mark.parametrize("what", ["nft", ".", ".."])
@pytest.mark.parametrize("change", [("chmod", "g+w"), ("chmod", "o+w"), ("chown", "nobody")])
def test_a_tool_that_another_user_can_change_is_not_run(host, tmp_path, monkeypatch, what, change):
    (folder := tmp_path / "bin").mkdir()
    (folder / "nft").write_text(f"#!/bin/sh\n: > {tmp_path}/ran\n")
    (folder / "nft").chmod(0o755)
    subprocess.run([*change, folder / what], check=True)
    host.nft("drop")
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    assert host.finding(1).rule and not (tmp_path / "ran").exists()


@native
@pytest.mark.parametrize(
    ("script", "unread"),
    [
        (r"printf 'no\033[2J\nmore' >&2; exit 1", r"nft failed (no\x1b[2J)"),
        ("echo '{'", "nft printed JSON that is not valid"),
        ("exec sleep 60", "nft took over 0.2 s"),
    ],
)
def test_a_tool_that_fails(host, fake_nft, monkeypatch, script, unread):
    host.nft("drop")
    fake_nft(script)
    monkeypatch.setattr(tools, "PATIENCE_S", 0.2 if "sleep" in script else PATIENCE_S)
    assert host.finding(1) == Finding(unread=unread)


@native
def test_a_tables_name_is_never_given_to_nft_as_a_command(host, fake_nft, tmp_path):
    table = {"family": "ip", "name": "t; flush ruleset"}
    chain = {"family": "ip", "table": table["name"], "name": "c"}
    hooked = chain | {"type": "filter", "hook": "input", "prio": 0}
    rule = {"family": "ip", "table": table["name"], "chain": "c", "expr": [{"drop": None}]}
    script = json.dumps({"nftables": [{"table": table}, {"chain": hooked}, {"rule": rule}]})
    host.namespace.run("nft", "--json", "-f", "-", input=script)
    fake_nft(f'echo "$@" >> {tmp_path}/runs')  # with no JSON, tables are asked for one by one
    assert host.finding(1).unread
    assert "flush" not in (tmp_path / "runs").read_text()


@native
@pytest.mark.parametrize(("bit", "name"), [(12, "CAP_NET_ADMIN"), (21, "CAP_SYS_ADMIN")])
def test_a_capability_that_is_missing(host, bit, name):
    def ask_without_it():
        """Capabilities are a thread's own, and pass to those that it starts."""
        header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert libc.capget(header, sets) == 0
        sets[0] &= ~(1 << bit)
        assert libc.capset(header, sets) == 0
        return host.ask(*dropped).result(PATIENCE_S)

    host.nft("drop")
    dropped = host.drop(1)
    assert on_own_thread(ask_without_it) == Finding(unread=f"it needs {name}")


@native
def test_closing_in_mid_read_and_a_full_queue(host, fake_nft, tmp_path):
    host.nft("drop")
    fake_nft(f"echo $$ > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; exec sleep 60")
    dropped, threads = host.drop(1), set(threading.enumerate())
    futures = [host.ask(*dropped) for _ in range(worker.MAX_WAITING)]
    assert host.ask(*dropped).result(0).unread == "too many drops came at once"
    eventually((tmp_path / "pid").exists)
    tool = int((tmp_path / "pid").read_text())

    if not (child := os.fork()):
        host.firewalls.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    os.kill(tool, 0)
    assert not futures[0].done()

    host.firewalls.close()
    assert {each.result(0).unread for each in futures} == {"the trace ended first"}
    eventually(lambda: set(threading.enumerate()) <= threads)
    with pytest.raises(ProcessLookupError):
        os.kill(tool, 0)


@native
def test_a_flood_is_judged_by_source_port_only_where_rules_look_at_it(host):
    host.nft("tcp dport 1 drop; tcp sport < 2000 drop; reject")
    now_ns = time.monotonic_ns()
    futures = [host.ask(host.syn(port, n), now_ns) for port in (1, 2) for n in range(1500, 2500)]
    assert not wait(futures, PATIENCE_S).not_done
    rules = [each.result().rule.removeprefix("inet t c: ") for each in futures]
    assert rules == ["tcp dport 1 drop"] * 1000 + ["tcp sport < 2000 drop"] * 500 + ["reject"] * 500
    assert host.firewalls.reads == 1


@native
@pytest.mark.parametrize(
    ("ip", "nft", "iptables", "targets"),
    [
        (4, "dnat ip to 10.0.0.5:8080", "-j DNAT --to 10.0.0.5:8080", ("10.0.0.5:8080",)),
        (4, "dnat ip to 10.0.0.5", "-j DNAT --to 10.0.0.5", ("10.0.0.5:1",)),
        (6, "dnat ip6 to [fd00::5]:80", "-j DNAT --to [fd00::5]:80", ("[fd00::5]:80",)),
        (6, "dnat ip6 to fd00::5", "-j DNAT --to fd00::5", ("[fd00::5]:1",)),
        (4, "redirect to :81", "-j REDIRECT --to-ports 81", ("127.0.0.1:81",)),
        (
            4,
            "dnat ip addr . port to numgen inc mod 2 map { 0 : 10.0.0.5 . 5, 1 : 10.0.0.6 . 6 }",
            "-m statistic --mode random --probability 0.5 -j DNAT --to 10.0.0.5:5\n"
            "-A OUTPUT -p tcp --dport 1 -j DNAT --to 10.0.0.6:6",
            ("10.0.0.5:5", "10.0.0.6:6"),
        ),
    ],
)
def test_where_nat_may_send_a_syn(host, ip, nft, iptables, targets):
    def ask(port):
        packet = host.syn(port, ip=ip)._replace(hooks=("output",), tracking=Tracking("new"))
        asked = host.firewalls.targets_for(host.namespace.path, packet, time.monotonic_ns())
        return asked.result(PATIENCE_S)

    host.namespace.firewall("output", f"tcp dport 1 {nft}", "nat")
    assert (ask(1), ask(2)) == (targets, ())
    host.namespace.run("nft", "flush ruleset")
    host.namespace.iptables(ip, {"nat": f"-A OUTPUT -p tcp --dport 1 {iptables}"})
    assert (ask(1), ask(2)) == (targets, ())
