"""What befell a SYN reaches the attempt that sent it, through any NAT, and no other."""

import errno
import os
import socket
from collections import Counter
from contextlib import closing, contextmanager
from functools import partial
from ipaddress import ip_address

import pytest

from cmtrace.loader.bpf import enable_statistics
from tests.features import named
from tests.live import actors, loads
from tests.live.actors import Namespace
from tests.live.conftest import repeat_if_skipped
from tests.live.peer import PEER, Peer
from tests.live.timeouts import SHORT_TIMEOUT, time_out
from tests.live.world import (
    BEYOND,
    CLIENT,
    LOOPBACK,
    PORT,
    SERVER,
    both_versions,
    drained,
    eventually,
    failing_with,
    only,
)

FIRST_SYN_ONLY = "tcp flags == syn numgen inc mod 1000 == 0 drop"


def masquerade(namespace):
    namespace.firewall("postrouting", "masquerade fully-random", "nat")


def dnat(namespace, ip, port):
    target = f"ip to {SERVER[4]}" if ip == 4 else f"ip6 to [{SERVER[6]}]"
    namespace.firewall("output", f"tcp dport {port} dnat {target}:{PORT}", "nat")


@both_versions
def test_no_listener_through_a_nat_that_changes_both_ports(world, ip):
    masquerade(world.near)
    dnat(world.near, ip, 80)
    for _ in range(3):
        with failing_with("ECONNREFUSED"):
            world.client.connect(SERVER[ip], 80)
    events = world.expect(["connect ECONNREFUSED no_listener"] * 3, ["reject no_listener"] * 3)
    sent_from = {event.lport for event in events if event.role == "client"}
    assert sent_from != {event.rport for event in events if event.role == "server"}


@both_versions
def test_a_drop_of_every_retry_through_such_a_nat(world, ip):
    masquerade(world.near)
    world.far.firewall("input", f"tcp dport {PORT} drop")
    syns = time_out(world, SERVER[ip])
    world.expect(["connect ETIMEDOUT firewall_drop"], ["reject firewall_drop"] * syns)


def test_a_syn_that_waited_while_its_cpu_began_another_connect(world):
    """It waits for ARP, so only its sequence number and timestamp lead back to its socket."""
    masquerade(world.near)
    world.near.sysctl("ipv4/neigh/veth0/retrans_time_ms", 100)
    world.near.sysctl("ipv4/neigh/veth0/mcast_solicit", 1000)
    os.sched_setaffinity(world.client.pid, [min(os.sched_getaffinity(0))])
    late, waiting = str(ip_address(SERVER[4]) + 1), world.client.socket()
    waiting.setblocking(False)
    waiting.connect_ex((late, PORT))
    with failing_with("ECONNREFUSED"):
        world.client.connect(LOOPBACK[4], PORT)
    world.far.ip(f"address add {late}/24 dev veth1")
    error = eventually(lambda: waiting.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
    assert error == errno.ECONNREFUSED
    assert only(world.outcomes(), "connect", raddr=late).cause == "no_listener"


def test_such_a_nat_and_a_client_without_timestamps(world):
    world.near.sysctl("ipv4/tcp_timestamps", 0)
    masquerade(world.near)
    world.far.firewall("input", f"tcp dport {PORT} drop")
    syns = time_out(world, SERVER[4])
    world.expect(["connect ETIMEDOUT firewall_drop"], ["reject firewall_drop"] * syns)


def test_such_a_nat_and_a_drop_of_every_answer(world):
    masquerade(world.near)
    world.server.listen(SERVER[4], PORT)
    world.far.firewall("output", f"tcp sport {PORT} drop")
    time_out(world, SERVER[4])
    connect = world.find("connect")
    assert connect.cause == "firewall_drop" and "SYN-ACK" in connect.detail


def test_such_a_nat_and_a_drop_of_data(world):
    masquerade(world.near)
    ours, _theirs = world.pair(options=SHORT_TIMEOUT)
    world.far.firewall("input", f"tcp dport {PORT} drop")
    ours.send(b"never acknowledged")
    assert (
        eventually(lambda: ours.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)) == errno.ETIMEDOUT
    )
    close = world.find("close", role="client")
    assert f"this host dropped its packets {named('NETFILTER_DROP')}" in close.detail


@contextmanager
def on_cpu(cpu, pid=0):
    allowed = os.sched_getaffinity(pid)
    os.sched_setaffinity(pid, [cpu])
    try:
        yield
    finally:
        os.sched_setaffinity(pid, allowed)


