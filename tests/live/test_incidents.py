"""Each incident is set off in a stack that is otherwise healthy, and `why` must list it first.

`why` runs with no option but the namespaces, and what a test needs to read it. An incident is a
generator: what comes before its `yield` is older than the tracer.
"""

import json
import socket
import time

import pytest

from tests.live import traffic
from tests.live.networks import CONTAINER, DOCKER0, SIBLING, dnat_rule
from tests.live.peer import PEER, Peer
from tests.live.servers import HTTP_PORT
from tests.live.stack import POSTGRES, REDIS, fall_back
from tests.live.timeouts import SHORT_TIMEOUT
from tests.live.traffic import ask
from tests.live.world import SERVER, close_alone, eventually, failing_with

pytestmark = [pytest.mark.native, pytest.mark.whole_matrix]
HOST, SPARE = SERVER[4], 7000
INCIDENTS = {}


def incident(cause, *words):
    """`words` must be in what `why` says of it."""

    def register(function):
        INCIDENTS[function.__name__] = function, cause, words
        return function

    return register


def times_out(stack, port, address=HOST):
    with failing_with("ETIMEDOUT"):
        stack.client.connect(address, port, SHORT_TIMEOUT)


def is_refused(stack, port, address=HOST, timeout=None):
    with failing_with("ECONNREFUSED"):
        stack.client.connect(address, port, (), timeout)


def spare_pair(stack, options=(), backlog=128):
    stack.listener = stack.server.listen(CONTAINER[4], SPARE, backlog)
    return stack.client.connect(HOST, SPARE, options), stack.listener.take()


def request(stack, path, options=()):
    connection = stack.client.connect(HOST, HTTP_PORT, options)
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: shop.example\r\n\r\n".encode())
    return connection


def ping(stack):
    cache = stack.client.connect(HOST, REDIS)
    cache.sendall(b"CONFIG SET timeout 0\r\n")
    assert cache.recv(100) == b"+OK\r\n"
    return cache


# On the way.


@incident("firewall_drop", "forward", "docker0")
def a_router_drops_a_port_on_which_it_listens(stack):
    stack.daemon.listen("0.0.0.0", 443)
    stack.router.firewall("forward", "tcp dport 443 drop")
    yield
    times_out(stack, 443, CONTAINER[4])


@incident("no_listener", f"{CONTAINER[4]}:{SPARE}")
def no_listener_behind_a_masquerade(stack):
    yield
    is_refused(stack, SPARE)


@incident("firewall_drop", f"tcp dport {POSTGRES}", "postgres")
def a_drop_rule_behind_a_masquerade(stack):
    stack.far.firewall("input", f"ip saddr {DOCKER0[4]} tcp dport {POSTGRES} drop")
    yield
    times_out(stack, POSTGRES)


@incident("firewall_drop", f"{HOST}:543", f"{CONTAINER[4]}:{POSTGRES}")
def a_mapped_port_is_dropped_in_forward(stack):
    stack.router.firewall("prerouting", dnat_rule(543, CONTAINER[4], POSTGRES), "nat")
    stack.router.firewall("forward", f"iifname wan0 tcp dport {POSTGRES} drop")
    yield
    times_out(stack, 543)


@incident("firewall_drop", "-A ")
def rules_in_two_chains_and_a_policy(stack):
    rules = f"""
        :DB -
        -A INPUT -p tcp --dport {SPARE} -j DROP
        -A INPUT -j DB
        -A DB -p tcp --dport {SPARE + 1} -j DROP
        -A INPUT -p tcp ! --dport {SPARE + 2} -j ACCEPT
        -P INPUT DROP"""
    stack.far.iptables(4, {"filter": rules})
    yield
    for port in (SPARE, SPARE + 1, SPARE + 2):
        stack.client.start_connect(HOST, port)


@incident("firewall_reject", "REJECT")
def a_router_rejects(stack):
    stack.router.iptables(4, {"filter": f"-A FORWARD -i wan0 -p tcp --dport {REDIS} -j REJECT"})
    yield
    is_refused(stack, REDIS, timeout=2)


