"""A router on this kernel drops or refuses a SYN that it was to pass on."""

import socket
from functools import partial

import pytest

from tests.features import given, kernel_has
from tests.live.actors import PATIENCE_S
from tests.live.networks import PUBLISHED, WAN, subnet
from tests.live.world import (
    BEYOND,
    CLIENT,
    PORT,
    SERVER,
    assert_has,
    assert_mentions,
    both_versions,
    both_versions_natively,
    failing_with,
    once,
)

ANY = {4: "0.0.0.0", 6: "::"}


@both_versions
def test_a_forwarded_packet_is_not_the_event_of_a_listener_on_the_router(routed, ip):
    routed.daemon.listen(ANY[ip], 443)
    routed.router.firewall("forward", "tcp dport 443 counter drop")
    port = routed.client.give_up(BEYOND[ip], 443, after=routed.router.nft_count)
    connect, reject = routed.find("connect"), routed.find("reject")
    assert_has(reject, pid=None, comm=None, netns=routed.router.inode)
    assert_has(reject, laddr=BEYOND[ip], lport=443, raddr=CLIENT[ip], rport=port)
    assert_has(reject, peer_pid=routed.client.pid, flow=connect.flow)
    assert connect.peer_pid != routed.daemon.pid
    for event in (connect, reject):
        assert_has(event, cause="firewall_drop", drop_reason=given("NETFILTER_DROP"))
        assert_has(event, drop_netns=routed.router.inode, drop_hook="forward", drop_device="wan0")
        assert_mentions(event.detail, "wan0", "lan0")
        assert_mentions(event.rule, "test", "filter_forward", "tcp dport 443", "drop")


@both_versions_natively
def test_no_listener_behind_a_masquerade(routed, ip):
    routed.masquerade()
    with failing_with("ECONNREFUSED"):
        routed.client.connect(BEYOND[ip], PORT)
    assert routed.far.counter("TcpOutRsts") == 1
    connect, reject = routed.find("connect"), routed.find("reject")
    assert_has(connect, cause="no_listener", snat_addr=reject.raddr, snat_port=reject.rport)
    assert_has(reject, cause="no_listener", snat_addr=CLIENT[ip], snat_port=connect.lport)
    assert_has(reject, peer_pid=routed.client.pid, peer_netns=routed.near.inode)


@both_versions_natively
def test_a_drop_rule_behind_a_masquerade(routed, ip):
    routed.masquerade()
    routed.server.listen(BEYOND[ip], PORT)
    routed.far.firewall("input", f"tcp dport {PORT} counter drop")
    routed.client.give_up(BEYOND[ip], PORT, after=routed.far.nft_count)
    connect, reject = routed.find("connect"), routed.find("reject")
    for event in (connect, reject):
        assert_has(event, cause="firewall_drop", drop_netns=routed.far.inode)
        assert_has(event, drop_hook="input", drop_device="eth0")
    assert_has(reject, pid=routed.server.pid, peer_pid=routed.client.pid)
    assert_has(connect, peer_pid=routed.server.pid, peer_comm="server")


def drop_after_dnat(routed, ip):
    routed.publish(ip)
    routed.router.firewall("forward", f"tcp dport {PORT} counter drop")
    routed.client.give_up(WAN[ip], PUBLISHED, after=routed.router.nft_count)
    reject = routed.find("reject")
    assert_has(reject, cause="firewall_drop", netns=routed.router.inode, drop_hook="forward")
    assert_has(reject, laddr=BEYOND[ip], lport=PORT, nat_addr=WAN[ip], nat_port=PUBLISHED)


@both_versions
def test_a_drop_after_dnat_has_both_addresses(routed, ip):
    drop_after_dnat(routed, ip)
    connect = routed.find("connect")
    assert_has(connect, raddr=WAN[ip], rport=PUBLISHED, nat_addr=BEYOND[ip], nat_port=PORT)


@once
@both_versions_natively
def test_it_is_shown_when_only_the_router_and_the_mapped_port_are_traced(untraced, watch, ip):
    watch(netns=untraced.router.inode, port=PUBLISHED)
    drop_after_dnat(untraced, ip)