@pytest.mark.parametrize("ip, syns", [(4, 1), (6, 2)])
def test_a_stranger_with_the_same_sequence_number_gives_no_cause(world, ip, syns):
    cpus = os.sched_getaffinity(0)
    waiting = world.client.socket(actors.family_of(PEER[ip]))
    waiting.setblocking(False)
    with Peer(world.near, ip) as peer:
        waiting.connect_ex((PEER[ip], PORT))
        for _ in range(syns):
            peer.await_syn()
        for cpu in cpus:  # one of them began the connect
            with on_cpu(cpu):
                peer.collide(81, timestamp=None)
                peer.collide(81, timestamp=12345)
        waiting.close()
    *_, connect = world.expect(["connect abandoned"], ["reject no_listener"] * 2 * len(cpus))
    assert "dropped" not in connect.detail


@both_versions
def test_a_drop_that_a_later_syn_escaped_is_noted_and_is_not_the_cause(world, ip):
    world.near.firewall("output", FIRST_SYN_ONLY)
    with Peer(world.near, ip) as peer:
        time_out(world, PEER[ip])
        peer.await_syn()
    (connect,) = world.expect(["connect ETIMEDOUT no_reply"])
    assert "this host dropped 1 earlier packet of it (NETFILTER_DROP)" in connect.detail


def test_nor_is_it_the_cause_of_a_reset_for_the_later_syn(world):
    world.near.firewall("output", FIRST_SYN_ONLY)
    with Peer(world.near, 4) as peer, failing_with("ECONNREFUSED"):
        world.client.begin(actors.connect, PEER[4], PORT)
        peer.await_syn()
        peer.reset()
        world.client.result()
    world.expect(["connect ECONNREFUSED refused"])


def test_nor_does_it_make_a_firewall_of_an_icmp_error_for_the_later_syn(world):
    world.near.firewall("output", FIRST_SYN_ONLY)
    with Peer(world.near, 4) as peer, failing_with("EHOSTUNREACH"):
        world.client.begin(actors.connect, PEER[4], PORT)
        peer.await_syn()
        peer.prohibit()
        world.client.result()
    world.expect(["connect EHOSTUNREACH icmp_error"])


@pytest.mark.native
@both_versions
def test_no_listener_behind_a_router_that_masquerades(net, tracer, ip):
    """The filter hides the server, which is beyond the router."""
    router, inner = net.far, {4: "198.51.100.1/24", 6: "2001:db8:1::1/64 nodad"}[ip]
    with closing(Namespace()) as beyond:
        server = net.actor(beyond, "beyond")
        link = f"link add up0 index 92 type veth peer name up1 index 93 netns {server.pid}"
        router.ip(link, f"address add {inner} dev up0", "link set up0 up")
        beyond.ip(f"address add {BEYOND[ip]}/{inner.split('/')[1]} dev up1", "link set up1 up")
        router.sysctl(f"ipv{ip}/conf/all/forwarding", 1)
        masquerade(router)
        net.near.ip(f"route add {BEYOND[ip]} via {SERVER[ip]}")
        with failing_with("ECONNREFUSED"):
            net.client.connect(BEYOND[ip], PORT)
    connect = only(drained(tracer), "connect")
    assert (connect.laddr, connect.cause) == (CLIENT[ip], "no_listener")