@incident("conntrack_drop", "no source port was free")
def a_masquerade_has_no_port_left(stack):
    rule = f"tcp dport {POSTGRES} ct status dnat masquerade to :50000"
    stack.router.run("nft", f"insert rule inet test nat_postrouting {rule}")
    stack.client.connect(HOST, POSTGRES)
    yield
    times_out(stack, POSTGRES)


@incident("kernel_drop", "hairpin")
def a_container_dials_itself_without_hairpin_mode(stack):
    yield
    with failing_with("ETIMEDOUT"):
        stack.server.connect(HOST, REDIS, SHORT_TIMEOUT)


@incident("no_neighbor", "br-4f2a")
def a_bridge_takes_the_subnet_of_a_remote_lan(stack):
    stack.near.ip(
        "link add br-4f2a type bridge",
        "link add port0 master br-4f2a up type veth peer name port1",
        "link set port1 up",
        f"address add {DOCKER0[4]}/24 dev br-4f2a",
        "link set br-4f2a up",
    )
    yield
    with failing_with("EHOSTUNREACH"):
        stack.client.connect(CONTAINER[4], POSTGRES)


@incident("no_listener", "own loopback", "postgres")
def localhost_is_not_where_the_database_is(stack):
    yield
    is_refused(stack, POSTGRES, "127.0.0.1")


@incident("no_reply", "1 earlier packet")
def only_the_first_syn_is_dropped(stack):
    first = f"tcp dport {SPARE} numgen inc mod 1000 == 0 drop"
    stack.near.firewall("output", first)
    with Peer(stack.near, 4):
        yield
        times_out(stack, SPARE, PEER[4])


@incident("firewall_reject", "reject with tcp reset")
def a_server_rejects_with_a_reset(stack):
    stack.far.firewall("input", f"ip saddr {DOCKER0[4]} tcp dport {REDIS} reject with tcp reset")
    yield
    is_refused(stack, REDIS)


@incident("unread_data", "server", "client")
def a_server_closes_with_data_unread(stack):
    yield
    client, server = spare_pair(stack)
    client.sendall(traffic.REQUEST)
    server.recv(1)
    server.close()
    with failing_with("ECONNRESET"):
        client.recv(1)


@incident("never_accepted", "server", "client")
def a_listener_closes_over_a_queued_connection(stack):
    listener = stack.server.listen(CONTAINER[4], SPARE)
    yield
    client = stack.client.connect(HOST, SPARE)
    eventually(lambda: stack.far.ss()[SPARE, 0]["recv_q"])
    listener.close()
    with failing_with("ECONNRESET"):
        client.recv(1)


def forget(stack, then):
    stack.router.sysctl("netfilter/nf_conntrack_tcp_loose", 0)
    stack.router.firewall("input", f"tcp dport {REDIS} {then}")
    cache = ping(stack)
    time.sleep(1.1)
    yield
    stack.router.run("conntrack", "-D", "-p", "tcp", "--orig-port-src", str(cache.port))
    cache.sendall(b"PING\r\n")


@incident("peer_reset", "forgot the connection")
def a_nat_forgets_an_idle_connection_and_resets_it(stack):
    yield from forget(stack, "accept")


@incident("firewall_drop", "its traffic")
def a_nat_forgets_an_idle_connection_and_drops_it(stack):
    yield from forget(stack, "drop")


@incident("tuple_in_use", "CLOSE_WAIT")
def a_syn_meets_a_socket_in_close_wait(stack):
    stack.sibling.namespace.sysctl("ipv4/tcp_max_tw_buckets", 0)
    listener = stack.server.listen(CONTAINER[4], SPARE)

    def connect():
        connection = stack.sibling.socket()
        connection.bind((SIBLING[4], 20000))
        connection.connect((CONTAINER[4], SPARE))
        return connection

    first, _leaked = connect(), listener.take()
    close_alone(first)
    yield
    connect()


@incident("ports_exhausted", "CLOSE_WAIT")
def a_client_never_closes_and_runs_out_of_ports(stack):
    stack.router.sysctl("ipv4/ip_local_port_range", "40000 40007")
    listener = stack.server.listen(CONTAINER[4], SPARE)
    for _ in range(8):
        stack.daemon.connect(CONTAINER[4], SPARE)
        close_alone(listener.take())
    yield
    with failing_with("EADDRNOTAVAIL"):
        stack.daemon.connect(CONTAINER[4], SPARE)


