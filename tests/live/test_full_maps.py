"""A full map costs whole connections, which are counted, and what is hidden takes no room."""

import re
import resource
import socket
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import cmtrace
from tests.live import actors, loads
from tests.live.world import BEYOND, PORT, SERVER, drained, eventually

pytestmark = pytest.mark.native
CLOSED, SLOW = 81, 82
NONBLOCKING = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
_kept = []


def hold_open(count):
    """Loopback connections, which stay until the actor ends."""
    listener = actors.listen("127.0.0.1", 0)
    for _ in range(count):
        _kept.extend([actors.connect(*listener.getsockname()), actors.take(listener)])


def listen_on(ports):
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(ports) + 1000,) * 2)
    _kept.extend(actors.listen("127.0.0.1", port, 0) for port in ports)


def refusals(tracer):
    said = tracer.err.read_text().replace(",", "")
    return sum(map(int, re.findall(r"a map was full (\d+) time", said)))


def test_an_attempt_that_found_no_room_is_not_taken_up_half_way(net, program, variant):
    # The first SYN is dropped, and the next is refused.
    net.far.firewall("input", f"tcp dport {SLOW} numgen inc mod 2 0 drop")
    tracer = program.json("--max-connections", "4", "--hooks", variant, "--rport", SLOW)
    fillers = [net.client.socket(socket.AF_INET, NONBLOCKING) for _ in range(4)]
    for each in fillers:
        each.connect_ex(("192.0.2.99", SLOW))
    late = net.actor(net.near, "late")
    late.begin(loads.knock, SERVER[4], [SLOW])
    eventually(lambda: net.near.counter("TcpActiveOpens") == 5)
    for each in fillers:
        each.close()
    assert late.result() == 1
    assert [row["raddr"] for row in tracer.rows()] == ["192.0.2.99"] * 4
    assert refusals(tracer) == 1 and "raise --max-connections" in tracer.err.read_text()


def mixed(rounds):
    """Gives how many attempts went to each port."""
    made = Counter()
    with actors.listen("127.0.0.1", PORT) as listener:
        for turn in range(rounds):
            with ExitStack() as ends:
                for _ in range(turn % 9):
                    ends.enter_context(actors.connect("127.0.0.1", PORT))
                    ends.enter_context(actors.take(listener))
                    made[PORT] += 1
                for address, port in (("127.0.0.1", CLOSED), (BEYOND[4], SLOW)):
                    with suppress(OSError):
                        actors.connect(address, port)
                    made[port] += 1
    return made


@pytest.mark.needs("syscall")
def test_under_mixed_load_each_end_is_shown_once_or_counted(net, program, variant):
    tracer = program.json("--max-connections", "12", "--hooks", variant)
    for each in (net.client, net.server):
        each.begin(mixed, 301)
    made = sum((each.result() for each in (net.client, net.server)), Counter())
    rows = [row for row in tracer.rows() if row["event"] in ("connect", "accept")]
    assert len(rows) + refusals(tracer) == made.total() + made[PORT] > len(rows)
    assert len({row["conn"] for row in rows}) == len(rows)
    causes = {PORT: None, CLOSED: "no_listener", SLOW: "no_route"}
    assert all(row["cause"] == causes[row["port"]] and row["pid"] for row in rows)


def test_what_the_filters_hide_takes_no_room(net, program, variant):
    options = ["--max-connections", "12", "--hooks", variant, "--comm", "client"]
    tracer = program.json(*options, "--events", "connect")
    stranger = net.actor(net.near, "stranger")
    stranger.call(listen_on, range(6000, 6100))
    stranger.call(hold_open, 50)
    net.client.call(hold_open, 3)
    assert len(tracer.rows()) == 3 and not refusals(tracer)


def test_ten_thousand_listeners_are_all_seen_and_an_overflow_among_them(net, variant):
    ports = range(10_000, 20_000)
    with cmtrace.trace(netns=net.near.inode, hooks=variant, events="listen,reject") as tracer:
        for half in (ports[::2], ports[1::2]):
            net.actor(net.near, "many").call(listen_on, half)
        net.client.connect("127.0.0.1", ports[77])
        with pytest.raises(TimeoutError):
            net.client.connect("127.0.0.1", ports[77], timeout=0.2)
        queues = {each.port: each for each in tracer.source.backlogs()}
        events = drained(tracer)
        assert tracer.source.health().untracked == 0
    overflows = net.near.counter("TcpExtListenOverflows")
    assert sorted(queues) == list(ports) == sorted(e.port for e in events if e.event == "listen")
    assert [(q.port, q.depth, q.drops) for q in queues.values() if q.depth] == [
        (ports[77], 1, overflows)
    ]
    assert [(e.port, e.count) for e in events if not e.ok] == [(ports[77], overflows)]


def test_a_full_queue_is_found_at_the_next_sweep_among_many_namespaces(variant):
    with ExitStack() as stack:
        namespaces = [actors.Namespace() for _ in range(24)]
        hosts = [actors.Actor(each, "host") for each in namespaces]
        for host in hosts:
            stack.callback(host.namespace.close)
            stack.callback(host.kill)
            host.listen("0.0.0.0", PORT, 0)
        inodes = [each.inode for each in namespaces]
        live = stack.enter_context(cmtrace.trace(netns=inodes, hooks=variant)).source
        for host in hosts[::11]:
            host.namespace.ip("link set lo up")
            host.connect("127.0.0.1", PORT)
            with pytest.raises(TimeoutError):
                host.connect("127.0.0.1", PORT, timeout=0.05)
        live.collect()
        found = [e.netns for batch in live.pending() for e in batch.events if e.event == "reject"]
        assert sorted(found) == sorted(inodes[::11])


def test_a_scan_takes_no_row_from_a_service_that_works(net, program):
    tracer = program.json("summary", "--by", "event,port", "--events", "connect,reject")
    tracer.freeze()
    assert net.client.call(loads.knock, SERVER[4], range(10_000, 30_000)) == 20_000
    net.client.call(loads.churn, PORT, 211)
    rows = tracer.rows()
    assert [row["count"] for row in rows if row.get("port") == PORT] == [211]
    assert rows[-1]["other"] and sum(row["count"] for row in rows) == 40_211


def listen_under_many_names(ports):
    for port in ports:
        Path("/proc/self/comm").write_text(f"server{port}")
        _kept.append(actors.listen(SERVER[4], port))


def test_rejects_that_find_no_fold_are_shown_one_by_one(net, program):
    ports = range(10_000, 11_500)
    net.far.firewall("input", "meta l4proto tcp reject with tcp reset")
    tracer = program.json("--events", "reject")
    tracer.freeze()
    for half in (ports[::2], ports[1::2]):
        net.actor(net.far, "server").call(listen_under_many_names, half)
    assert net.client.call(loads.knock, SERVER[4], ports) == len(ports)
    assert [row["comm"] for row in tracer.rows()] == [f"server{port}" for port in ports]
