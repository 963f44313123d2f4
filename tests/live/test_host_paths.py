"""Where a packet goes, against the sockets at both ends of a real connection, and `ip`."""

import os
import socket
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest

from cmtrace.host import paths
from cmtrace.host.holders import holders
from cmtrace.host.namespaces import Namespaces
from cmtrace.host.privileges import kernel_release
from cmtrace.host.syscalls import BYTES, U32, c_struct, syscall
from tests.live.actors import Actor
from tests.live.wired import Wired, ends, route_shown
from tests.live.world import LOOPBACK, eventually

native = pytest.mark.native


@pytest.fixture(params=[4, 6], ids=["ipv4", "ipv6"])
def wired(request):
    made = Wired(request.param)
    with made.cleanup:
        yield made


def steps(path):
    return [(route.netns, route.device, route.next_hop) for route in path.routes]


@native
def test_own_addresses_and_no_route(wired):
    alone = wired.namespace()
    path = wired.check(alone, (LOOPBACK[wired.ip], 80), alone, 80)
    assert (path.routes, path.virtual) == ((), False)
    nowhere = wired.follow(alone, (LOOPBACK[wired.ip], 1), (wired.at(9, 9), 80))
    assert nowhere[:3] == ((), None, False)
    alone.close()
    assert wired.follow(alone, path.source, path.destination)[:3] == ((), None, False)


@native
def test_router(wired):
    router = wired.namespace(forwards=True)
    client, server = wired.behind(router, 1), wired.behind(router, 2)
    twin = wired.behind(wired.namespace(), 2)
    source, destination = (wired.at(1, 2), 1000), (wired.at(2, 2), 80)
    unsent = wired.follow(client, source, destination)
    assert unsent.arrives == server.inode
    assert unsent.entries == (
        (client.inode, 0, source, destination),
        (router.inode, router.inside(lambda: socket.if_nametoindex("to1")), source, destination),
        (server.inode, server.inside(lambda: socket.if_nametoindex("eth0")), source, destination),
    )
    path = wired.check(client, destination, server, 80)
    assert steps(path) == [route_shown(each, destination[0]) for each in (client, router)]
    assert sorted(holders(wired.namespaces, destination[0])) == sorted(
        [(server.inode, "eth0"), (twin.inode, "eth0")]
    )
    assert holders(wired.namespaces, LOOPBACK[wired.ip]) == []

    assert wired.follow(client, source, (wired.at(2, 9), 80))[1:3] == (None, False)
    router.sysctl("ipv4/ip_forward" if wired.ip == 4 else "ipv6/conf/all/forwarding", 0)
    assert wired.follow(client, source, destination)[:3] == (path.routes[:1], None, False)


def test_published_port(wired):
    host = wired.namespace(forwards=True)
    wired.bridge(host, 1)
    web, other = wired.container(host, 1, 2), wired.container(host, 1, 3)
    outside = wired.behind(host, 2)
    for hook in ("prerouting", "output"):
        wired.dnat(host, hook, 8080, wired.at(1, 2), 80)
    host.firewall("postrouting", "masquerade fully-random", "nat")
    published = (wired.at(2, 1), 8080)
    for client in (outside, host, other):
        path = wired.check(client, published, web, 80)
        assert path.virtual
        assert path.routes[-1] == (host.inode, "br0", "bridge", None)
        assert host.inode not in [entry.netns for entry in path.entries]
    assert not wired.check(web, (wired.at(2, 2), 443), outside, 443).virtual

    state = paths.conntrack_state(wired.namespaces, host.inode)
    assert state.count >= 4
    assert state.max == int(Path("/proc/sys/net/netfilter/nf_conntrack_max").read_text())
    assert (state.drop, state.insert_failed) == (0, 0)


@native
def test_conntrack_counters_and_a_dropped_syn(wired):
    router = wired.namespace(forwards=True)
    client, server = wired.behind(router, 1), wired.behind(router, 2)
    router.firewall("postrouting", "meta l4proto tcp masquerade to :50000", "nat")
    destination = (wired.at(2, 2), 80)
    wired.check(client, destination, server, 80)
    with client.inside(lambda: socket.socket(socket.getaddrinfo(*destination)[0][0])) as second:
        second.setblocking(False)
        second.connect_ex(destination)
        path = wired.follow(client, second.getsockname()[:2], destination)
    (entry,) = [each for each in path.entries if each.netns == router.inode]
    assert wired.follow(router, *entry[2:], iif=entry.ifindex).arrives == server.inode
    shown = [word.split("=") for word in router.run("conntrack", "-S").split()]
    state = paths.conntrack_state(wired.namespaces, router.inode)
    assert state.count == int(router.run("conntrack", "-C"))
    for name in ("drop", "insert_failed"):
        assert getattr(state, name) == sum(int(n) for key, n in shown if key == name) > 0


