"""`serve`, scraped by a real Prometheus. Everything listens inside the test's namespace."""

import http.client
import re
import resource
import signal
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.live import loads
from tests.live.actors import connect
from tests.live.prometheus import Prometheus, get, serve
from tests.live.world import NO_LINGER, PORT, SERVER, eventually
from tests.program import cmtrace
from tests.unit.released import describe, each_release

pytestmark = pytest.mark.native

UNIT = Path(__file__).parents[2] / "deploy/cmtrace.service"


def test_prometheus_sums_two_tracers_by_cause(net, program, tmp_path):
    serve(net, program, 9747, net.near)
    serve(net, program, 9748, net.far)
    loads.exchange(net, SERVER[4], PORT, 11)
    net.client.call(loads.knock, SERVER[4], [81] * 7)
    net.server.call(loads.knock, "127.0.0.1", [82] * 5)
    net.far.firewall("input", "tcp dport 83 reject with tcp reset")
    net.client.call(loads.knock, SERVER[4], [83] * 3)

    query = 'sum by (cause) (cmtrace_events_total{event="connect"})'
    totals = {(None,): 11, ("no_listener",): 12, ("firewall_reject",): 3}
    with closing(Prometheus(net.near, tmp_path, [9747, 9748])) as prometheus:
        eventually(lambda: prometheus.query(query, "cause") == totals)
    page = get(net.near, 9747)
    assert 'cmtrace_handshake_seconds_count{port="5432",proto="tcp"} 11.0' in page
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)


def test_a_scan_cannot_grow_the_labels_with_the_units_capabilities(net, program):
    names = re.search("AmbientCapabilities=(.*)", UNIT.read_text())[1].lower().split()
    prefix = ["setpriv", "--bounding-set=-all" + "".join(f",+{name[4:]}" for name in names)]
    tracer = serve(net, program, 9747, net.near, "--max-ports", "4", prefix=prefix)
    net.client.call(loads.knock, SERVER[4], range(100, 311))
    loads.exchange(net, SERVER[4], PORT, 3)

    def connects():
        series = r'cmtrace_events_total{.*event="connect".*port="(\w+)".*} (\d+)'
        found = {port: int(count) for port, count in re.findall(series, get(net.near, 9747))}
        return found if sum(found.values()) == 211 + 3 else None

    counts = eventually(connects)
    assert len(counts) <= 5 and counts[str(PORT)] == 3 and counts["other"] >= 209
    assert "syscall" not in tracer.err.read_text()
    again = net.near.inside(lambda: cmtrace("serve", *program.scope, status=1))
    assert "127.0.0.1:9747 (Address already in use)" in again.stderr


def scrape_past_idle_clients(count):
    """Every third resets in mid-request."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (count + 100,) * 2)
    with ExitStack() as idle:
        for number in range(count):
            client = idle.enter_context(connect("127.0.0.1", 9747, [NO_LINGER]))
            if number % 3 == 0:
                client.sendall(b"GET /metr")
                client.close()
        scrape = http.client.HTTPConnection("127.0.0.1", 9747)
        scrape.request("GET", "/metrics")
        return scrape.getresponse().read().decode()


def test_idle_clients_take_no_threads_and_not_the_last_descriptors(net, program):
    unlimited = serve(net, program, 9748, net.near)
    held = [str(link.readlink()) for link in Path(f"/proc/{unlimited.pid}/fd").iterdir()]
    # libbpf copies each map's descriptor as it loads.
    limit = len(held) + held.count("anon_inode:bpf-map") + 10
    tracer = serve(net, program, 9747, net.near, prefix=["prlimit", f"--nofile={limit}"])
    said = tracer.err.read_text()
    page = net.client.call(scrape_past_idle_clients, 1000)
    assert int(re.search(r"^process_open_fds (\d+)", page, re.MULTILINE)[1]) < limit - 20
    assert len(list(Path(f"/proc/{tracer.pid}/task").iterdir())) <= 4
    assert tracer.err.read_text() == said
    net.client.connect("127.0.0.1", 9747).sendall(b"GET /metr")
    tracer.stop(signal.SIGTERM)


def test_any_address_takes_both_versions_and_port_0_takes_a_free_one(net, program):
    tracer = net.near.inside(lambda: program.start("serve", "--listen", "[::]:0"))
    port = int(re.search(r"serving http://\[::\]:(\d+)/metrics", tracer.err.read_text())[1])
    assert "cmtrace_info" in get(net.near, port)
    net.client.connect("::1", port)


@each_release
def test_the_released_metrics_keep_their_types_labels_and_buckets(net, release):
    now = net.near.inside(describe.metrics)
    assert {name: now.get(name) for name in release["metrics"]} == release["metrics"]


def test_a_scan_takes_nothing_from_a_labelled_service(net, program):
    def connects():
        pattern = r'^cmtrace_events_total{.*"connect",outcome="(\w+)",port="(\w+)".* (\S+)$'
        found = re.findall(pattern, get(net.near, 9747), re.MULTILINE)
        return {(outcome, port): float(count) for outcome, port, count in found}

    tracer = serve(net, program, 9747, net.near, "--hooks", "syscall", "--max-ports", "4")
    net.client.call(loads.churn, PORT, 1)
    eventually(connects)
    tracer.freeze()  # so that all of the scan falls in one turn of the table
    net.client.call(loads.knock, "127.0.0.1", range(10_000, 30_000))
    net.client.call(loads.churn, PORT, 1000)
    net.client.call(loads.knock, "127.0.0.1", [PORT] * 7)
    tracer.thaw()
    eventually(lambda: sum(connects().values()) == 21_008)
    assert connects() == {
        ("ok", str(PORT)): 1001,
        ("failed", str(PORT)): 7,
        ("failed", "10000"): 1,
        ("failed", "other"): 19_999,
    }
