"""A SYN is turned away or lost, and the client's connect says why."""

import socket
import struct
from ipaddress import ip_address

import pytest

from tests.features import kernel_has
from tests.live import actors
from tests.live.peer import PEER, Peer
from tests.live.timeouts import overflow_conntrack, time_out
from tests.live.world import (
    BEYOND,
    CLIENT,
    FUNCTION_HOOKS,
    LOOPBACK,
    PORT,
    SERVER,
    both_versions,
    brief,
    failing_with,
    only,
)


@both_versions
def test_no_listener(world, ip):
    with failing_with("ECONNREFUSED"):
        world.client.connect(SERVER[ip], PORT)
    events = world.expect(["connect ECONNREFUSED no_listener"], ["reject no_listener"])
    connect, reject = only(events, "connect"), only(events, "reject")
    assert (connect.pid, connect.laddr, connect.rport) == (world.client.pid, CLIENT[ip], PORT)
    assert (reject.pid, reject.rport, reject.lport) == (None, connect.lport, PORT)


@both_versions
def test_a_listener_on_another_address_is_named(world, ip):
    world.server.listen(LOOPBACK[ip], PORT)
    with failing_with("ECONNREFUSED"):
        world.client.connect(SERVER[ip], PORT)
    for event in world.expect(["connect ECONNREFUSED no_listener"], ["reject no_listener"]):
        assert f"open on {LOOPBACK[ip]} only (server, pid {world.server.pid})" in event.detail


@both_versions
def test_the_cause_is_found_through_dnat(world, ip):
    target = f"ip to {SERVER[4]}" if ip == 4 else f"ip6 to [{SERVER[6]}]"
    world.far.firewall("prerouting", f"tcp dport 80 dnat {target}:{PORT}", "nat")
    world.server.listen(LOOPBACK[ip], PORT)
    with failing_with("ECONNREFUSED"):
        world.client.connect(SERVER[ip], 80)
    events = world.expect(["connect ECONNREFUSED no_listener"], ["reject no_listener"])
    assert f"port {PORT} is open on {LOOPBACK[ip]} only" in only(events, "connect").detail


@both_versions
def test_firewall_reject_with_a_reset(world, ip):
    world.server.listen(SERVER[ip], PORT)
    world.far.firewall("input", f"tcp dport {PORT} reject with tcp reset")
    with failing_with("ECONNREFUSED"):
        world.client.connect(SERVER[ip], PORT)
    events = world.expect(["connect ECONNREFUSED firewall_reject"], ["reject firewall_reject"])
    assert only(events, "reject").pid == world.server.pid


def test_firewall_reject_with_icmp(world):
    world.far.firewall("input", f"tcp dport {PORT} reject with icmp type host-prohibited")
    with failing_with("EHOSTUNREACH"):
        world.client.connect(SERVER[4], PORT)
    rejects = ["reject firewall_reject"] * (1 + world.near.counter("TcpExtTCPSynRetrans"))
    events = world.expect(["connect EHOSTUNREACH firewall_reject"], rejects)
    assert "host prohibited" in only(events, "connect").detail


def test_firewall_reject_with_icmpv6(world):
    world.far.firewall("input", f"tcp dport {PORT} reject with icmpv6 type admin-prohibited")
    with failing_with("EACCES"):
        world.client.connect(SERVER[6], PORT)
    rejects = ["reject firewall_reject"] * (1 + world.near.counter("TcpExtTCPSynRetrans"))
    world.expect(["connect EACCES firewall_reject"], rejects)


@both_versions
def test_firewall_drop_on_the_way_in(world, ip):
    world.far.firewall("input", f"tcp dport {PORT} drop")
    syns = time_out(world, SERVER[ip])
    events = world.expect(["connect ETIMEDOUT firewall_drop"], ["reject firewall_drop"] * syns)
    assert only(events, "connect").retries == syns - 1 > 0


@both_versions
def test_firewall_drop_on_the_way_out(world, ip):
    world.near.firewall("output", f"tcp dport {PORT} drop")
    time_out(world, SERVER[ip])
    assert "on its way out" in world.expect(["connect ETIMEDOUT firewall_drop"])[0].detail


def test_a_late_success_carries_the_drop(world):
    world.far.firewall("input", "tcp flags == syn numgen inc mod 2 == 0 drop")
    world.pair()
    events = world.expect(["connect firewall_drop"], ["reject firewall_drop", "accept"])
    connect = only(events, "connect")
    assert connect.ok and connect.retries == 1 and connect.handshake_ns > 0.9e9


def test_evidence_stays_off_the_next_connection_with_the_same_ports(world):
    world.near.sysctl("ipv4/ip_local_port_range", "40000 40000")
    with failing_with("ECONNREFUSED"):
        world.client.connect(SERVER[4], PORT)
    world.pair()
    events = world.expect(
        ["connect ECONNREFUSED no_listener", "connect"], ["reject no_listener", "accept"]
    )
    assert {event.lport for event in events if event.role == "client"} == {40000}


@both_versions
def test_icmp_error_from_a_router(world, ip):
    world.near.ip(f"route add {BEYOND[ip]} via {SERVER[ip]}")
    world.far.sysctl(f"ipv{ip}/conf/all/forwarding", 1)
    world.far.ip(f"route add prohibit {BEYOND[ip]}")
    error = "EHOSTUNREACH" if ip == 4 else "EACCES"
    with failing_with(error):
        world.client.connect(BEYOND[ip], PORT)
    connect = only(world.outcomes(), "connect")
    assert (connect.errno, connect.cause) == (error, "icmp_error")
    at_the_router = {brief(event) for event in world.outcomes() if event.role == "server"}
    assert at_the_router <= {"reject kernel_drop", "reject icmp_error"}


