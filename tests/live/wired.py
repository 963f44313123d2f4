"""Namespaces with no way out, wired as Docker, kube-proxy and Calico wire them."""

import itertools
import json
from contextlib import ExitStack
from functools import partial

from cmtrace.host import paths
from cmtrace.host.namespaces import Namespaces
from tests.live import actors
from tests.live.actors import PATIENCE_S, Namespace
from tests.live.world import eventually


class Wired:
    """Addresses are given as a subnet's number and a host's."""

    def __init__(self, ip):
        self.ip, self.family = ip, "ip" if ip == 4 else "ip6"
        self.ours = set()
        self.namespaces = Namespaces(only=self.ours)
        self.cleanup = ExitStack()
        # With equal indexes at its ends, a veth would take a second to notice its carrier.
        self._indexes = itertools.count(100)
        self._ends = []

    def at(self, subnet, host):
        return f"10.0.{subnet}.{host}" if self.ip == 4 else f"fd00:{subnet}::{host}"

    def with_port(self, address, port):
        return f"{address}:{port}" if self.ip == 4 else f"[{address}]:{port}"

    def namespace(self, forwards=False):
        made = Namespace()
        self.cleanup.callback(made.close)
        self.ours.add(made.inode)
        made.sysctl("ipv6/conf/default/accept_dad", 0)
        made.sysctl("ipv4/ip_forward", int(forwards))
        made.sysctl("ipv6/conf/all/forwarding", int(forwards))
        made.ip("link set lo up")
        return made

    def address(self, namespace, device, subnet, host):
        rest = f"24 dev {device}" if self.ip == 4 else f"64 dev {device} nodad"
        namespace.ip(f"address add {self.at(subnet, host)}/{rest}", f"link set {device} up")

    def veth(self, one, name, other, peer):
        near, far = next(self._indexes), next(self._indexes)
        one.ip(
            f"link add {name} index {near} type veth peer {peer} index {far} netns {other.path}",
            f"link set {name} up",
        )
        other.ip(f"link set {peer} up")
        self._ends += [(one, name), (other, peer)]

    def bridge(self, host, subnet):
        host.ip("link add br0 address 02:00:00:00:00:01 type bridge mcast_snooping 0")
        self.address(host, "br0", subnet, 1)

    def container(self, host, subnet, number):
        """On the host's bridge."""
        made = self.namespace()
        self.veth(host, f"port{number}", made, "eth0")
        host.ip(f"link set port{number} master br0")
        self.address(made, "eth0", subnet, number)
        made.ip(f"route add default via {self.at(subnet, 1)}")
        return made

    def behind(self, router, subnet):
        """Host 2 of a subnet in which the router is host 1."""
        made = self.namespace()
        self.veth(router, f"to{subnet}", made, "eth0")
        self.address(router, f"to{subnet}", subnet, 1)
        self.address(made, "eth0", subnet, 2)
        made.ip(f"route add default via {self.at(subnet, 1)}")
        return made

    def dnat(self, namespace, hook, port, address, to_port):
        target = self.with_port(address, to_port)
        namespace.firewall(hook, f"tcp dport {port} dnat {self.family} to {target}", "nat")

    def settle(self):
        while self._ends:
            namespace, name = self._ends.pop()
            show = partial(namespace.run, "ip", "link", "show", name)
            eventually(lambda show=show: "state UP" in show())

    def connect(self, client, destination, server, port):
        """The client's socket and the server's."""
        self.settle()
        keep = self.cleanup.enter_context
        with server.inside(partial(actors.listen, "::", port)) as listener:
            listener.settimeout(PATIENCE_S)
            dialled = keep(client.inside(partial(actors.connect, *destination, (), PATIENCE_S)))
            return dialled, keep(listener.accept()[0])

    def follow(self, namespace, source, destination, **more):
        self.settle()
        return paths.follow(self.namespaces, namespace.inode, source, destination, **more)

    def check(self, client, destination, server, port):
        """Follows a real connection from each end to the other. Gives the client's path."""
        dialled, accepted = self.connect(client, destination, server, port)
        back = self.follow(server, *ends(accepted))
        assert (back.arrives, back.destination, back.source) == (client.inode, *ends(dialled))
        path = self.follow(client, *ends(dialled))
        assert (path.arrives, path.destination, path.source) == (server.inode, *ends(accepted))
        assert not path.leaves
        return path


def ends(connection):
    names = (connection.getsockname(), connection.getpeername())
    return tuple((address.removeprefix("::ffff:"), port) for address, port, *_ in names)


def route_shown(namespace, address):
    (route,) = json.loads(namespace.run("ip", "-json", "route", "get", address))
    return namespace.inode, route["dev"], route.get("gateway")
