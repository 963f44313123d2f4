"""What this kernel drops is never put down to a silent peer, and the event says where it was."""

import os
import re
import socket
import struct
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from cmtrace.host.syscalls import U32, c_struct
from cmtrace.loader.bpf import bpf, load_program
from tests.features import given, kernel_has, named
from tests.live.world import (
    BEYOND,
    CLIENT,
    PORT,
    SERVER,
    addressing,
    assert_has,
    assert_mentions,
    both_versions,
    both_versions_natively,
    once,
)

pytestmark = once
native, guest_only = pytest.mark.native, pytest.mark.guest_only

INNER_CLIENT = {4: "10.9.0.1", 6: "fd00:9::1"}
INNER_SERVER = {4: "10.9.0.2", 6: "fd00:9::2"}
_MACS = "02:00:00:00:09:01", "02:00:00:00:09:02"

# From <linux/bpf.h>: a program's type, and where it is attached.
XDP, CGROUP_INGRESS, CGROUP_EGRESS = (6, 37), (8, 0), (8, 1)
XDP_DROP, XDP_MODES, CGROUP_DROP = 1, {"generic": 2, "native": 4}, 0
_LINK_CREATE = 28
_Link = c_struct("Link", prog_fd=U32, target=U32, attach_type=U32, flags=U32)
#: What the detail says of these drops where the kernel gives no reason, in place of their names.
INFERRED = {"SOCKET_FILTER": "or a filter", "NOT_SPECIFIED": "an XDP program dropped it"}
#: A classic BPF program for tc, which returns TC_ACT_SHOT.
TC_DROP = "bpf", "direct-action", "bytecode", "1,6 0 0 2"


def introduce(world, devices=("veth0", "veth1"), addresses=(CLIENT, SERVER)):
    """So that neither has to ask for its neighbour over a path that drops everything."""
    for us, them in ((0, 1), (1, 0)):
        neighbours = [
            f"neighbour replace {address} lladdr {_MACS[them]} dev {devices[us]}"
            for address in addresses[them].values()
        ]
        world.namespaces[us].ip(f"link set {devices[us]} address {_MACS[us]}", *neighbours)


def go_unanswered(world, ip):
    """For a drop that the kernel does not count. Gives the connect."""
    with pytest.raises(TimeoutError):
        world.client.connect(SERVER[ip], PORT, timeout=0.1)
    assert world.far.counter("TcpPassiveOpens") == 0
    return world.find("connect")


def assert_kernel_drop(connect, namespace, *reasons):
    assert_has(connect, cause="kernel_drop", drop_netns=namespace.inode, rule=None)
    if kernel_has("drop_reasons"):
        assert connect.drop_reason in reasons
    else:
        assert connect.drop_reason is None
        assert any(INFERRED.get(each, named(each)) in connect.detail for each in reasons)
    assert "run `cmtrace" not in connect.detail


@both_versions_natively
@pytest.mark.parametrize(
    "hook", ["prerouting", pytest.param("input", marks=native), "output", "postrouting"]
)
def test_a_rule_at_each_hook(world, ip, hook):
    arriving = hook in ("prerouting", "input")
    namespace, device = (world.far, "veth1") if arriving else (world.near, "veth0")
    namespace.firewall(hook, f"tcp dport {PORT} counter drop")
    world.client.give_up(SERVER[ip], PORT, after=namespace.nft_count)
    for kind in ("connect", "reject") if arriving else ("connect",):
        event = world.find(kind)
        assert_has(event, cause="firewall_drop", drop_reason=given("NETFILTER_DROP"))
        assert_has(event, drop_netns=namespace.inode, drop_hook=hook, drop_device=device)
        assert_mentions(event.rule, f"filter_{hook}")


@native
@both_versions
def test_a_router_drops_the_answer(routed, ip):
    routed.server.listen(BEYOND[ip], PORT)
    routed.router.firewall("forward", f"tcp sport {PORT} counter drop")
    routed.client.give_up(BEYOND[ip], PORT, after=routed.router.nft_count)
    connect = routed.find("connect")
    assert_has(connect, cause="firewall_drop", drop_hook="forward", drop_device="lan0")
    assert_mentions(connect.detail, "SYN-ACK")
    assert_mentions(connect.rule, f"tcp sport {PORT}")


def qdisc_drops(namespace, device):
    statistics = namespace.run("tc", "-s", "qdisc", "show", "dev", device)
    return sum(map(int, re.findall(r"dropped (\d+)", statistics)))


@both_versions_natively
@pytest.mark.parametrize("direction", ["ingress", "egress"])
def test_a_tc_filter(world, ip, direction):
    namespace, device = (world.far, "veth1") if direction == "ingress" else (world.near, "veth0")
    introduce(world)
    namespace.run("tc", "qdisc", "add", "dev", device, "clsact")
    namespace.run("tc", "filter", "add", "dev", device, direction, *TC_DROP)
    world.client.give_up(SERVER[ip], PORT, after=partial(qdisc_drops, namespace, device))
    connect = world.find("connect")
    assert_kernel_drop(connect, namespace, f"TC_{direction.upper()}")
    assert_has(connect, drop_device=device, drop_hook=None)