@both_versions
def test_no_neighbor(world, ip):
    world.near.sysctl(f"ipv{ip}/neigh/veth0/retrans_time_ms", 100)
    with failing_with("EHOSTUNREACH"):
        world.client.connect(str(ip_address(SERVER[ip]) + 1), PORT)
    world.expect(["connect EHOSTUNREACH no_neighbor"])


def test_rp_filter(world):
    world.far.sysctl("ipv4/conf/all/rp_filter", 1)
    world.far.ip(
        "link add other type veth peer name other1",
        "link set other up",
        "link set other1 up",
        f"route add {CLIENT[4]}/32 dev other",
    )
    address = world.far.run("ip", "-brief", "link", "show", "veth1").split()[2]
    world.near.ip(f"neighbour add {SERVER[4]} lladdr {address} dev veth0")
    time_out(world, SERVER[4])
    dropped = world.far.counter("TcpExtIPReversePathFilter")
    world.expect(["connect ETIMEDOUT rp_filter"], ["reject rp_filter"] * dropped)


def md5_key(address, key):
    packed = ip_address(address).packed
    family, start = (socket.AF_INET, 2) if len(packed) == 4 else (socket.AF_INET6, 6)
    peer = (struct.pack("H", family) + bytes(start) + packed).ljust(128, b"\0")
    return socket.IPPROTO_TCP, 14, peer + struct.pack("2xH4x80s", len(key), key)


@pytest.mark.kernel_has("drop_reasons")
@both_versions
def test_auth_mismatch(world, ip):
    world.server.listen(SERVER[ip], PORT).setsockopt(*md5_key(CLIENT[ip], b"one"))
    time_out(world, SERVER[ip], [md5_key(SERVER[ip], b"another")])
    dropped = world.far.counter("TcpExtTCPMD5Failure")
    world.expect(["connect ETIMEDOUT auth_mismatch"], ["reject auth_mismatch"] * dropped)


@both_versions
def test_kernel_drop(world, ip):
    """An IPsec policy that blocks it."""
    world.server.listen(SERVER[ip], PORT)
    ends = f"src {CLIENT[ip]} dst {SERVER[ip]}"
    world.far.ip(f"xfrm policy add {ends} proto tcp dir in action block")
    syns = time_out(world, SERVER[ip])
    events = world.expect(["connect ETIMEDOUT kernel_drop"], ["reject kernel_drop"] * syns)
    words = "XFRM_POLICY" if kernel_has("drop_reasons") else "IPsec policy"
    assert words in only(events, "connect").detail


@both_versions
def test_refused_by_another_machine(world, ip):
    with Peer(world.near, ip) as peer, failing_with("ECONNREFUSED"):
        world.client.begin(actors.connect, PEER[ip], PORT)
        peer.await_syn()
        peer.reset()
        world.client.result()
    (event,) = world.expect(["connect ECONNREFUSED refused"])
    assert f"run `cmtrace --port {PORT}` on {PEER[ip]}" in event.detail


@both_versions
def test_icmp_error_from_another_machine(world, ip, variant):
    error = "EHOSTUNREACH" if ip == 4 else "EACCES"
    with Peer(world.near, ip) as peer, failing_with(error):
        world.client.begin(actors.connect, PEER[ip], PORT)
        peer.await_syn()
        peer.await_syn()  # by now the caller sleeps, and does not hold the socket
        peer.prohibit()
        world.client.result()
    (event,) = world.expect([f"connect {error} icmp_error"])
    named = "administratively prohibited" in event.detail and f"from {PEER[ip]}" in event.detail
    # Without a function hook, the error is found in the socket's queue. Only IPv4 puts it there.
    assert named == (ip == 4 or variant not in ("syscall", "tracepoint"))


@both_versions
def test_no_reply(world, ip):
    with Peer(world.near, ip):
        syns = time_out(world, PEER[ip])
    assert f"no answer to {syns} SYNs" in world.expect(["connect ETIMEDOUT no_reply"])[0].detail


@both_versions
def test_abandoned_by_a_process_that_dies(world, ip):
    with Peer(world.near, ip) as peer:
        world.client.begin(actors.connect, PEER[ip], PORT)
        peer.await_syn()
        world.client.kill()
    (event,) = world.expect(["connect abandoned"])
    assert (event.pid, event.comm, event.ok) == (world.client.pid, "client", False)


def test_a_syn_lost_elsewhere_is_a_retry_with_no_cause(world):
    with Peer(world.near, 4) as peer:
        world.client.begin(actors.connect, PEER[4], PORT)
        peer.await_syn()
        peer.await_syn()
        peer.accept()
        world.client.result()
    assert world.expect(["connect"])[0].retries == 1
    assert only(world.events(), "message", message="SYN").direction == "sent"


@pytest.mark.guest_only
@pytest.mark.needs(*FUNCTION_HOOKS)
@both_versions
def test_conntrack_full(world, ip, conntrack_limit):
    syns = overflow_conntrack(world, conntrack_limit, ip)
    world.expect(
        ["connect", "connect ETIMEDOUT conntrack_full"],
        ["accept", *["reject conntrack_full"] * syns],
    )
