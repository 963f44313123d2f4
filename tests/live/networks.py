"""Worlds with a third namespace between the client and the server, and still no way out."""

from ipaddress import ip_interface

from tests.live.world import BEYOND, CLIENT, PORT, TracedWorld, addressing, await_carrier

#: The router's addresses on the client's side, wan0, and on the server's, lan0.
WAN = {4: "192.0.2.254", 6: "2001:db8::fe"}
LAN = {4: "198.51.100.1", 6: "2001:db8:1::1"}
PUBLISHED = 15432

DOCKER0 = {4: "172.17.0.1", 6: "fd00:17::1"}
CONTAINER = {4: "172.17.0.2", 6: "fd00:17::2"}
SIBLING = {4: "172.17.0.3", 6: "fd00:17::3"}

CNI0 = {4: "10.244.0.1", 6: "fd00:244::1"}
CLIENT_POD = {4: "10.244.0.2", 6: "fd00:244::2"}
SERVER_POD = {4: "10.244.0.3", 6: "fd00:244::3"}
SERVICE = {4: "10.96.0.10", 6: "fd00:96::10"}
SERVICE_PORT = 80


def endpoint(address, port):
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def subnet(address):
    return ip_interface(f"{address}/{64 if ':' in address else 24}").network


def dnat_rule(port, address, to_port=PORT):
    family = "ip6" if ":" in address else "ip"
    return f"tcp dport {port} dnat {family} to {endpoint(address, to_port)}"


def connected(client, address, port, listener, options=()):
    """The client's socket, and the one that the listener accepts."""
    return client.connect(address, port, options), listener.take()


def _gateway(device, addresses):
    """To forward IPv6, a device needs a link-local address from which to ask for neighbours."""
    return [*addressing(device, addresses), f"address add fe80::1/64 dev {device} nodad"]


class _Forwarding(TracedWorld):
    NAMESPACES = 3

    def wire(self):
        self.router = self.namespaces[2]
        #: As on a real host, the namespace has a process by which it can be found.
        self.daemon = self.actor(self.router, "daemon")
        self._hosts = []
        for ip in (4, 6):
            self.router.sysctl(f"ipv{ip}/conf/all/forwarding", 1)
        self.router.ip(*self.links())
        for actor, addresses, gateway in self._hosts:
            routes = [f"route add default via {gateway[ip]}" for ip in (4, 6)]
            actor.namespace.ip(*addressing("eth0", addresses), *routes)
        for actor, _, _ in self._hosts:
            await_carrier(actor.namespace, "eth0")

    def _veth(self, name, actor, addresses, gateway):
        """Its other end is the actor's eth0. With equal indexes the carrier would take a second."""
        self._hosts.append((actor, addresses, gateway))
        index = 100 + len(self._hosts)
        return f"link add {name} index {index} type veth peer name eth0 index 90 netns {actor.pid}"

    def _routed_link(self, name, actor, addresses, gateway):
        return [self._veth(name, actor, addresses, gateway), *_gateway(name, gateway)]

    def _bridge(self, name, gateway, ports):
        commands = [f"link add {name} type bridge mcast_snooping 0"]
        for port, (actor, addresses) in ports.items():
            commands.append(self._veth(port, actor, addresses, gateway))
            commands.append(f"link set {port} addrgenmode none master {name} up")
        return commands

    def _start_bridge(self, name, gateway, ports):
        """After its ports, as a bridge that gains its carrier later is a second in noticing."""
        for port in ports:
            await_carrier(self.router, port)
        for family in ("iptables", "ip6tables"):
            self.router.sysctl(f"bridge/bridge-nf-call-{family}", 1)
        self.router.ip(*_gateway(name, gateway))
        await_carrier(self.router, name)


class Routed(_Forwarding):
    """The client, at CLIENT, reaches the server, at BEYOND, through `router`."""

    def links(self):
        return [
            *self._routed_link("wan0", self.client, CLIENT, WAN),
            *self._routed_link("lan0", self.server, BEYOND, LAN),
        ]

    def wire(self):
        super().wire()
        for device in ("wan0", "lan0"):
            await_carrier(self.router, device)

    def pair(self, ip=4, options=()):
        self.listener = self.server.listen(BEYOND[ip], PORT)
        return connected(self.client, BEYOND[ip], PORT, self.listener, options)

    def publish(self, ip):
        """Maps the router's port PUBLISHED to the server's PORT."""
        self.router.firewall("prerouting", dnat_rule(PUBLISHED, BEYOND[ip]), "nat")

    def masquerade(self, how="fully-random"):
        self.router.firewall("postrouting", f"meta l4proto tcp masquerade {how}", "nat")


