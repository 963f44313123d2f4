"""Rulesets as real hosts have them, and the rarer parts of nftables, against the kernel's trace."""

import itertools
from contextlib import closing

import pytest

from cmtrace.firewall import rulesets
from tests.live.networks import CONTAINER, PUBLISHED, SIBLING, WAN, endpoint
from tests.live.oracles import IPTABLES_TRACING, TRACING, Trace, know_all_neighbours, send_syn
from tests.live.world import BEYOND, CLIENT, PORT, assert_has, both_versions, once

pytestmark = [once, pytest.mark.native]
_SOURCE_PORTS = itertools.count(20_000)


def knock(world, address, port, sender=None, through_iptables=False):
    """Gives the event of a SYN that the router drops, which must name the kernel's rule."""
    source_port = next(_SOURCE_PORTS)
    with closing(Trace(world.router)) as trace:
        (sender or world.client).call(send_syn, address, port, source_port)
        rule = trace.dropper(through_iptables)
    event = world.find("connect", lport=source_port)
    assert rule and event.rule == rule, event.detail
    return event


def load(world, script):
    know_all_neighbours(world)
    world.router.run("nft", "-f", "-", input=TRACING + script)


ZONES = """
table inet firewalld {
    chain mangle_PREROUTING {
        type filter hook prerouting priority mangle + 10; policy accept;
        iifname "wan0" goto mangle_PRE_public
    }
    chain mangle_PRE_public { }
    chain nat_PREROUTING { type nat hook prerouting priority dstnat + 10; policy accept; }
    chain filter_PREROUTING {
        type filter hook prerouting priority filter + 10; policy accept;
        icmpv6 type { nd-router-advert, nd-neighbor-solicit } accept
        meta nfproto ipv6 fib saddr . mark . iif oif missing drop
    }
    chain filter_INPUT {
        type filter hook input priority filter + 10; policy accept;
        ct state { established, related } accept
        ct status dnat accept
        ct state invalid drop
        iifname "lo" accept
        jump filter_INPUT_ZONES
        reject with icmpx admin-prohibited
    }
    chain filter_FORWARD {
        type filter hook forward priority filter + 10; policy accept;
        ct state { established, related } accept
        ct status dnat accept
        ip6 daddr { ::/96, ::ffff:0.0.0.0/96, 2002::/24 } reject with icmpv6 addr-unreachable
        reject with icmpx admin-prohibited
    }
    chain filter_INPUT_ZONES {
        iifname "lan0" goto filter_IN_drop
        iifname "wan0" goto filter_IN_public
        goto filter_IN_public
    }
    chain filter_IN_drop { drop; }
    chain filter_IN_public {
        jump filter_IN_public_log
        jump filter_IN_public_deny
        jump filter_IN_public_allow
        meta l4proto { icmp, ipv6-icmp } accept
        reject with icmpx admin-prohibited
    }
    chain filter_IN_public_log { tcp dport 23 limit rate 3/minute log group 1; }
    chain filter_IN_public_deny { tcp dport 23 ct state { new, untracked } drop; }
    chain filter_IN_public_allow {
        tcp dport 22 ct state { new, untracked } accept
        ip6 daddr fe80::/64 udp dport 546 ct state { new, untracked } accept
        tcp dport 21 ct helper "ftp" accept
    }
}
"""


@both_versions
def test_zones_as_firewalld_has_them(routed, ip):
    load(routed, ZONES)
    assert "filter_IN_public: reject" in knock(routed, WAN[ip], 80).rule
    assert "filter_IN_public_deny" in knock(routed, WAN[ip], 23).rule
    assert "filter_IN_drop: drop" in knock(routed, WAN[ip], 22, routed.server).rule
    assert_has(knock(routed, BEYOND[ip], 80), cause="firewall_reject", drop_hook="forward")


