"""The shipped dashboard and alerts, on a real Prometheus that scrapes real tracers."""

import json
import re
import time
from contextlib import closing

import pytest

from cmtrace.host import cgroups
from tests.live import loads
from tests.live.actors import PATIENCE_S
from tests.live.containers import CONTAINER, POD, Cgroups
from tests.live.prometheus import DEPLOY, Prometheus, get, serve, sums
from tests.live.stack import live_a_day
from tests.live.traffic import SMALL_BUFFER, write_until_timed_out
from tests.live.world import CLIENT, PORT, SERVER, eventually, failing_with
from tests.program import hiding

pytestmark = pytest.mark.native

DASHBOARD = json.loads((DEPLOY / "dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
VARIABLES = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
#: What Grafana puts in a query, with "All" chosen.
VALUES = {"__range": "1h", "__interval": "1m", "__rate_interval": "1m"}
VALUES |= {each["name"]: each["allValue"] for each in VARIABLES}
NEAR, FAR = "127.0.0.1:9747", "127.0.0.1:9748"
ON_A_NODE, AS_A_UNIT = "pod_namespace,pod,container_name,comm,raddr", "unit,comm,raddr"
POD_CGROUP = f"kubepods-pod{POD.replace('-', '_')}.slice/cri-containerd-{CONTAINER}.scope"
KUBELET = hiding(
    "mount -t tmpfs none /var/log && mkdir /var/log/containers && "
    f"touch /var/log/containers/web-7d4b9_shop_nginx-{CONTAINER}.log"
)


def filled(query, **chosen):
    return re.sub(r"\$([a-z_]+)", lambda found: (VALUES | chosen)[found[1]], query)


def has_data(prometheus, target):
    """Without the zero that a panel shows for no data, which would pass for any query."""
    query, now = filled(target["expr"]).removesuffix("or vector(0)"), time.time()
    if target.get("instant"):
        return bool(prometheus.ask("query", query=query)["result"])
    rows = prometheus.ask("query_range", query=query, start=now - 60, end=now, step=1)["result"]
    return any(value != "NaN" for row in rows for _, value in row["values"])


def options_of(prometheus, variable):
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    return set(prometheus.ask(f"label/{label}/values", **{"match[]": filled(series)}))


@pytest.fixture
def tree(net):
    made = Cgroups(cgroups.Tree().point)
    yield made
    net.kill_actors()
    made.remove()


def provoke(net):
    net.client.call(loads.knock, SERVER[4], [81] * 7)
    _, sender = net.pair(options=[SMALL_BUFFER])
    net.server.call(write_until_timed_out, sender)
    net.server.listen(SERVER[4], 82, backlog=1)
    for _ in range(3):
        net.client.start_connect(SERVER[4], 82)
    eventually(lambda: net.far.counter("TcpExtListenOverflows"))
    net.near.sysctl("ipv4/ip_local_port_range", "20000 20000")
    net.client.connect(SERVER[4], PORT)
    with failing_with("EADDRNOTAVAIL"):
        net.client.connect(SERVER[4], PORT)
    net.near.sysctl("ipv4/ip_local_port_range", "32768 60999")


def test_every_query_returns_data_from_two_tracers(net, tree, program, tmp_path):
    tree.put(net.client, POD_CGROUP)
    tree.put(net.server, "system.slice/postgresql.service")
    # As on Kubernetes, where a target has the labels of the tracer's own pod.
    own_pod = {"namespace": "monitoring", "pod": "cmtrace-x2k9q"}
    with closing(Prometheus(net.near, tmp_path, [9747, 9748], own_pod)) as prometheus:
        common = ["--stall", "200ms", "--hooks", "syscall"]
        serve(net, program, 9747, net.near, "--by", ON_A_NODE, *common, prefix=KUBELET)
        far = serve(net, program, 9748, net.far, "--by", AS_A_UNIT, *common)
        provoke(net)
        net.actor(net.near, "in-no-pod").call(loads.knock, SERVER[4], [84])

        def shown(title, *by, **chosen):
            return prometheus.query(filled(PANELS[title]["targets"][0]["expr"], **chosen), *by)

        eventually(lambda: len(shown("Stalled connections", "cause")) == 2, "the stalls")
        targets = [(title, each) for title, panel in PANELS.items() for each in panel["targets"]]
        deadline = time.monotonic() + PATIENCE_S
        while empty := [title for title, each in targets if not has_data(prometheus, each)]:
            assert time.monotonic() < deadline, empty
            if empty == ["Tracers down"]:
                break
            loads.exchange(net, SERVER[4], 83, 5).close()  # a rate needs a count that grows

        assert [*map(bool, (options_of(prometheus, each) for each in VARIABLES))] == [True] * 3
        assert options_of(prometheus, VARIABLES[0]) == {NEAR, FAR}
        refused = {"port": "81", "cause": "no_listener"}
        assert shown(
            "Who",
            "instance",
            "pod_namespace",
            "pod",
            "container_name",
            "comm",
            instance=NEAR,
            **refused,
        ) == {(NEAR, "shop", "web-7d4b9", "nginx", "client"): 7}
        assert shown("Who", "unit", "comm", cause="zero_window") == {
            ("postgresql.service", "server"): 1
        }
        assert shown("Towards what", "event", "raddr", **refused) == {
            ("connect", SERVER[4]): 7,
            ("reject", CLIENT[4]): 7,
        }
        assert shown("Why", "meaning", instance=FAR, **refused) == {
            ("cmtrace explain no_listener",): 7
        }
        assert shown("What to run", "command", instance=FAR, **refused) == {
            ("sudo cmtrace why --port 81",): 7
        }
        assert shown("Who", "pod", "comm", instance=NEAR, port="84") == {(None, "in-no-pod"): 1}
        assert shown("Problems", **refused) == {(): 14}
        assert shown("Fullest accept queue") == {(): 1}

        firing = {("PortsExhausted", NEAR), ("ListenQueueOverflow", FAR)}
        alerts = 'ALERTS{alertstate="firing"}'
        eventually(lambda: prometheus.query(alerts, "alertname", "instance").keys() == firing)
        far.stop()
        eventually(lambda: shown("Tracers down") == {(): 1}, "the tracer to be missed")
        eventually(
            lambda: prometheus.query('ALERTS{alertname="TracerDown"}', "instance") == {(FAR,): 1}
        )


def test_healthy_traffic_brings_no_alert_even_to_pending(stack, program, tmp_path):
    """It has health checks that reset, fallbacks from IPv6, idle pools and long polls."""
    near = stack.near
    arguments = ["serve", "--by", AS_A_UNIT, "--exclude-port", "9090,9747"]
    near.inside(lambda: program.start(*arguments, scope=stack.scope))
    with closing(Prometheus(near, tmp_path, [9747])) as prometheus:
        stack.client.begin(live_a_day, 6)
        stack.client.result(timeout=150)
        failed = 'sum(rate(cmtrace_events_total{outcome="failed"}[1m])) > 0.1'
        eventually(lambda: prometheus.query(failed), "harmless failures")
        (began,) = prometheus.query("vector(time())").values()
        evaluated = f"max(timestamp(up)) > {began} + 1.5"
        eventually(lambda: prometheus.query(evaluated), "the last counts")
        rules = prometheus.ask("rules")["groups"][0]["rules"]
        assert {rule["health"] for rule in rules} == {"ok"}
        assert prometheus.query("last_over_time(ALERTS[1h])", "alertname") == {}
        page = get(near, 9747)
    assert sums(page, "cmtrace_problems_total", "cause") == {}
    served = sums(page, "cmtrace_connections_total", "comm", role="server")
    assert {("nginx",), ("haproxy",), ("postgres",), ("redis-server",)} <= served.keys()