def in_flight(net, count, hold_s=100):
    """Starts so many connects. Gives the processes that hold them."""
    clients = [net.actor(net.near, "crowd") for _ in range(-(-count // loads.SOCKETS_IN_PROCESS))]
    for client in clients:
        client.begin(loads.start_connects, SERVER[4], PORT, count // len(clients), hold_s)
    assert sum(client.result(120) for client in clients) == count
    return clients


def crowd(net, count, hold_s):
    """Has so many connects in flight into a drop rule."""
    net.far.firewall("input", f"tcp dport {PORT} counter drop")
    net.near.sysctl("ipv4/ip_local_port_range", "1024 65535")
    net.client.call(loads.knock, SERVER[4], [81])  # ARP keeps only a few packets waiting
    return in_flight(net, count, hold_s)


def forget_the_drops(net):
    """Later SYNs vanish on the link, and a flood pushes the strays out."""
    net.near.ip(f"neighbour replace {SERVER[4]} lladdr 02:00:00:00:00:99 dev veth0")
    for cpu in os.sched_getaffinity(0):  # an LRU map never evicts a CPU's latest 128 entries
        with on_cpu(cpu, net.server.pid):
            net.server.call(loads.knock, LOOPBACK[4], [81] * 256)
    net.server.call(loads.knock, LOOPBACK[4], [81] * 25_000)


def said_to_be_unknown(tracer):
    said = tracer.err.read_text().replace(",", "").split()
    return sum(int(said[n + 2]) for n, word in enumerate(said) if word == "cause")


def causes(rows):
    return Counter((row["errno"], row["cause"]) for row in rows)


@pytest.mark.native
@pytest.mark.after_guests
def test_30_000_connects_in_flight_into_one_rule_all_get_its_cause(request, net, program):
    """The kernel may skip the probe for a last SYN's drop, which the tracer cannot notice. Its own
    counts then show fewer runs of the probe than packets that the rule dropped."""
    request.addfinalizer(partial(os.close, enable_statistics()))
    unseen_drops = 0
    repeat_if_skipped(request, lambda: program.skips_reported() + unseen_drops)
    tracer = program.json("--events", "connect", "--port", PORT)
    clients = crowd(net, 30_000, hold_s=8)
    assert net.near.counter("TcpAttemptFails") == 1, "some had ended before the last began"
    eventually(lambda: net.near.counter("TcpAttemptFails") == 30_001, patience_s=120)
    ended = sum((client.call(loads.end_connects) for client in clients), Counter())
    assert ended == {errno.ETIMEDOUT: 30_000}
    unseen_drops = max(0, net.far.nft_count() - tracer.runs_at("kfree_skb"))
    rows = tracer.rows()
    others = [row["detail"] for row in rows if row["cause"] != "firewall_drop"]
    assert causes(rows) == {("ETIMEDOUT", "firewall_drop"): 30_000}, others[:3]


@pytest.mark.native
def test_so_do_10_000_that_are_abandoned(net, program):
    tracer = program.json("--events", "connect", "--port", PORT)
    for client in crowd(net, 10_000, hold_s=100):
        assert client.call(loads.end_connects).keys() == {0}
    assert causes(tracer.rows()) == {(None, "firewall_drop"): 10_000}
    assert "may be missing, as" not in tracer.err.read_text()


@pytest.mark.native
def test_evidence_that_finds_no_room_is_counted_and_gives_no_wrong_cause(net, program):
    """There is room for the evidence of 3,000 attempts, and for 8,192 packets besides."""
    tracer = program.json("--events", "connect", "--port", PORT, "--max-connections", "12000")
    with_room = crowd(net, 4000, hold_s=100)
    without = in_flight(net, 6000)
    forget_the_drops(net)
    for client in [*without, *with_room]:
        client.call(loads.end_connects)
    rows = tracer.rows()
    unknown = [row for row in rows if "cause is unknown" in row["detail"]]
    kept = [row for row in rows if row["cause"] == "firewall_drop" or "dropped" in row["detail"]]
    assert len(kept) + len(unknown) == len(rows) == 10_000
    assert len(kept) >= 3000 and len(unknown) > 6000
    assert {row["cause"] for row in unknown} == {None}
    assert said_to_be_unknown(tracer) >= len(unknown)


@pytest.mark.native
def test_so_is_evidence_that_is_gone_by_the_time_there_is_room(net, program):
    tracer = program.json("--events", "connect", "--port", PORT, "--max-connections", "400")
    (with_room,) = crowd(net, 100, hold_s=100)
    (late,) = in_flight(net, 1)
    resent = partial(net.near.counter, "TcpExtTCPSynRetrans")
    eventually(lambda: resent() > 100)
    forget_the_drops(net)
    with_room.call(loads.end_connects)
    before = resent()
    eventually(lambda: resent() > before)
    late.call(loads.end_connects)
    (row,) = [row for row in tracer.rows() if row["pid"] == late.pid]
    assert row["cause"] is None and "cause is unknown" in row["detail"], row["detail"]
    assert said_to_be_unknown(tracer) == 1


@pytest.mark.native
def test_an_attempt_leaves_no_entry_even_if_its_outcome_went_unseen(net, tracer):
    maps, (probes,) = tracer.source.session.maps, tracer.source.session.probes
    (client,) = crowd(net, 50, hold_s=100)
    assert len(list(maps["awaited"].items())) == 50
    probes.detach([hook for hook in probes.attached if hook.target == "inet_sock_set_state"])
    client.call(loads.end_connects)
    assert maps["awaited"].is_empty() and maps["awaited_sockets"].is_empty()
