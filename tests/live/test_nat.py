"""A connection is known at both ends, whatever NAT makes of its addresses."""

import re
from collections import Counter

import pytest

from tests.live import actors
from tests.live.networks import LAN, PUBLISHED, WAN, connected, dnat_rule
from tests.live.peer import HERE, PEER, Peer
from tests.live.world import (
    BEYOND,
    CLIENT,
    FUNCTION_HOOKS,
    NO_LINGER,
    PORT,
    SERVER,
    assert_has,
    both_versions,
    both_versions_natively,
    close_alone,
    failing_with,
    once,
)

NO_DNAT = {"nat_addr": None, "nat_port": None}
NO_SNAT = {"snat_addr": None, "snat_port": None}


def finish(ours, theirs):
    close_alone(theirs)
    ours.close()


def ends(world):
    """The client's events and the server's, of one connection that ended well."""
    events = world.expect(["connect", "close"], ["accept", "close"])
    return ([event for event in events if event.role == role] for role in ("client", "server"))


def assert_one_flow(events):
    (flow,) = {event.flow for event in events}
    assert re.fullmatch("[0-9a-f]{12}", flow or ""), flow


@both_versions_natively
def test_without_nat(world, ip):
    finish(*world.pair(ip))
    clients, servers = ends(world)
    assert_one_flow(clients + servers)
    for event in clients + servers:
        assert_has(event, **NO_DNAT, **NO_SNAT)


@once
@pytest.mark.native
def test_conntrack_alone_is_no_nat(routed):
    routed.publish(4)
    finish(*routed.pair())
    assert f"dport={PORT}" in routed.router.run("conntrack", "--dump")
    clients, servers = ends(routed)
    for event in clients + servers:
        assert_has(event, **NO_DNAT, **NO_SNAT)


@both_versions
def test_a_router_changes_both_addresses_and_both_ports(routed, ip):
    routed.publish(ip)
    routed.masquerade()
    listener = routed.server.listen(BEYOND[ip], PORT)
    ours, theirs = connected(routed.client, WAN[ip], PUBLISHED, listener)
    own_port, (seen_address, seen_port) = ours.port, theirs.getpeername()[:2]
    assert seen_address == LAN[ip]
    finish(ours, theirs)
    clients, servers = ends(routed)
    assert_one_flow(clients + servers)
    for event in clients:
        assert_has(event, raddr=WAN[ip], rport=PUBLISHED, nat_addr=BEYOND[ip], nat_port=PORT)
        assert_has(event, lport=own_port, snat_addr=seen_address, snat_port=seen_port)
    for event in servers:
        assert_has(event, laddr=BEYOND[ip], lport=PORT, nat_addr=WAN[ip], nat_port=PUBLISHED)
        assert_has(event, rport=seen_port, snat_addr=CLIENT[ip], snat_port=own_port)


@both_versions_natively
@pytest.mark.parametrize("side", ["client", "server"])
def test_one_end_maps_the_port(world, ip, side):
    if side == "client":
        world.near.firewall("output", dnat_rule(80, SERVER[ip]), "nat")
    else:
        world.far.firewall("prerouting", f"tcp dport 80 redirect to :{PORT}", "nat")
    finish(*connected(world.client, SERVER[ip], 80, world.server.listen(SERVER[ip], PORT)))
    clients, servers = ends(world)
    for event in clients:
        assert_has(event, rport=80, nat_addr=SERVER[ip], nat_port=PORT, **NO_SNAT)
    for event in servers:
        assert_has(event, lport=PORT, nat_addr=SERVER[ip], nat_port=80, **NO_SNAT)


@once
@pytest.mark.native
def test_two_nats_in_a_row_give_the_first_and_the_last_address(routed):
    routed.near.firewall("output", dnat_rule(80, WAN[4], PUBLISHED), "nat")
    routed.publish(4)
    finish(*connected(routed.client, PEER[4], 80, routed.server.listen(BEYOND[4], PORT)))
    assert_has(routed.find("connect"), raddr=PEER[4], nat_addr=BEYOND[4], nat_port=PORT)
    assert_has(routed.find("accept"), nat_addr=PEER[4], nat_port=80)


@once
@pytest.mark.native
def test_a_listener_of_both_versions_has_its_ipv4_clients_request(routed):
    routed.publish(4)
    _, theirs = connected(routed.client, WAN[4], PUBLISHED, routed.server.listen("::", PORT))
    assert theirs.getpeername()[0] == f"::ffff:{CLIENT[4]}"
    assert_has(routed.find("accept"), nat_addr=WAN[4], nat_port=PUBLISHED, **NO_SNAT)


