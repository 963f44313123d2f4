"""From a listing and a packet to the rule. The host is a table of answers."""

import json
from contextlib import nullcontext

import pytest

from cmtrace.firewall import facts, nft_listing, walk, xt_listing
from cmtrace.firewall.elimination import judge, shown
from cmtrace.firewall.facts import Facts
from cmtrace.firewall.finding import Finding, Unreadable
from cmtrace.firewall.packet import Addresses, Packet, Tracking
from cmtrace.firewall.rules import BaseChain, Rule, Table, Verdict
from cmtrace.firewall.view import CONFIRMED, DST_NAT, DST_NAT_DONE, SRC_NAT_DONE, Case
from cmtrace.host import links, routes

ADDRESSES = Addresses("10.0.0.1", 40000, "10.0.0.2", 443)
NEW = Tracking("new", mark=0, original=ADDRESSES)
SYN = Packet(1, ("input",), 4, 6, ADDRESSES, 2, 64, 0, 60, 0, None, NEW, False, 2, 2, 1)
FOLDED = SYN._replace(addresses=ADDRESSES._replace(sport=None), mark=None, tcp_flags=None)
LEAVING = SYN._replace(hooks=("output", "postrouting"), arrived_by=0, route_device=2)
MAYBE = "-m limit --limit 1/sec"


class Host(Facts):
    def __init__(self, conntrack_drops=False, ipvs=()):
        super().__init__({})
        eth0 = links.Link(*[None] * len(links.Link._fields))._replace(ifindex=2, name="eth0")
        self._answers = {
            links.link: eth0,
            facts.route: routes.Decision("local", 1),
            facts.addresses_of: ["10.0.0.2"],
            facts.conntrack_may_have_dropped: conntrack_drops,
            facts.ipvs_ports: frozenset(ipvs),
        }

    def ask(self, question, *arguments):
        return self._answers[question]


def chains(**tables):
    """Each rule is a line of iptables-save, with or without its counter."""
    listing = ""
    for name, lines in tables.items():
        names = {line.partition("-A ")[2].split()[0] for line in lines if "-A " in line}
        listing += f"*{name}\n"
        listing += "".join(f":{hook.upper()} ACCEPT [0:0]\n" for hook in xt_listing.HOOKS[name])
        listing += "".join(f":{each} - [0:0]\n" for each in names if each.islower())
        listing += "".join(f"{'[0:0] ' * line.startswith('-')}{line}\n" for line in lines)
    found = xt_listing.tables("iptables", listing, {})
    return [chain for name in found for chain in xt_listing.base_chains(name, found[name])]


def finding(ruleset, packet=SYN, age_s=1, earlier=(), **host):
    """With a positive age, the counters are from before the drop."""
    return judge(Case(packet, Host(**host), age_s), ruleset, earlier)


def truth(found):
    """Of the first of two rules, of which the second drops all."""
    return None if found.candidates else "first" in found.rule


@pytest.mark.parametrize(
    ("match", "expected"),
    [
        ("-s 10.0.0.0/30", True),
        ("-s 10.0.0.1/255.0.0.255", True),
        ("! -d 10.0.0.2/32", False),
        ("-p udp -m udp --dport 443", False),
        ("-p icmp -m icmp --icmp-type 8", False),
        ("-p tcp -m tcp --dport 400:500 --tcp-flags FIN,SYN,RST,ACK SYN", True),
        ("-p tcp -m tcp --tcp-option 2", None),
        ("-p tcp -m multiport ! --ports 22,40000", False),
        ("-i eth+", True),
        ("-i eth", False),
        ("! -o eth+", True),
        ("-f", False),
        ("-m conntrack --ctstate DNAT", False),
        ("-m conntrack --ctstate NEW --ctdir REPLY", False),
        ("-m conntrack --ctreplsrc 10.0.0.2", None),
        ("-m addrtype --dst-type LOCAL,BROADCAST", True),
        ("-m addrtype --dst-type LOCAL --limit-iface-in", None),
        ("-m owner --uid-owner 0", None),
        ("-m physdev ! --physdev-is-in", True),
        ("-m pkttype --pkt-type broadcast", False),
        ("-m recent --set --name DEFAULT --mask 255.255.255.255 --rsource", True),
        ("-m recent --rcheck --name DEFAULT", None),
        ("-m comment --comment -j", True),
        ('-m comment --comment "x\\"\n[0:0] -A INPUT -j ACCEPT" -m mark --mark 0x0', True),
        ("-m tomorrows --unheard-of 1", None),
        ("-m tomorrows -m ttl --ttl-gt 64", False),
        ("-m mark --mark nonsense", None),
    ],
)
def test_iptables_matches(match, expected):
    rules = [f"-A INPUT {match} -m comment --comment first -j DROP", "-A INPUT -j DROP"]
    assert truth(finding(chains(filter=rules))) is expected