@both_versions_natively
def test_a_reject_that_a_client_gets_without_blocking(routed, ip):
    routed.router.iptables(ip, {"filter": "-A FORWARD -j REJECT"})
    with failing_with("ECONNREFUSED"):
        routed.client.connect(BEYOND[ip], PORT, timeout=PATIENCE_S)
    connect = routed.find("connect")
    assert_has(connect, errno="ECONNREFUSED", cause="firewall_reject", drop_hook="forward")
    assert "gave up" not in connect.detail
    assert_mentions(connect.rule, "filter", "-A FORWARD -j REJECT")


@both_versions
def test_a_firewall_that_resets_says_so_at_its_own_end(world, ip):
    world.far.firewall("input", f"tcp dport {PORT} counter reject with tcp reset")
    with failing_with("ECONNREFUSED"):
        world.client.connect(SERVER[ip], PORT)
    assert world.far.nft_count() == 1
    for event in world.expect(["connect ECONNREFUSED firewall_reject"], ["reject firewall_reject"]):
        assert_mentions(event.rule, "filter_input", "reject with tcp reset")


def failed_insertions(namespace):
    words = namespace.run("conntrack", "--stats").split()
    return sum(int(word.split("=")[1]) for word in words if word.startswith("insert_failed="))


@both_versions
def test_a_masquerade_with_no_port_left(routed, ip):
    routed.masquerade("to :50000")
    routed.router.firewall("forward", "tcp dport 23 drop")  # not to be blamed
    _, theirs = routed.pair(ip)
    assert theirs.getpeername()[1] == 50000
    routed.client.give_up(BEYOND[ip], PORT, after=partial(failed_insertions, routed.router))
    for event in (routed.find("connect", ok=False), routed.find("reject")):
        assert_has(event, cause="conntrack_drop", drop_netns=routed.router.inode, rule=None)
        assert_mentions(event.detail, "port")


def assert_dropped_by_the_router(routed, *causes):
    connect = routed.find("connect")
    assert connect.cause in causes, connect.detail
    assert bool(connect.drop_reason) == kernel_has("drop_reasons")
    assert_has(connect, drop_netns=routed.router.inode, drop_device="wan0", rule=None)
    assert "run `cmtrace" not in connect.detail
    return connect


@once
@both_versions_natively
def test_forwarding_is_off(routed, ip):
    routed.router.sysctl(f"ipv{ip}/conf/all/forwarding", 0)
    counted = partial(routed.router.counter, "IpInAddrErrors" if ip == 4 else "Ip6InAddrErrors")
    routed.client.give_up(BEYOND[ip], PORT, after=counted)
    assert "forward" in assert_dropped_by_the_router(routed, "kernel_drop").detail


@once
@pytest.mark.native
@both_versions
def test_the_router_has_no_route(routed, ip):
    routed.router.ip(f"route delete {subnet(BEYOND[ip])}")
    with failing_with("ENETUNREACH"):
        routed.client.connect(BEYOND[ip], PORT, timeout=PATIENCE_S)
    assert routed.router.counter("IpExtInNoRoutes" if ip == 4 else "Ip6InNoRoutes")
    connect = assert_dropped_by_the_router(routed, "icmp_error", "no_route")
    assert_has(connect, errno="ENETUNREACH", drop_reason=given("IP_INNOROUTES"))


@once
@pytest.mark.native
@both_versions
def test_the_ttl_runs_out(routed, ip):
    hops = (
        (socket.SOL_IP, socket.IP_TTL)
        if ip == 4
        else (socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS)
    )
    with failing_with("EHOSTUNREACH"):
        routed.client.connect(BEYOND[ip], PORT, [(*hops, 1)], timeout=PATIENCE_S)
    assert routed.router.counter("IcmpOutTimeExcds" if ip == 4 else "Icmp6OutTimeExcds")
    assert_dropped_by_the_router(routed, "icmp_error", "kernel_drop")


@once
def test_the_routers_rp_filter(routed):
    mac = routed.router.run("ip", "-brief", "link", "show", "wan0").split()[2]
    routed.near.ip(f"neighbour add {WAN[4]} lladdr {mac} dev eth0")  # it would filter ARP too
    routed.router.sysctl("ipv4/conf/all/rp_filter", 1)
    routed.router.ip(f"route add {CLIENT[4]} dev lan0")
    counted = partial(routed.router.counter, "TcpExtIPReversePathFilter")
    routed.client.give_up(BEYOND[4], PORT, after=counted)
    assert_has(assert_dropped_by_the_router(routed, "rp_filter"), drop_reason=given("IP_RPFILTER"))