UFW = """
    :INPUT DROP
    :FORWARD DROP
    :ufw-before-input -
    :ufw-not-local -
    :ufw-user-input -
    :ufw-user-limit -
    :ufw-user-limit-accept -
    :ufw-after-input -
    :ufw-skip-to-policy-input -
    -A INPUT -j ufw-before-input
    -A INPUT -j ufw-after-input
    -A INPUT -m limit --limit 3/min --limit-burst 10 -j NFLOG --nflog-prefix "[UFW BLOCK] "
    -A ufw-before-input -i lo -j ACCEPT
    -A ufw-before-input -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
    -A ufw-before-input -m conntrack --ctstate INVALID -j DROP
    -A ufw-before-input -j ufw-not-local
    -A ufw-before-input -j ufw-user-input
    -A ufw-not-local -m addrtype --dst-type LOCAL -j RETURN
    -A ufw-not-local -m addrtype --dst-type MULTICAST -j RETURN
    -A ufw-not-local -j DROP
    -A ufw-user-input -p tcp --dport 22 -m conntrack --ctstate NEW -m recent --set
    -A ufw-user-input -p tcp --dport 22 -m recent --update --hitcount 1 -j ufw-user-limit
    -A ufw-user-input -p tcp --dport 22 -j ufw-user-limit-accept
    -A ufw-user-input -p tcp --dport 25 -j DROP
    -A ufw-user-limit -j REJECT
    -A ufw-user-limit-accept -j ACCEPT
    -A ufw-after-input -p tcp --dport 445 -j ufw-skip-to-policy-input
    -A ufw-skip-to-policy-input -j DROP
"""


@both_versions
def test_chains_as_ufw_has_them(routed, ip):
    know_all_neighbours(routed)
    routed.router.iptables(ip, {"raw": IPTABLES_TRACING.strip(), "filter": UFW.strip()})
    named = {22: "ufw-user-limit -j REJECT", 25: "--dport 25", 445: "skip-to", 80: "-P INPUT DROP"}
    for port, part in named.items():
        assert part in knock(routed, WAN[ip], port, through_iptables=True).rule


@both_versions
def test_services_as_kube_proxy_has_them_in_nftables(routed, ip):
    family, service = ("ip", "10.96.0.10") if ip == 4 else ("ip6", "fd00:96::10")
    key, kind = f"{family} daddr . meta l4proto . th dport", f"ipv{ip}_addr"
    load(
        routed,
        f"""table {family} kube-proxy {{
        set cluster-ips {{ type {kind}; elements = {{ {service} }}; }}
        chain reject-chain {{ reject; }}
        chain endpoint-db {{ meta l4proto tcp dnat to {endpoint(BEYOND[ip], PORT)}; }}
        chain service-db {{
            meta mark set meta mark | 0x4000
            numgen random mod 1 vmap {{ 0 : goto endpoint-db }}
        }}
        map service-ips {{
            type {kind} . inet_proto . inet_service : verdict
            elements = {{ {service} . tcp . 80 : goto service-db }}
        }}
        map no-endpoint-services {{
            type {kind} . inet_proto . inet_service : verdict
            elements = {{ {service} . tcp . 81 comment "shop/web" : goto reject-chain }}
        }}
        chain filter-prerouting {{
            type filter hook prerouting priority dstnat - 10
            ct state new {key} vmap @no-endpoint-services
        }}
        chain nat-prerouting {{
            type nat hook prerouting priority dstnat
            {key} vmap @service-ips
        }}
        chain filter-forward {{
            type filter hook forward priority filter - 10
            ct state invalid drop
            {family} daddr @cluster-ips drop comment "to an invalid port"
            meta mark & 0x4000 != 0 ct original {family} daddr {service} drop comment "policy"
        }}
        }}""",
    )
    routed.router.ip(f"route add {service} via {BEYOND[ip]}")
    assert_has(knock(routed, service, 81), cause="firewall_reject", drop_hook="prerouting")
    assert "invalid port" in knock(routed, service, 82).rule
    assert "policy" in knock(routed, service, 80).rule


def test_marks_as_kubelet_and_calico_use_them(routed):
    know_all_neighbours(routed)
    nat = """:KUBE-MARK-DROP -
        -A PREROUTING -p tcp --dport 1 -j KUBE-MARK-DROP
        -A KUBE-MARK-DROP -j MARK --or-mark 0x8000"""
    filtering = """:cali-tw -
        :cali-pi -
        -A FORWARD -m conntrack --ctstate INVALID -j DROP
        -A FORWARD -m mark --mark 0x8000/0x8000 -j DROP
        -A FORWARD -j MARK --set-xmark 0x0/0x30000
        -A FORWARD -o lan+ -j cali-tw
        -A FORWARD -m mark --mark 0x10000/0x10000 -p tcp --dport 3 -j REJECT
        -A FORWARD -j MARK --set-xmark 0x10000/0x10000
        -A cali-tw -m mark --mark 0x0/0x20000 -j cali-pi
        -A cali-tw -m mark --mark 0x10000/0x10000 -j RETURN
        -A cali-tw -m comment --comment "no policy passed it" -m mark --mark 0x0/0x20000 -j DROP
        -A cali-pi -p tcp --dport 3 -j MARK --set-xmark 0x10000/0x10000"""
    routed.router.iptables(4, {"raw": IPTABLES_TRACING.strip(), "nat": nat, "filter": filtering})
    for port, part in {1: "0x8000", 2: "no policy", 3: "REJECT"}.items():
        assert part in knock(routed, BEYOND[4], port, through_iptables=True).rule