class Docker(_Forwarding):
    """`router` is the host. The server and `sibling` are containers, and the client is outside."""

    NAMESPACES = 4

    def links(self):
        self.sibling = self.actor(self.namespaces[3], "sibling")
        self._ports = {"veth-server": (self.server, CONTAINER)}
        self._ports["veth-sibling"] = self.sibling, SIBLING
        return [
            *self._routed_link("wan0", self.client, CLIENT, WAN),
            *self._bridge("docker0", DOCKER0, self._ports),
        ]

    def wire(self):
        super().wire()
        self._start_bridge("docker0", DOCKER0, self._ports)
        await_carrier(self.router, "wan0")

    def publish(self, ip, backend="nft", between_containers="ACCEPT"):
        """The rules that there are after `docker run -p PUBLISHED:PORT`."""
        target = endpoint(CONTAINER[ip], PORT)
        nat = f"""
            :DOCKER -
            -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
            -A OUTPUT -m addrtype --dst-type LOCAL -j DOCKER
            -A POSTROUTING -s {subnet(DOCKER0[ip])} ! -o docker0 -j MASQUERADE
            -A DOCKER -i docker0 -j RETURN
            -A DOCKER ! -i docker0 -p tcp --dport {PUBLISHED} -j DNAT --to-destination {target}"""
        filtering = f"""
            :FORWARD DROP
            :DOCKER -
            :DOCKER-USER -
            :DOCKER-ISOLATION-STAGE-1 -
            :DOCKER-ISOLATION-STAGE-2 -
            -A FORWARD -j DOCKER-USER
            -A FORWARD -j DOCKER-ISOLATION-STAGE-1
            -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
            -A FORWARD -o docker0 -j DOCKER
            -A FORWARD -i docker0 ! -o docker0 -j ACCEPT
            -A FORWARD -i docker0 -o docker0 -j {between_containers}
            -A DOCKER -d {CONTAINER[ip]} ! -i docker0 -o docker0 -p tcp --dport {PORT} -j ACCEPT
            -A DOCKER-ISOLATION-STAGE-1 -i docker0 ! -o docker0 -j DOCKER-ISOLATION-STAGE-2
            -A DOCKER-ISOLATION-STAGE-2 -o docker0 -j DROP
            -A DOCKER-USER -j RETURN"""
        self.router.iptables(ip, {"nat": nat, "filter": filtering}, backend)


class Cluster(_Forwarding):
    """`router` is a Kubernetes node. The client and the server are pods on its bridge."""

    def links(self):
        self._ports = {"veth-client": (self.client, CLIENT_POD)}
        self._ports["veth-server"] = self.server, SERVER_POD
        return [
            *self._bridge("cni0", CNI0, self._ports),
            # A service's address needs some route. This link's other end is unplugged.
            "link add wan0 type veth peer name unplugged",
            *addressing("wan0", WAN),
            *(f"route add {subnet(SERVICE[ip])} dev wan0" for ip in (4, 6)),
        ]

    def wire(self):
        super().wire()
        self._start_bridge("cni0", CNI0, self._ports)

    def _proxy(self, ip, nat="", filtering=""):
        """kube-proxy's own chains, and these further rules."""
        common_nat = """
            :KUBE-SERVICES -
            :KUBE-MARK-MASQ -
            :KUBE-POSTROUTING -
            -A PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
            -A OUTPUT -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
            -A POSTROUTING -j KUBE-POSTROUTING
            -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
            -A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
            -A KUBE-POSTROUTING -j MARK --xor-mark 0x4000
            -A KUBE-POSTROUTING -j MASQUERADE --random-fully"""
        common_filtering = """
            :KUBE-SERVICES -
            :KUBE-FORWARD -
            -A FORWARD -j KUBE-FORWARD
            -A FORWARD -m conntrack --ctstate NEW -j KUBE-SERVICES
            -A OUTPUT -m conntrack --ctstate NEW -j KUBE-SERVICES
            -A KUBE-FORWARD -p tcp -m conntrack --ctstate INVALID -j DROP
            -A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
            -A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"""
        self.router.iptables(ip, {"nat": common_nat + nat, "filter": common_filtering + filtering})

    def service(self, ip, pod):
        """SERVICE:SERVICE_PORT in iptables mode, with one endpoint."""
        to_service = f"-d {SERVICE[ip]} -p tcp --dport {SERVICE_PORT}"
        nat = f"""
            :KUBE-SVC-DB -
            :KUBE-SEP-DB -
            -A KUBE-SERVICES {to_service} -m comment --comment "shop/db cluster IP" -j KUBE-SVC-DB
            -A KUBE-SVC-DB ! -s {subnet(CNI0[ip])} {to_service} -j KUBE-MARK-MASQ
            -A KUBE-SVC-DB -j KUBE-SEP-DB
            -A KUBE-SEP-DB -s {pod} -j KUBE-MARK-MASQ
            -A KUBE-SEP-DB -p tcp -j DNAT --to-destination {endpoint(pod, PORT)}"""
        self._proxy(ip, nat=nat)

    def services_without_endpoints(self, ip):
        """shop/db is at SERVICE_PORT, between two others."""
        rules = [
            f"-A KUBE-SERVICES -d {SERVICE[ip]} -p tcp --dport {port}"
            f' -m comment --comment "shop/{name} has no endpoints" -j REJECT'
            for port, name in enumerate(("cart", "db", "web"), SERVICE_PORT - 1)
        ]
        self._proxy(ip, filtering="".join(f"\n{rule}" for rule in rules))

    def ipvs_service(self, ip, pod, conntrack):
        """The same service in IPVS mode, where the node itself has its address."""
        self.router.ip(
            "link add kube-ipvs0 type dummy",
            f"address add {SERVICE[ip]} dev kube-ipvs0{' nodad' * (ip == 6)}",
        )
        self.router.sysctl("ipv4/vs/conntrack", int(conntrack))
        service = f"-t {endpoint(SERVICE[ip], SERVICE_PORT)}"
        rules = f"-A {service} -s rr\n-a {service} -r {endpoint(pod, PORT)} -m\n"
        self.router.run("ipvsadm", "--restore", input=rules)
        if conntrack:
            self._proxy(ip)
