"""Containers on a bridge, behind the rules that Docker makes."""

from functools import partial

import pytest

from tests.live.networks import CONTAINER, PUBLISHED, WAN, connected
from tests.live.world import (
    CLIENT,
    LOOPBACK,
    PORT,
    assert_has,
    assert_mentions,
    both_versions,
    both_versions_natively,
    failing_with,
    once,
)

pytestmark = once


@both_versions_natively
def test_a_published_port(docker, ip):
    docker.publish(ip)
    listener = docker.server.listen(CONTAINER[ip], PORT)
    ours, theirs = connected(docker.client, WAN[ip], PUBLISHED, listener)
    assert theirs.getpeername()[:2] == ours.getsockname()[:2]
    connect, accept = docker.find("connect"), docker.find("accept")
    assert_has(connect, ok=True, nat_addr=CONTAINER[ip], nat_port=PORT, snat_addr=None)
    assert_has(accept, nat_addr=WAN[ip], nat_port=PUBLISHED, snat_addr=None, flow=connect.flow)


@pytest.mark.native
@both_versions
def test_a_published_port_whose_server_listens_on_its_loopback(docker, ip):
    docker.publish(ip)
    docker.server.listen(LOOPBACK[ip], PORT)
    with failing_with("ECONNREFUSED"):
        docker.client.connect(WAN[ip], PUBLISHED)
    connect = docker.find("connect")
    assert_has(connect, cause="no_listener", nat_addr=CONTAINER[ip], nat_port=PORT)
    assert_mentions(connect.detail, LOOPBACK[ip], docker.server)
    assert_has(docker.find("reject"), netns=docker.far.inode, nat_addr=WAN[ip], nat_port=PUBLISHED)


@pytest.mark.native
@both_versions
def test_a_container_dials_out(docker, ip):
    docker.publish(ip)
    ours, theirs = connected(docker.server, CLIENT[ip], 443, docker.client.listen(CLIENT[ip], 443))
    address, port = theirs.getpeername()[:2]
    assert address == WAN[ip]
    assert_has(docker.find("connect"), snat_addr=address, snat_port=port, nat_addr=None)
    assert_has(docker.find("accept"), snat_addr=CONTAINER[ip], snat_port=ours.port, nat_addr=None)


@both_versions_natively
@pytest.mark.parametrize("backend", [pytest.param("nft", marks=pytest.mark.native), "legacy"])
def test_a_rule_in_docker_user_shuts_a_published_port(docker, ip, backend):
    docker.publish(ip, backend)
    docker.daemon.listen(WAN[ip], PUBLISHED)  # as docker-proxy does, though DNAT passes it by
    rule = f"DOCKER-USER -i wan0 -p tcp -m conntrack --ctorigdstport {PUBLISHED} -j DROP"
    docker.router.iptables(ip, {"filter": f"-I {rule}"}, backend)
    counted = partial(docker.router.iptables_count, ip, rule, backend)
    docker.client.give_up(WAN[ip], PUBLISHED, after=counted)
    connect, reject = docker.find("connect"), docker.find("reject")
    assert_has(reject, pid=None, laddr=CONTAINER[ip], lport=PORT, nat_port=PUBLISHED)
    for event in (connect, reject):
        assert_has(event, cause="firewall_drop", drop_hook="forward", drop_device="wan0")
        assert_mentions(event.rule, "filter", rule)
        assert_mentions(event.detail, "wan0", "docker0")


@pytest.mark.native
@both_versions
def test_a_port_that_is_not_published_meets_the_policy(docker, ip):
    docker.publish(ip)
    docker.server.listen(CONTAINER[ip], 8080)
    counted = partial(docker.router.iptables_count, ip, ":FORWARD DROP")
    docker.client.give_up(CONTAINER[ip], 8080, after=counted)
    connect = docker.find("connect")
    assert_has(connect, cause="firewall_drop", drop_netns=docker.router.inode, nat_addr=None)
    assert_mentions(connect.rule, "filter", "-P FORWARD DROP")


@both_versions_natively
def test_containers_that_may_not_talk_to_each_other(docker, ip):
    """With --icc=false. The packet is bridged, and br_netfilter shows it to iptables."""
    docker.publish(ip, between_containers="DROP")
    docker.router.iptables(ip, {"filter": "-I DOCKER-USER ! -p tcp -j ACCEPT"})  # for neighbours
    rule = "-A FORWARD -i docker0 -o docker0 -j DROP"
    counted = partial(docker.router.iptables_count, ip, rule)
    docker.sibling.give_up(CONTAINER[ip], PORT, after=counted)
    for event in (docker.find("connect"), docker.find("reject")):
        assert_has(event, cause="firewall_drop", drop_netns=docker.router.inode)
        assert event.drop_hook in ("bridge", "forward")
        assert_has(event, drop_device="veth-sibling")
        assert_mentions(event.rule, rule)


@pytest.mark.native
@both_versions
def test_a_rule_of_the_bridge_family(docker, ip):
    chain = f"chain ports {{ type filter hook forward priority 0; tcp dport {PORT} counter drop; }}"
    docker.router.run("nft", f"table bridge guard {{ {chain}; }}")
    docker.sibling.give_up(CONTAINER[ip], PORT, after=docker.router.nft_count)
    connect = docker.find("connect")
    assert_has(connect, cause="firewall_drop", drop_hook="bridge", drop_device="veth-sibling")
    assert_mentions(connect.rule, "guard", "ports", f"tcp dport {PORT}")
