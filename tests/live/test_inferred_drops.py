"""A kernel that names no drops: its causes come from their places, and none is a false alarm."""

import socket
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from cmtrace import api
from cmtrace.model.filters import parse_filters
from cmtrace.model.options import Counting, Options
from tests.live import loads, test_drop_places, test_forwarding
from tests.live.networks import LAN
from tests.live.test_refusals import md5_key
from tests.live.timeouts import SHORT_TIMEOUT, time_out
from tests.live.world import (
    BEYOND,
    CLIENT,
    PORT,
    SERVER,
    assert_has,
    assert_mentions,
    both_versions,
    failing_with,
    only,
)

pytestmark = [pytest.mark.kernel_lacks("drop_reasons"), pytest.mark.guest_only]


def test_it_says_so_and_claims_no_reason(world):
    with failing_with("ECONNREFUSED"):
        world.client.connect(SERVER[4], PORT)
    for event in world.expect(["connect ECONNREFUSED no_listener"], ["reject no_listener"]):
        assert_has(event, drop_reason=None, drop_netns=world.far.inode)
    (note,) = [note for note in world.live.notes if "names no drops" in note]
    assert_mentions(note, "infers", "drop_reason", "tuple_in_use", "auth_mismatch")


@pytest.mark.parametrize(
    ("scenario", "ip"),
    [
        (test_forwarding.test_forwarding_is_off, 6),
        *((test_forwarding.test_the_router_has_no_route, ip) for ip in (4, 6)),
        *((test_forwarding.test_the_ttl_runs_out, ip) for ip in (4, 6)),
    ],
)
def test_a_routers_drops_that_other_guests_leave_out(routed, scenario, ip):
    scenario(routed, ip)


@both_versions
def test_a_packet_that_is_too_big_for_the_next_link(routed, ip):
    routed.router.ip("link set lan0 mtu 1280")
    routed.router.firewall("output", "meta l4proto { icmp, ipv6-icmp } ct state related drop")
    ours, _theirs = routed.pair(ip, SHORT_TIMEOUT)
    ours.send(bytes(1400))
    with failing_with("ETIMEDOUT"):
        ours.recv(1)
    assert routed.router.counter("IpFragFails" if ip == 4 else "Ip6FragFails")
    close = routed.find("close", role="client")
    assert_has(close, cause="mtu_black_hole", drop_netns=routed.router.inode)
    assert "(PKT_TOO_BIG, inferred)" in close.detail


def test_an_ipsec_policy_on_a_router_is_not_taken_for_those(routed):
    routed.router.ip(f"xfrm policy add src {CLIENT[4]} dst {BEYOND[4]} dir fwd action block")
    time_out(routed, BEYOND[4])
    connect = routed.find("connect")
    assert_has(connect, cause="kernel_drop", drop_hook="forward")
    assert "ip_forward() dropped it, and gives no reason;" in connect.detail + ";"


@both_versions
def test_a_wrong_signature_is_one_of_several_reasons(world, ip):
    world.server.listen(SERVER[ip], PORT).setsockopt(*md5_key(CLIENT[ip], b"one"))
    time_out(world, SERVER[ip], [md5_key(SERVER[ip], b"another")])
    dropped = world.far.counter("TcpExtTCPMD5Failure")
    events = world.expect(["connect ETIMEDOUT kernel_drop"], ["reject kernel_drop"] * dropped)
    assert_mentions(only(events, "connect").detail, "MD5", "TTL", "filter")


@both_versions
def test_a_duplicate_syn_is_no_reject(world, ip):
    """TCP frees it in the same place as one for a closed port."""
    world.server.listen(SERVER[ip], PORT)
    world.near.firewall("input", f"tcp sport {PORT} drop")
    assert time_out(world, SERVER[ip]) > 1
    assert world.far.counter("TcpInSegs") > 1
    world.expect(["connect ETIMEDOUT firewall_drop"])


def test_a_listener_for_ipv6_alone_takes_no_ipv4(world):
    listener = world.server.socket(socket.AF_INET6)
    listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    listener.bind(("::", PORT))
    listener.listen()
    with failing_with("ECONNREFUSED"):
        world.client.connect(SERVER[4], PORT)
    world.expect(["connect ECONNREFUSED no_listener"], ["reject no_listener"])


@both_versions
def test_a_frame_for_another_host_is_no_drop(world, ip):
    world.near.ip(f"neighbour replace {SERVER[ip]} lladdr 02:00:00:00:00:99 dev veth0")
    time_out(world, SERVER[ip])
    (connect,) = world.expect(["connect ETIMEDOUT no_reply"])
    assert connect.drop_netns is None


@pytest.mark.parametrize(("rp_filter", "device"), [(0, "lo"), (2, "lo"), (1, "veth1")])
def test_a_source_that_is_local_is_not_put_down_to_rp_filter(world, rp_filter, device):
    test_drop_places.introduce(world)
    for name in ("all", "veth1"):
        world.far.sysctl(f"ipv4/conf/{name}/rp_filter", rp_filter)
    world.far.ip(f"address add {CLIENT[4]}/32 dev {device}")
    world.client.give_up(SERVER[4], PORT, after=partial(world.far.counter, "IpInReceives"))
    assert world.far.counter("TcpExtIPReversePathFilter") == 0
    connect = world.find("connect")
    assert_has(connect, cause="kernel_drop", drop_netns=world.far.inode, drop_hook="prerouting")
    assert "routing refused its addresses" in connect.detail


@pytest.mark.whole_matrix
def test_the_kernel_counts_by_these_causes(net, how):
    net.far.firewall("input", "tcp dport 81 reject with tcp reset")
    filters = parse_filters({"netns": [net.near.inode, net.far.inode]})
    with api.open_trace(filters, Options(counting=Counting(("port",)), **how)) as events:
        net.client.call(loads.knock, SERVER[6], [80] * 130 + [81] * 7)
        events.stop()
        counts = Counter()
        for batch in events.batches():
            for event in batch.events:
                counts[event.event, event.port, event.cause] += event.count
    assert counts == {
        (kind, port, cause): count
        for kind in ("connect", "reject")
        for port, cause, count in ((80, "no_listener", 130), (81, "firewall_reject", 7))
    }


@pytest.fixture
def hidden_addresses():
    setting = Path("/proc/sys/kernel/kptr_restrict")
    before = setting.read_text()
    setting.write_text("2")
    yield
    setting.write_text(before)


@pytest.mark.whole_matrix
def test_with_hidden_addresses_it_says_so_and_guesses_nothing(untraced, watch, hidden_addresses):
    watch()
    with failing_with("ECONNREFUSED"):
        untraced.client.connect(LAN[4], PORT)
    untraced.expect(["connect ECONNREFUSED refused"])
    (note,) = [note for note in untraced.live.notes if "names no drops" in note]
    assert_mentions(note, "kallsyms", "rejects")
