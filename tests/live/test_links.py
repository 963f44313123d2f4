"""Devices, addresses and routes, against what `ip` says."""

import json
from functools import partial

import pytest

from cmtrace.host import links, routes
from tests.live.world import BEYOND, CLIENT, SERVER, both_versions

pytestmark = pytest.mark.native


def ip_json(namespace, *words):
    return json.loads(namespace.run("ip", "-json", "-details", *words))


def test_devices_and_addresses(net):
    net.near.ip(
        "link add br0 index 7 group 5 type bridge",
        "link set veth0 master br0",
        "link set veth0 type bridge_slave hairpin on",
        "address add 10.0.0.1 peer 10.0.0.2 dev br0",
    )
    ours = net.near.inside(links.links)
    for link, shown in zip(ours, ip_json(net.near, "link"), strict=True):
        info = shown.get("linkinfo", {})
        assert (link.ifindex, link.name) == (shown["ifindex"], shown["ifname"])
        assert link.kind == info.get("info_kind")
        assert link.hairpin == info.get("info_slave_data", {}).get("hairpin")
        assert (link.peer, link.peer_nsid) == (shown.get("link_index"), shown.get("link_netnsid"))
        assert (link.up, link.carrier) == ("UP" in shown["flags"], "LOWER_UP" in shown["flags"])
        assert not link.xdp
    (port,) = net.near.inside(partial(links.links, master=7))
    assert (port.name, port.master, port.hairpin) == ("veth0", 7, True)
    assert net.near.inside(partial(links.link, 7)).group == 5
    assert net.near.inside(partial(links.link, 1234)) is None
    assert set(net.near.inside(links.addresses)) == {
        (device["ifindex"], each["local"], each["prefixlen"])
        for device in ip_json(net.near, "address")
        for each in device["addr_info"]
    }


@both_versions
def test_routes(net, ip):
    def get(*addresses, **keys):
        return net.near.inside(partial(routes.get, *addresses, **keys))

    assert get(CLIENT[ip]).type == "local"
    assert get(CLIENT[ip], SERVER[ip], iif=90).type == "local"
    assert get(SERVER[ip]) == ("unicast", 90, None, CLIENT[ip])
    assert get(BEYOND[ip]).type == "unreachable"
    for kind in ("blackhole", "prohibit", "unreachable"):
        net.near.ip(f"route replace {kind} {BEYOND[ip]}")
        assert get(BEYOND[ip]).type == kind

    net.near.ip(f"route add {BEYOND[ip]} via {SERVER[ip]} table 9")
    for rule, keys in (("fwmark 3", {"mark": 3}), ("ipproto tcp dport 443", {"dport": 443})):
        net.near.run("ip", f"-{ip}", "rule", "add", *rule.split(), "table", "9")
        (shown,) = ip_json(net.near, "route", "get", BEYOND[ip], *rule.removeprefix("fw").split())
        assert get(BEYOND[ip], **keys) == ("unicast", 90, shown["gateway"], shown["prefsrc"])
    assert get(BEYOND[ip], dport=80).type == "unreachable"