@native
def test_cluster_ip_on_one_bridge(wired):
    node = wired.namespace(forwards=True)
    wired.bridge(node, 1)
    client, server = wired.container(node, 1, 2), wired.container(node, 1, 3)
    for name in ("iptables", "ip6tables"):
        node.sysctl(f"bridge/bridge-nf-call-{name}", 1)
    wired.dnat(node, "prerouting", 443, wired.at(1, 3), 8443)
    assert wired.check(client, (wired.at(96, 1), 443), server, 8443).virtual
    assert len(wired.check(client, (wired.at(1, 3), 80), server, 80).routes) == 1
    # A frame for one container, which NAT hands to another.
    wired.container(node, 1, 4)
    assert wired.check(client, (wired.at(1, 4), 443), server, 8443).virtual
    # One that is sent back to where it came from.
    node.ip("link set port3 type bridge_slave hairpin on")
    node.firewall("postrouting", f"{wired.family} saddr {wired.at(1, 3)} masquerade", "nat")
    wired.check(server, (wired.at(96, 1), 443), server, 8443)


@native
def test_redirect_to_a_sidecar(wired):
    node = wired.namespace()
    pod = wired.behind(node, 1)
    pod.firewall("output", "tcp dport 80 redirect to :15001", "nat")
    path = wired.check(pod, (wired.at(96, 1), 80), pod, 15001)
    assert path.virtual and not path.routes


@native
def test_bridges_before_any_traffic(wired):
    host, switch = wired.namespace(), wired.namespace()
    wired.bridge(host, 1)
    near = wired.container(host, 1, 2)
    switch.ip("link add br0 up type bridge")
    wired.veth(host, "trunk", switch, "trunk")
    for each in (host, switch):
        each.ip("link set trunk master br0")
    far = wired.container(switch, 1, 3)

    def end(host_number):
        wired.namespaces.recent = type(wired.namespaces.recent)()
        return wired.follow(near, (wired.at(1, 2), 1000), (wired.at(1, host_number), 80))[1:3]

    assert [end(1), end(3), end(9)] == [(host.inode, False), (far.inode, False), (None, False)]
    wired.check(near, (wired.at(1, 3), 80), far, 80)
    switch.ip("link add vx0 up master br0 type vxlan id 1 dstport 4789")
    assert [end(3), end(9)] == [(far.inode, False), (None, True)]


@native
def test_leaving_by_a_tunnel(wired):
    node = wired.namespace(forwards=True)
    pod = wired.behind(node, 1)
    node.ip("link add flannel.1 type vxlan id 1 dstport 8472")
    wired.address(node, "flannel.1", 2, 1)
    node.ip(f"route add default via {wired.at(2, 7)}")
    path = wired.follow(pod, (wired.at(1, 2), 1000), (wired.at(3, 3), 80))
    assert (path.arrives, path.leaves) == (None, True)
    assert path.routes[-1] == (node.inode, "flannel.1", "vxlan", wired.at(2, 7))


@native
def test_calico(wired):
    node, pods = wired.namespace(forwards=True), []
    gateway = "169.254.1.1" if wired.ip == 4 else "fe80::ecee:eeff:feee:eeee"
    node.ip(f"address add {wired.at(9, 1)} dev lo")
    for number in (2, 3):
        pods.append(wired.namespace())
        name, address = f"cali{number}", wired.at(1, number)
        wired.veth(node, name, pods[-1], "eth0")
        node.ip(f"link set {name} address ee:ee:ee:ee:ee:ee", f"route add {address} dev {name}")
        node.sysctl(f"ipv4/conf/{name}/proxy_arp", 1)
        node.sysctl(f"ipv4/neigh/{name}/proxy_delay", 0)
        if wired.ip == 6:
            node.ip(f"address add {gateway}/64 dev {name}")
        pods[-1].ip(
            f"address add {address} dev eth0",
            f"route add {gateway} dev eth0",
            f"route add default via {gateway} dev eth0",
        )
    wired.behind(node, 8)
    node.ip(f"route add default via {wired.at(8, 2)}")
    destination = (wired.at(1, 3), 80)
    assert wired.follow(pods[0], (wired.at(1, 2), 1000), destination).arrives == pods[1].inode
    path = wired.check(pods[0], destination, pods[1], 80)
    assert steps(path) == [route_shown(each, destination[0]) for each in (pods[0], node)]


def children(wired, kind):
    """Two on the host's device, and what is at that device's other end."""
    host, lan = wired.namespace(), wired.namespace()
    wired.veth(host, "eth0", lan, "eth0")
    wired.address(lan, "eth0", 1, 9)
    made = [wired.namespace(), wired.namespace()]
    for number, child in enumerate(made, 2):
        host.ip(f"link add child link eth0 netns {child.path} type {kind}")
        wired.address(child, "child", 1, number)
    assert wired.follow(made[0], (wired.at(1, 2), 1), (wired.at(1, 3), 80)).arrives == made[1].inode
    wired.check(made[0], (wired.at(1, 3), 80), made[1], 80)
    wired.check(made[0], (wired.at(1, 9), 80), lan, 80)


@native
def test_macvlan(wired):
    children(wired, "macvlan mode bridge")


@pytest.mark.guest_only
def test_ipvlan(wired):
    children(wired, "ipvlan mode l2")