def nftables(*rules, sets=()):
    table = Table("inet t", policies={"c": Rule("policy accept", (Verdict("accept"),))})
    entries = [{"table": {"name": "t", "handle": 1}}, *({"set": each} for each in sets)]
    listing = "table inet t { # handle 1\n"
    for handle, (text, statements) in enumerate(rules):
        entries.append({"rule": {"table": "t", "chain": "c", "handle": handle, "expr": statements}})
        listing += f"\t\t{text} # handle {handle}\n"
    nft_listing.fill("inet", {"t": table}, json.dumps({"nftables": entries}), listing, {"eth0": 2})
    return [BaseChain(table, "c", "ip", "input", 0)]


def header(protocol, field):
    return {"payload": {"protocol": protocol, "field": field}}


def meta(key):
    return {"meta": {"key": key}}


DPORT, SADDR = header("tcp", "dport"), header("ip", "saddr")
TEN = {"prefix": {"addr": "10.0.0.0", "len": 8}}


@pytest.mark.parametrize(
    ("left", "op", "right", "expected"),
    [
        (DPORT, "<=", 443, True),
        (header("udp", "dport"), "!=", 53, False),
        (header("ip6", "saddr"), "!=", "::1", False),
        (header("icmp", "type"), "==", "unheard-of", False),
        (header("tcp", "window"), "==", 1, None),
        ({"&": [SADDR, "255.0.0.255"]}, "==", "10.0.0.1", True),
        ({"&": [header("tcp", "flags"), [2, 16]]}, "==", 2, True),
        ({"&": [header("tcp", "flags"), {"|": [1, 2, 4, 16]}]}, "!=", 2, False),
        ({"ct": {"key": "state"}}, "in", [2, 8], True),
        ({"ct": {"key": "state"}}, "!", [2, 8], False),
        ({"ct": {"key": "helper"}}, "==", "ftp", None),
        (meta("iifname"), "==", "eth*", True),
        (meta("iifname"), "==", "eth\\*", False),
        (meta("iifname"), "==", {"set": ["lo", "e*"]}, True),
        (meta("iif"), "==", "eth0", True),
        (meta("iif"), "==", "17", False),
        (meta("protocol"), "==", 8, True),
        (meta("mark"), "==", "named_in_rt_marks", None),
        ({"concat": [SADDR, DPORT]}, "==", {"set": [{"concat": [TEN, {"range": [1, 999]}]}]}, True),
        ({"concat": [meta("cpu"), DPORT]}, "==", {"set": [{"concat": [0, 80]}]}, False),
        ({"concat": [meta("cpu"), DPORT]}, "==", {"set": [{"concat": [0, 443]}]}, None),
        (DPORT, "==", {"set": [{"range": [500, 600]}, {"range": [400, 443]}]}, True),
        (DPORT, "==", {"set": [{"range": [444, 600]}, {"range": [1, 442]}]}, False),
        (DPORT, "==", {"set": [80, "*"]}, True),
        (DPORT, "==", {"set": [80, {"unheard-of": 1}]}, None),
        (DPORT, "==", {"set": [{"elem": {"val": 443, "limit": {"rate": 1}}}]}, None),
        (DPORT, "!=", "@empty", True),
        (DPORT, "==", "@missing", None),
        ({"unheard-of": None}, "==", 1, None),
        (DPORT, "unheard-of", 1, None),
    ],
)
def test_nftables_matches(left, op, right, expected):
    first = "first", [{"match": {"op": op, "left": left, "right": right}}, {"drop": None}]
    ruleset = nftables(first, ("second", [{"drop": None}]), sets=[{"table": "t", "name": "empty"}])
    assert truth(finding(ruleset)) is expected


@pytest.mark.parametrize("statement", [{"queue": {"num": 1}}, {"xt": None}, "jump { drop }", {}])
def test_a_statement_that_is_not_understood_may_drop(statement):
    found = finding(nftables(("first", [statement]), ("second", [{"drop": None}])))
    assert found == Finding(candidates=("inet t c: first", "inet t c: second"), hook="input")


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        (["-A INPUT -j a", "-A INPUT -j REJECT", "-A a -j RETURN", "-A a -j DROP"], "REJECT"),
        (["-A INPUT -g a", "-A INPUT -j REJECT", "-A a", ":INPUT DROP [0:0]"], "-P INPUT DROP"),
        ([f"-A INPUT {MAYBE} -j ACCEPT", "-A INPUT -j DROP"], "-A INPUT -j DROP"),
        ([f"-A INPUT {MAYBE} -j a", "-A INPUT -j a", "-A a -j DROP"], "-A a -j DROP"),
        ([f"-A INPUT {MAYBE} -j DROP"], "limit"),
    ],
)
def test_ways_through_chains(rules, named):
    assert named in finding(chains(filter=rules)).rule