@incident("firewall_drop", "had to retry")
def the_first_bare_ack_is_dropped(stack):
    rule = f"tcp dport {SPARE} tcp flags == ack numgen inc mod 1000 == 0 drop"
    stack.far.firewall("input", rule)
    yield
    spare_pair(stack)


@incident("accept_queue_full", "server", "client")
def a_queue_overflows(stack):
    stack.server.listen(CONTAINER[4], SPARE, backlog=0)
    stack.client.connect(HOST, SPARE)
    yield
    with pytest.raises(TimeoutError):
        stack.client.connect(HOST, SPARE, (), 0.5)


# On an open connection.


@incident("firewall_drop", "meta l4proto tcp drop", "haproxy")
def a_server_starts_to_drop_everything(stack):
    cache = ping(stack)
    yield
    stack.far.firewall("input", "meta l4proto tcp drop")
    cache.sendall(b"PING\r\n")


@incident("zero_window", "client", "is not reading")
def a_client_stops_reading(stack):
    yield
    request(stack, "/large", [traffic.SMALL_BUFFER])


@incident("zero_window", "is not reading")
def a_shut_window_ends_by_the_user_timeout(stack):
    _, server = spare_pair(stack, [traffic.SMALL_BUFFER])
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1500)
    yield
    stack.server.call(traffic.write_until_timed_out, server)


@incident("mtu_black_hole")
def a_link_is_narrow_and_says_nothing(stack):
    stack.router.ip("link set wan0 mtu 1400")
    stack.router.firewall("output", "icmp type destination-unreachable drop")
    client, server = spare_pair(stack)
    ask(client, server)
    yield
    server.send(bytes(3500))


@incident("packet_loss", "%")
def every_second_packet_of_a_download_is_lost(stack):
    traffic.one_packet_at_a_time(stack.far, "eth0")
    stack.near.firewall("input", "meta length > 1000 numgen inc mod 2 0 drop")
    client, server = spare_pair(stack)
    ask(client, server)
    yield
    traffic.transfer(server, client, 40_000)
    server.close()
    traffic.close_at_the_end(client)


@incident("process_died", "SIGKILL", "nginx")
def a_worker_is_killed_during_a_request(stack):
    yield
    assert b" 502 " in request(stack, "/killed").recv(100)


@incident("process_died", "SIGKILL")
def a_server_is_killed_and_its_clients_try_again(stack):
    """The OOM killer needs a guest: see test_deaths.py."""
    client, server = spare_pair(stack)
    yield
    ask(client, server)
    stack.server.kill()
    traffic.close_at_the_end(client)
    for _ in range(5):
        is_refused(stack, SPARE)


@incident("unanswered", "nginx", "closed")
def an_upstream_closes(stack):
    yield
    assert b" 502 " in request(stack, "/closes").recv(100)


@incident("unanswered", "nginx", "gave up")
def an_upstream_hangs(stack):
    yield
    assert b" 504 " in request(stack, "/hangs").recv(100)


@incident("close_wait", "40 connections")
def a_server_has_leaked_sockets(stack):
    listener = stack.server.listen(CONTAINER[4], SPARE)
    for _ in range(40):
        client, server = stack.client.connect(HOST, SPARE), listener.take()
        ask(client, server)
        client.close()
    yield


@incident("data_after_close", f":{REDIS}")
def a_pool_writes_to_a_connection_that_the_server_has_closed(stack):
    cache = stack.client.connect(HOST, REDIS)
    cache.sendall(b"PING\r\n")
    assert (cache.recv(100), cache.recv(100)) == (b"+PONG\r\n", b"")
    yield
    cache.sendall(b"PING\r\n")


@pytest.mark.parametrize("name", INCIDENTS)
def test_its_cause_is_the_first_finding(name, stack, program):
    set_off, cause, words = INCIDENTS[name]
    stack.client.call(fall_back)
    steps = set_off(stack)
    next(steps)
    why = program.json("why", scope=stack.scope)
    next(steps, None)
    rows = [json.loads(line) for line in why.wait(status=3).splitlines()]
    said = ["{cause}: {summary}; {detail}; {advice}".format_map(row) for row in rows]
    print(*said, sep="\n")
    assert rows[0]["cause"] == cause
    assert [word for word in words if word not in said[0]] == []
