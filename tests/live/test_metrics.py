"""`serve --by` and the gauges, against the kernel's own counters and `ss`."""

import socket
import subprocess
from collections import Counter
from ipaddress import ip_address

import pytest

from tests.live import loads
from tests.live.actors import listen
from tests.live.prometheus import get, samples, serve, sums
from tests.live.traffic import SMALL_BUFFER, read, write_until_timed_out
from tests.live.world import PORT, SERVER, eventually

pytestmark = pytest.mark.native

PROBLEMS, CONNECTIONS = "cmtrace_problems_total", "cmtrace_connections_total"
TWO_CAPABILITIES = ["setpriv", "--bounding-set=-all,+bpf,+perfmon"]


def visit(port, first, count=1, listening=True):
    """One connect from each of so many addresses of the loopback network."""
    with listen("127.0.0.1", port if listening else 0) as listener:
        for number in range(count):
            with socket.socket() as client:
                client.bind((str(ip_address(first) + number), 0))
                assert (client.connect_ex(("127.0.0.1", port)) == 0) == listening
                if listening:
                    listener.accept()[0].close()


def test_neither_a_flood_nor_a_scan_crowds_out_the_real_series(net, program):
    options = ["--by", "comm,raddr", "--max-series", "60", "--max-ports", "10"]
    tracer = serve(net, program, 9747, net.near, *options, "--hooks", "syscall")
    scanner, late = net.actor(net.near, "scanner"), net.actor(net.near, b'a"\\\n\xff\x1b}')
    net.client.call(visit, PORT, "127.0.0.9")
    eventually(lambda: sums(get(net.near, 9747), CONNECTIONS, "raddr", role="server"))

    tracer.freeze()  # so that all falls in one turn of the kernel's tables
    net.client.call(visit, PORT, "127.1.0.1", 3000)
    net.client.call(visit, PORT, "127.2.0.1", 3000, False)
    scanner.call(loads.knock, "127.0.0.1", range(10_000, 13_000))
    for _ in range(4):
        net.client.call(visit, PORT, "127.0.0.9")
    late.call(loads.knock, "127.0.0.7", [PORT] * 3)
    tracer.thaw()
    refused = net.near.counter("TcpAttemptFails")
    assert refused == 6003
    totals = {("connect",): refused, ("reject",): refused}
    eventually(lambda: sums(get(net.near, 9747), PROBLEMS, "event") == totals)
    by_role = {("client",): 3005, ("server",): 3005}
    eventually(lambda: sums(get(net.near, 9747), CONNECTIONS, "role") == by_role)

    page = get(net.near, 9747)
    assert len(samples(page, PROBLEMS)) <= 60 and len(samples(page, CONNECTIONS)) <= 60
    clients = sums(page, CONNECTIONS, "comm", "raddr", role="server")
    assert clients["client", "127.0.0.9"] == 5 and clients["client", "other"] > 2900
    assert sums(page, PROBLEMS, "comm", "raddr", event="connect") == {
        ("client", "127.0.0.1"): 3000,
        ("scanner", "127.0.0.1"): 3000,
        ('a"\\\\n\\xff\\x1b}', "127.0.0.7"): 3,
    }
    assert sums(page, "cmtrace_handshake_seconds_count", "port") == {(str(PORT),): 3005}
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)


def test_idle_series_expire_and_free_their_room(net, program):
    serve(net, program, 9747, net.near, "--by", "raddr", "--max-series", "6", "--expire", "1s")

    def clients():
        return sums(get(net.near, 9747), CONNECTIONS, "raddr", role="server")

    net.client.call(visit, PORT, "127.1.0.1", 50)
    assert ("other",) in eventually(clients)
    eventually(lambda: not clients())
    eventually(lambda: net.client.call(visit, PORT, "127.0.0.9") or ("127.0.0.9",) in clients())
    assert sums(get(net.near, 9747), "cmtrace_events_total", "event")["accept",] > 50


def test_the_gauges_agree_with_ss(net, program):
    """Most of the sockets are older than the tracer."""
    reader, sender = net.pair(options=[SMALL_BUFFER])
    for _ in range(4):
        _, server = net.client.connect(SERVER[4], PORT), net.listener.take()
    server.shutdown(socket.SHUT_WR)
    eventually(lambda: "FIN-WAIT-2" in [each["state"] for each in net.far.ss().values()])
    slow = net.server.listen(SERVER[4], 81, backlog=8)
    random_port = net.server.listen(SERVER[4], 0).port
    net.client.connect(SERVER[4], random_port)
    serve(net, program, 9747, net.far, "--stall", "200ms", "--by", "comm,raddr")
    for _ in range(6):
        net.client.connect(SERVER[4], 81)
    written = net.server.call(write_until_timed_out, sender)

    def gauge(name, *by):
        return sums(get(net.near, 9747), f"cmtrace_{name}", *by)

    sockets, states = net.far.ss(), {"ESTAB": "ESTABLISHED", "FIN-WAIT-2": "FIN_WAIT2"}
    connected = Counter(
        (states[each["state"]], "other" if port == random_port else str(port))
        for (port, peer), each in sockets.items()
        if peer
    )
    assert connected.total() == 12 and len(connected) == 4
    eventually(lambda: gauge("open_connections", "state", "port") == connected)
    stalled = {("zero_window", str(PORT)): 1}
    eventually(lambda: gauge("stalled_connections", "cause", "port") == stalled)
    assert (sockets[81, 0]["recv_q"], sockets[81, 0]["send_q"]) == (6, 8)
    queues = {("81",): 6 / 8, (str(PORT),): 0, ("other",): 1 / 128}
    eventually(lambda: gauge("accept_queue_ratio", "port") == queues)

    net.client.call(read, reader, written)
    slow.close()
    eventually(lambda: not gauge("stalled_connections"))
    eventually(lambda: ("81",) not in gauge("accept_queue_ratio", "port"))


def test_with_two_capabilities_a_queue_that_cannot_be_read_is_left_out(net, program):
    command = ["serve", "--by", "unit,comm,raddr", "--exclude-port", "9747"]
    tracer = net.near.inside(lambda: program.start(*command, prefix=TWO_CAPABILITIES))
    assert "queues in other namespaces" in tracer.err.read_text()
    net.server.listen(SERVER[4], 81, backlog=4)
    net.client.listen("127.0.0.1", 82, backlog=4)
    net.client.connect(SERVER[4], 81)
    net.client.connect("127.0.0.1", 82)

    def gauge(name):
        return sums(get(net.near, 9747), f"cmtrace_{name}", "port")

    eventually(lambda: gauge("open_connections") == {("81",): 2, ("82",): 2})
    eventually(lambda: gauge("accept_queue_ratio") == {("82",): 1 / 4})

    def connects():
        return sums(get(net.near, 9747), CONNECTIONS, "comm", "raddr", role="client")

    eventually(lambda: connects() == {("client", SERVER[4]): 1, ("client", "127.0.0.1"): 1})


def test_leaving_out_ipv6_keeps_what_is_not_counted_by_its_address(net, program):
    options = ["--by", "raddr", "--max-series", "8", "--exclude-addr", "::/0"]
    serve(net, program, 9747, net.near, *options)
    net.client.call(loads.knock, "::1", [81])
    net.client.call(visit, PORT, "127.1.0.1", 20)
    counts = {("listen",): 1, ("connect",): 20, ("accept",): 20, ("close",): 41}
    eventually(lambda: sums(get(net.near, 9747), "cmtrace_events_total", "event") == counts)
    assert sums(get(net.near, 9747), "cmtrace_handshake_seconds_count", "port") == {
        (f"{PORT}",): 20
    }