@pytest.mark.needs(*FUNCTION_HOOKS)
@both_versions
def test_a_healthy_connect_to_another_machine(world, ip):
    world.near.firewall("output", dnat_rule(80, PEER[ip]), "nat")
    with Peer(world.near, ip) as peer:
        world.client.begin(actors.connect, PEER[ip], 80)
        peer.await_syn()
        peer.accept()
        assert world.client.result().getpeername()[:2] == (PEER[ip], 80)
    assert_has(world.find("connect"), ok=True, rport=80, nat_addr=PEER[ip], nat_port=PORT)


@pytest.mark.needs(*FUNCTION_HOOKS)
@both_versions
def test_a_healthy_accept_from_another_machine(world, ip):
    world.near.firewall("prerouting", f"tcp dport 80 redirect to :{PORT}", "nat")
    with Peer(world.near, ip) as peer:
        listener = world.client.listen(HERE[ip], PORT)
        peer.connect(80)
        assert listener.take().getpeername()[0] == PEER[ip]
    assert_has(world.find("accept"), lport=PORT, nat_addr=HERE[ip], nat_port=80)


@both_versions_natively
def test_a_connect_that_another_machine_leaves_unanswered(world, ip):
    world.near.firewall("output", dnat_rule(80, PEER[ip]), "nat")
    with Peer(world.near, ip) as peer:
        waiting = world.client.start_connect(PEER[ip], 80)
        peer.await_syn()
        waiting.close()
        connect = world.find("connect")
    assert_has(connect, cause="abandoned", rport=80, nat_addr=PEER[ip], nat_port=PORT)
    assert f"run `cmtrace --port {PORT}` on {PEER[ip]}" in connect.detail


def test_connections_with_the_same_ports_have_different_flows(world):
    world.near.sysctl("ipv4/ip_local_port_range", "40000 40000")
    listener = world.server.listen(SERVER[4], PORT)
    for _ in range(2):
        ours, _ = connected(world.client, SERVER[4], PORT, listener, [NO_LINGER])
        ours.close()
    events = world.expect(
        ["connect", "close linger_abort"] * 2, ["accept", "close ECONNRESET peer_reset"] * 2
    )
    assert {event.lport for event in events if event.role == "client"} == {40000}
    assert sorted(Counter(event.flow for event in events).values()) == [4, 4]


def test_a_failed_connect_has_the_flow_of_its_rejects(routed):
    routed.masquerade()
    for _ in range(2):
        with failing_with("ECONNREFUSED"):
            routed.client.connect(BEYOND[4], PORT)
    events = routed.expect(["connect ECONNREFUSED no_listener"] * 2, ["reject no_listener"] * 2)
    assert_one_flow(events[:2])
    assert_one_flow(events[2:])
    assert events[0].flow != events[2].flow


@once
@pytest.mark.native
def test_a_late_success_shares_half_of_its_flow_with_its_rejects(world):
    world.far.firewall("input", "tcp flags == syn numgen inc mod 2 == 0 drop")
    world.pair()
    assert world.near.counter("TcpExtTCPSynRetrans") == 1
    connect = world.find("connect")
    assert_one_flow([connect, world.find("accept")])
    assert world.find("reject").flow[:6] == connect.flow[:6]


@pytest.mark.native
def test_sockets_older_than_the_tracer_have_a_flow(untraced, watch):
    untraced.masquerade()
    ours, theirs = untraced.pair()
    for sender, receiver, size in ((ours, theirs, 101), (theirs, ours, 13)):
        sender.send(bytes(size))
        receiver.recv(size)
    watch()
    finish(ours, theirs)
    assert_one_flow(untraced.expect(["close"], ["close"]))


@pytest.mark.native
@pytest.mark.parametrize(
    "filters",
    [{"port": PUBLISHED}, {"port": PORT}, {"addr": WAN[4]}, {"addr": BEYOND[4]}],
    ids=["port_asked_for", "real_port", "address_asked_for", "real_address"],
)
def test_a_filter_matches_either_side(untraced, watch, filters):
    untraced.publish(4)
    untraced.daemon.listen(LAN[4], 8080)
    watch(**filters)
    untraced.client.connect(LAN[4], 8080)  # which matches none of them
    listener = untraced.server.listen(BEYOND[4], PORT)
    finish(*connected(untraced.client, WAN[4], PUBLISHED, listener))
    listener.close()
    with failing_with("ECONNREFUSED"):
        untraced.client.connect(WAN[4], PUBLISHED)
    untraced.expect(
        ["connect", "close", "connect ECONNREFUSED no_listener"],
        ["accept", "close", "reject no_listener"],
    )