def test_priorities_dormant_tables_and_other_devices(routed):
    def table(family, name, hook, flags=""):
        chain = f"chain c {{ type filter hook {hook}; tcp dport 1-9 drop; }}"
        return f"table {family} {name} {{ {flags} {chain}\n}}\n"

    load(
        routed,
        table("ip", "late", "input priority 5")
        + table("inet", "early", "input priority -5")
        + table("ip6", "other_version", "input priority -10")
        + table("ip", "asleep", "input priority -20", "flags dormant;")
        + table("netdev", "other_device", "ingress device lan0 priority 0"),
    )
    assert "early" in knock(routed, WAN[4], 1).rule


@pytest.mark.parametrize(
    ("family", "hook"),
    [
        ("netdev", "ingress device wan0"),
        ("inet", "ingress device wan0"),
        ("netdev", "egress devices = { lo, lan0 }"),
    ],
)
def test_a_devices_own_chains(routed, family, hook):
    rules = f"meta nftrace set 1; udp dport 1 drop; ip saddr {CLIENT[4]} tcp dport 1 drop"
    load(
        routed,
        f"table {family} t {{ chain c {{ type filter hook {hook} priority 0; {rules}; }}\n}}",
    )
    assert knock(routed, BEYOND[4], 1).rule.startswith(f"{family} t c: ip saddr")


@both_versions
@pytest.mark.parametrize("hook", ["prerouting", "forward", "postrouting"])
def test_the_bridge_family(docker, ip, hook):
    docker.server.listen(CONTAINER[ip], PORT)
    docker.sibling.connect(CONTAINER[ip], PORT)  # the bridge learns both ports
    port = "iifname veth-sibling" if hook == "prerouting" else "oifname veth-server"
    rules = (
        f"tcp dport 2 drop; {port.replace(' ', ' != ')} tcp dport 1 drop; {port} tcp dport 1 drop"
    )
    chain = f"type filter hook {hook} priority 0; meta nftrace set 1; {rules}"
    docker.router.run("nft", "-f", "-", input=f"table bridge t {{ chain c {{ {chain}; }}\n}}")
    assert_has(knock(docker, CONTAINER[ip], 1, docker.sibling), drop_hook="bridge")


def test_a_bridges_ports_in_iptables(docker):
    docker.server.listen(CONTAINER[4], PORT)
    docker.sibling.connect(CONTAINER[4], PORT)
    docker.publish(4)
    rules = """-I DOCKER-USER -m physdev --physdev-in veth-sib+ --physdev-out veth-server -j DROP
        -I DOCKER-USER -m physdev --physdev-in veth-server -j DROP
        -I DOCKER-USER -m physdev ! --physdev-is-bridged -m conntrack --ctorigdstport 15432 -j DROP
    """
    docker.router.iptables(4, {"raw": IPTABLES_TRACING.strip(), "filter": rules.strip()})
    assert "veth-sib+" in knock(docker, CONTAINER[4], 1, docker.sibling, True).rule
    docker.client.call(send_syn, SIBLING[4], 1, 19_999)
    assert "-P FORWARD DROP" in docker.find("connect", lport=19_999).rule
    assert "ctorigdstport" in knock(docker, WAN[4], PUBLISHED, through_iptables=True).rule


def test_a_table_that_only_looks_like_iptables(routed):
    """iptables-save would print its first rule as one that drops all of TCP."""
    rules = "tcp dport { 1, 2 } counter drop; tcp window 1 counter drop; tcp dport 3 counter drop"
    load(
        routed,
        f"table ip filter {{ chain INPUT {{ type filter hook input priority 0; {rules}; }}\n}}",
    )
    assert "ip filter INPUT: tcp dport 3" in knock(routed, WAN[4], 3).rule


def test_counters_tell_rules_apart_that_cannot_be_judged(routed, monkeypatch):
    monkeypatch.setattr(rulesets, "_RECOUNT_NS", 0)
    monkeypatch.setattr(rulesets, "_RECOUNTING_SHARE", 1)
    rules = "tcp flags syn numgen inc mod 2 0 counter drop; tcp flags syn counter drop"
    load(routed, f"table ip t {{ chain c {{ type filter hook input priority 0; {rules}; }}\n}}")
    by_chance = ["numgen" in knock(routed, WAN[4], 1).rule for _ in range(3)]
    assert by_chance == [True, False, True]