@native
def test_link_local(wired):
    router = wired.namespace()
    wired.behind(router, 1)
    second = wired.behind(router, 2)
    router.ip("address add fe80::1/64 dev to2")
    second.ip("address add fe80::2/64 dev eth0")
    assert wired.follow(router, ("fe80::1", 1), ("fe80::2", 80)).arrives == second.inode


@native
def test_xdp(wired):
    router = wired.namespace(forwards=True)
    client, server = wired.behind(router, 1), wired.behind(router, 2)
    passes = struct.pack("BBhiBBhi", 0xB7, 0, 0, 2, 0x95, 0, 0, 0)
    load = c_struct("prog_load", type=U32, count=U32, code=BYTES, license=BYTES)
    program = syscall("bpf", 5, load(6, 2, passes, b"GPL"), 24)
    wired.cleanup.callback(os.close, program)

    def attach(name):
        return syscall(
            "bpf", 28, struct.pack("4I", program, socket.if_nametoindex(name), 37, 2), 16
        )

    for name in ("to1", "to2"):
        wired.cleanup.callback(os.close, router.inside(partial(attach, name)))
    assert wired.check(client, (wired.at(2, 2), 80), server, 80).xdp == ("to1",)


def look_as_nobody(ours, netns, source, destination):
    os.setuid(65534)
    namespaces = Namespaces(only=ours)
    return paths.follow(namespaces, netns, source, destination)


@native
def test_without_privilege_and_holding_nothing(wired):
    router = wired.namespace(forwards=True)
    client, server = wired.behind(router, 1), wired.behind(router, 2)
    request = (wired.at(1, 2), 1000), (wired.at(2, 2), 80)
    wired.settle()
    actor = Actor(client, "nobody")
    wired.cleanup.callback(actor.kill)
    assert actor.call(look_as_nobody, wired.ours, client.inode, *request)[1:3] == (None, False)

    assert wired.follow(client, *request).arrives == server.inode
    assert holders(wired.namespaces, wired.at(2, 2))
    server.close()
    eventually(lambda: "to2" not in router.run("ip", "link"), "the namespace to go")


@pytest.mark.guest_only
def test_netkit(wired):
    """Or the veth that Cilium uses where the kernel is too old for it."""
    node, pod = wired.namespace(), wired.namespace()
    if kernel_release() >= (6, 7):
        node.ip("link add to1 type netkit peer eth0", f"link set eth0 netns {pod.path}")
    else:
        wired.veth(node, "to1", pod, "eth0")
    wired.address(node, "to1", 1, 1)
    wired.address(pod, "eth0", 1, 2)
    wired.check(node, (wired.at(1, 2), 80), pod, 80)


@pytest.mark.guest_only
@pytest.mark.parametrize("with_conntrack", [False, True])
def test_ipvs(wired, with_conntrack):
    subprocess.run(["modprobe", "-a", "ip_vs_rr", "dummy"], check=True)
    node = wired.namespace(forwards=True)
    client, server = wired.behind(node, 1), wired.behind(node, 2)
    virtual = wired.at(96, 1)
    node.ip("link add kube-ipvs0 type dummy", f"address add {virtual} dev kube-ipvs0")
    service, empty = wired.with_port(virtual, 443), wired.with_port(virtual, 444)
    table = [
        f"-A -t {service} -s rr",
        f"-a -t {service} -r {wired.with_port(wired.at(2, 2), 8443)} -m",
        f"-a -t {service} -r {wired.with_port(wired.at(2, 3), 8443)} -m -w 0",
        f"-A -t {empty} -s rr",
    ]
    node.run("ipvsadm", "-R", input="\n".join(table) + "\n")
    if with_conntrack:
        node.sysctl("ipv4/vs/conntrack", 1)
        node.firewall("postrouting", "masquerade fully-random", "nat")
    for sender in (client, node):
        assert wired.check(sender, (virtual, 443), server, 8443).virtual
    path = wired.follow(client, (wired.at(1, 2), 1000), (virtual, 444))
    assert (path.arrives, path.leaves, path.virtual) == (None, False, True)
    counts = [paths.ipvs_service(wired.namespaces, node.inode, virtual, p) for p in (443, 444, 445)]
    assert counts == [1, 0, None]


@pytest.mark.guest_only
def test_no_module_is_loaded(wired):
    router = wired.namespace(forwards=True)
    client, server = wired.behind(router, 1), wired.behind(router, 2)
    wired.dnat(router, "prerouting", 8080, wired.at(2, 2), 80)
    dialled, _ = wired.connect(client, (wired.at(1, 1), 8080), server, 80)
    subprocess.run(["modprobe", "-r", "nf_conntrack_netlink"], check=True)
    before = set(Path("/sys/module").iterdir())
    listed = wired.follow(client, *ends(dialled))
    paths.ipvs_service(wired.namespaces, router.inode, wired.at(1, 1), 8080)
    assert set(Path("/sys/module").iterdir()) == before
    assert listed.arrives == server.inode
    subprocess.run(["modprobe", "nf_conntrack_netlink"], check=True)
    assert wired.follow(client, *ends(dialled)) == listed