def test_what_a_flood_does_not_share_is_not_judged():
    rules = [f"-A INPUT -p tcp -m tcp --sport {port} -j DROP" for port in range(10)]
    found = finding(chains(filter=rules), FOLDED)
    assert (len(found.candidates), found.more_candidates, found.rejects) == (4, 6, False)


def test_an_earlier_chain_saw_the_mark_that_a_later_one_changed():
    early = ["-A INPUT -m mark --mark 0x1 -j DROP"]
    late = ["-A INPUT -j MARK --set-xmark 0x1/0xffffffff", "-A INPUT -j REJECT"]
    assert len(finding(chains(mangle=early, filter=late), SYN._replace(mark=1)).candidates) == 2
    assert "DROP" in finding(chains(mangle=early, filter=late[1:]), SYN._replace(mark=1)).rule


@pytest.mark.parametrize(
    ("status", "tables"),
    [
        (0, ["mangle"]),
        (DST_NAT | DST_NAT_DONE, ["filter"]),
        (DST_NAT | DST_NAT_DONE | SRC_NAT_DONE | CONFIRMED, ["mangle", "filter"]),
    ],
)
def test_how_far_nat_had_got(status, tables):
    rule = ["-A OUTPUT -d 10.0.0.2/32 -j DROP"]
    packet = LEAVING._replace(tracking=NEW._replace(status=status))
    found = finding(chains(mangle=rule, nat=[], filter=rule), packet)
    assert [text.split()[2] for text in found.candidates or [found.rule]] == tables


def test_a_rejects_answer_has_been_through_nat():
    packet = SYN._replace(tracking=NEW._replace(status=DST_NAT_DONE | SRC_NAT_DONE))
    ruleset = chains(nat=[], filter=[f"-A INPUT {MAYBE} -j DROP", "-A INPUT -j REJECT"])
    assert "REJECT" in finding(ruleset, packet).rule


@pytest.mark.parametrize(
    ("rule", "packet", "host", "certain"),
    [
        (f"-A INPUT {MAYBE} -j DROP", SYN, {"conntrack_drops": True}, False),
        (f"-A INPUT {MAYBE} -j DROP", SYN, {"ipvs": [443]}, False),
        (f"-A INPUT {MAYBE} -j DROP", SYN, {"ipvs": [80]}, True),
        ("-A INPUT -j DROP", SYN, {"conntrack_drops": True, "ipvs": [443]}, True),
        ("-A OUTPUT -j DROP", LEAVING._replace(tracking=None), {"conntrack_drops": True}, False),
        ("-A OUTPUT -j DROP", LEAVING._replace(tracking=None), {}, True),
    ],
)
def test_what_else_may_have_dropped_it(rule, packet, host, certain):
    found = finding(chains(filter=[rule]), packet, **host)
    assert (found.rule or found.candidates[0]).endswith(rule) and bool(found.rule) == certain


def counted(first, second):
    return chains(
        filter=[f"[{first}:0] -A INPUT {MAYBE} -j DROP", f"[{second}:0] -A INPUT -j REJECT"]
    )


@pytest.mark.parametrize(
    ("before", "after", "age_s", "named"),
    [
        (None, (1, 0), -1, "DROP"),
        (None, (0, 1), -1, "REJECT"),
        (None, (0, 1), 1, None),
        (None, (0, 0), -1, None),
        (None, (1, 1), -1, None),
        ((5, 5), (5, 6), -1, "REJECT"),
        ((5, 5), (6, 6), -1, None),
        ((5, 5), (1, 6), -1, None),
    ],
)
def test_counters(before, after, age_s, named):
    found = finding(counted(*after), age_s=age_s, earlier=counted(*before) if before else ())
    assert (found.rule and found.rule.split()[-1]) == named


@pytest.mark.parametrize(("depth", "gives_up"), [(3, False), (12, True)])
def test_the_work_is_bounded(depth, gives_up, monkeypatch):
    monkeypatch.setattr(walk, "_MAX_RULES", 10_000)
    rules = [f"-A c{n} {MAYBE} -j c{n + 1}" for n in range(depth) for _ in range(9)]
    rules += [f"-A c{depth} {MAYBE} -j DROP", "-A INPUT -j c0"]
    with pytest.raises(Unreadable) if gives_up else nullcontext():
        assert finding(chains(filter=rules)).rule.endswith("DROP")


def test_a_rule_is_shown_short_and_as_text():
    ports = ", ".join(map(str, range(1000, 3000)))
    text = shown(f'tcp dport {{ {ports} }} drop comment "{{ \x1b[2J }}"')
    assert text.endswith('1015, ... 1,984 more } drop comment "{ \\x1b[2J }"')
    assert len(shown("x" * 5000 + " drop")) < 700
