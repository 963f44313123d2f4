"""Pods that dial a service, as kube-proxy sets it up with iptables or with IPVS."""

from functools import partial

import pytest

from tests.live.actors import PATIENCE_S
from tests.live.networks import CLIENT_POD, CNI0, SERVER_POD, SERVICE, SERVICE_PORT, connected
from tests.live.peer import PEER, Peer
from tests.live.world import (
    PORT,
    assert_has,
    assert_mentions,
    both_versions,
    both_versions_natively,
    failing_with,
    once,
)

pytestmark = once
ipvs_modes = pytest.mark.parametrize(
    "ip, conntrack", [(4, True), (4, False), (6, True)], ids=["ipv4", "no_conntrack", "ipv6"]
)


def use_the_service(cluster, ip):
    """It works, and then its pod closes with a request unread, and then has no listener."""
    listener = cluster.server.listen(SERVER_POD[ip], PORT)
    ours, theirs = connected(cluster.client, SERVICE[ip], SERVICE_PORT, listener)
    assert theirs.getpeername()[:2] == ours.getsockname()[:2]
    ours.send(b"request")
    theirs.recv(1)
    theirs.close()
    with failing_with("ECONNRESET"):
        ours.recv(1)
    listener.close()
    with failing_with("ECONNREFUSED"):
        cluster.client.connect(SERVICE[ip], SERVICE_PORT)

    connect, refused = cluster.find("connect", ok=True), cluster.find("connect", ok=False)
    reset = cluster.find("close", role="client")
    for event in (connect, reset, refused):
        assert_has(event, raddr=SERVICE[ip], nat_addr=SERVER_POD[ip], nat_port=PORT)
    accept, reject = cluster.find("accept"), cluster.find("reject")
    for event in (accept, cluster.find("close", role="server"), reject):
        assert_has(event, laddr=SERVER_POD[ip], nat_addr=SERVICE[ip], nat_port=SERVICE_PORT)
    assert_has(accept, flow=connect.flow)
    assert_has(reset, peer_pid=cluster.server.pid, peer_cause="unread_data")
    assert_has(refused, cause="no_listener", flow=reject.flow)
    assert "run `cmtrace" not in reset.detail + refused.detail


@both_versions_natively
def test_a_service(cluster, ip):
    cluster.service(ip, SERVER_POD[ip])
    use_the_service(cluster, ip)


@pytest.mark.guest_only
@ipvs_modes
def test_a_service_in_ipvs(cluster, ip, conntrack):
    cluster.ipvs_service(ip, SERVER_POD[ip], conntrack)
    use_the_service(cluster, ip)


def dial_a_silent_endpoint(cluster, ip):
    with Peer(cluster.router, ip) as peer:
        waiting = cluster.client.start_connect(SERVICE[ip], SERVICE_PORT)
        peer.await_syn()
        waiting.close()
        connect = cluster.find("connect")
    assert_has(connect, cause="abandoned", nat_addr=PEER[ip], nat_port=PORT, peer_pid=None)
    assert f"run `cmtrace --port {PORT}` on {PEER[ip]}" in connect.detail, connect.detail


@both_versions_natively
def test_a_silent_endpoint_on_another_node_is_where_to_look(cluster, ip):
    cluster.service(ip, PEER[ip])
    dial_a_silent_endpoint(cluster, ip)


@pytest.mark.guest_only
@pytest.mark.parametrize("conntrack", [True, False], ids=["conntrack", "no_conntrack"])
def test_so_it_is_in_ipvs(cluster, conntrack):
    cluster.ipvs_service(4, PEER[4], conntrack)
    dial_a_silent_endpoint(cluster, 4)


@both_versions_natively
def test_a_service_without_endpoints(cluster, ip):
    cluster.services_without_endpoints(ip)
    with failing_with("ECONNREFUSED"):
        cluster.client.connect(SERVICE[ip], SERVICE_PORT, timeout=PATIENCE_S)
    assert cluster.router.iptables_count(ip, "shop/db")
    connect = cluster.find("connect")
    assert_has(connect, errno="ECONNREFUSED", cause="firewall_reject")
    assert_has(connect, drop_netns=cluster.router.inode, drop_hook="forward")
    assert_mentions(connect.rule, "KUBE-SERVICES", "shop/db has no endpoints", "REJECT")


@both_versions
def test_a_pod_dials_itself_through_its_service(cluster, ip):
    cluster.service(ip, CLIENT_POD[ip])
    listener = cluster.client.listen(CLIENT_POD[ip], PORT)
    translated = partial(cluster.router.iptables_count, ip, "-j DNAT")
    cluster.client.give_up(SERVICE[ip], SERVICE_PORT, after=translated)
    assert cluster.near.counter("TcpInSegs") == 0
    cluster.router.ip("link set veth-client type bridge_slave hairpin on")
    _, theirs = connected(cluster.client, SERVICE[ip], SERVICE_PORT, listener)
    address, port = theirs.getpeername()[:2]
    assert address == CNI0[ip]

    dropped = cluster.find("connect", ok=False)
    assert_has(dropped, cause="kernel_drop", drop_netns=cluster.router.inode)
    assert_has(dropped, drop_hook="bridge", drop_device="veth-client", nat_addr=CLIENT_POD[ip])
    assert_mentions(dropped.detail, "hairpin", "veth-client")
    assert "run `cmtrace" not in dropped.detail
    connect = cluster.find("connect", ok=True)
    assert_has(connect, nat_addr=CLIENT_POD[ip], nat_port=PORT, snat_addr=address, snat_port=port)


@pytest.mark.native
@both_versions
def test_a_network_policy_that_drops_by_a_mark(cluster, ip):
    cluster.service(ip, SERVER_POD[ip])
    rule = "POLICY -m mark --mark 0x8000/0x8000 -j DROP"
    marking = f"-A PREROUTING -s {CLIENT_POD[ip]} -p tcp -j MARK --or-mark 0x8000"
    policy = f"""
        :POLICY -
        -I FORWARD -j POLICY
        -A POLICY -m mark --mark 0x1000/0x1000 -j DROP
        -A {rule}"""
    cluster.router.iptables(ip, {"mangle": marking, "filter": policy})
    counted = partial(cluster.router.iptables_count, ip, rule)
    cluster.client.give_up(SERVICE[ip], SERVICE_PORT, after=counted)
    connect, reject = cluster.find("connect"), cluster.find("reject")
    assert_has(connect, cause="firewall_drop", nat_addr=SERVER_POD[ip], nat_port=PORT)
    assert_has(reject, pid=None, laddr=SERVER_POD[ip], nat_addr=SERVICE[ip], nat_port=SERVICE_PORT)
    assert_mentions(connect.rule, rule)