@both_versions_natively
def test_a_full_qdisc(world, ip):
    introduce(world)
    world.near.run("tc", "qdisc", "add", "dev", "veth0", "root", "pfifo", "limit", "0")
    world.client.give_up(SERVER[ip], PORT, after=partial(qdisc_drops, world.near, "veth0"))
    connect = world.find("connect")
    assert_kernel_drop(connect, world.near, "QDISC_DROP", "QDISC_OVERLIMIT")
    assert_has(connect, drop_device="veth0")


@pytest.fixture
def attach():
    """Attaches a program that only returns `verdict`, until the test ends."""
    with ExitStack() as descriptors:

        def attach(kind, verdict, target, flags=0):
            code = struct.pack("<B3xiB7x", 0xB7, verdict, 0x95)  # r0 = verdict; exit
            program = load_program("drop_all", kind[0], code, expected_attach_type=kind[1])
            descriptors.callback(os.close, program)
            descriptors.callback(
                os.close, bpf(_LINK_CREATE, _Link(program, target, kind[1], flags))
            )

        yield attach


@both_versions_natively
@pytest.mark.parametrize("mode", XDP_MODES)
def test_an_xdp_program(world, attach, ip, mode):
    introduce(world)
    world.server.listen(SERVER[ip], PORT)
    index = partial(socket.if_nametoindex, "veth1")
    world.far.inside(lambda: attach(XDP, XDP_DROP, index(), XDP_MODES[mode]))
    connect = go_unanswered(world, ip)
    assert_kernel_drop(connect, world.far, "XDP", "NOT_SPECIFIED")
    assert "XDP program" in connect.detail
    assert_has(connect, drop_device="veth1")


@both_versions_natively
@pytest.mark.parametrize("direction", ["ingress", "egress"])
def test_a_cgroups_program(world, attach, container_cgroup, ip, direction):
    actor, kind, reason = {
        "ingress": (world.server, CGROUP_INGRESS, "SOCKET_FILTER"),
        "egress": (world.client, CGROUP_EGRESS, "BPF_CGROUP_EGRESS"),
    }[direction]
    (container_cgroup / "cgroup.procs").write_text(str(actor.pid))
    cgroup = os.open(container_cgroup, os.O_RDONLY)
    attach(kind, CGROUP_DROP, cgroup)
    os.close(cgroup)
    world.server.listen(SERVER[ip], PORT)
    assert_kernel_drop(go_unanswered(world, ip), actor.namespace, reason)


#: The arguments of each kind of link, and what matches its outer packets.
TUNNELS = {
    "vxlan": ("id 7 dstport 4789 local {local} remote {remote}", "udp dport 4789"),
    "geneve": ("id 7 remote {remote}", "udp dport 6081"),
    "gre": ("local {local} remote {remote}", "ip protocol 47"),
    "ipip": ("local {local} remote {remote}", "ip protocol 4"),
}


def dig_tunnel(world, kind, outer):
    if kind in ("gre", "ipip"):  # else the module adds a device to every namespace of the guest
        Path("/proc/sys/net/core/fb_tunnels_only_for_init_net").write_text("1")
    for namespace, local, remote, inner in (
        (world.near, CLIENT, SERVER, INNER_CLIENT),
        (world.far, SERVER, CLIENT, INNER_SERVER),
    ):
        arguments = TUNNELS[kind][0].format(local=local[outer], remote=remote[outer])
        namespace.ip(f"link add overlay type {kind} {arguments}", *addressing("overlay", inner))
    if kind in ("vxlan", "geneve"):
        introduce(world, ("overlay", "overlay"), (INNER_CLIENT, INNER_SERVER))


@pytest.mark.parametrize(
    "kind, outer, inner, hook",
    [
        ("vxlan", 4, 4, "input"),
        ("vxlan", 4, 4, "output"),
        pytest.param("vxlan", 6, 6, "input", marks=native),
        pytest.param("vxlan", 6, 4, "output", marks=native),
        pytest.param("vxlan", 4, 6, "input", marks=native),
        pytest.param("geneve", 4, 4, "input", marks=guest_only),
        pytest.param("gre", 4, 4, "input", marks=guest_only),
        pytest.param("ipip", 4, 4, "input", marks=guest_only),
        pytest.param("ipip", 4, 4, "output", marks=guest_only),
    ],
)
def test_a_firewall_drops_a_tunnels_outer_packet(world, kind, outer, inner, hook):
    dig_tunnel(world, kind, outer)
    world.server.listen(INNER_SERVER[inner], PORT)
    world.client.connect(INNER_SERVER[inner], PORT)
    namespace = world.far if hook == "input" else world.near
    # The first rule would match the inner packet, had it got so far.
    decoy = f"iifname overlay tcp dport {PORT} drop"
    namespace.firewall(hook, f'{decoy}; {TUNNELS[kind][1]} counter drop comment "outer"')
    world.client.give_up(INNER_SERVER[inner], PORT, after=namespace.nft_count)
    connect = world.find("connect", ok=False)
    assert_has(connect, cause="firewall_drop", drop_netns=namespace.inode, drop_hook=hook)
    assert_mentions(connect.rule, f"filter_{hook}", "outer")
