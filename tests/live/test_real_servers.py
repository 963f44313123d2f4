"""Behind real servers: each failed request is one event, and healthy traffic gives none."""

import http.client
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import cmtrace
from tests.live.servers import HTTP_PORT, Nginx, Upstream
from tests.live.stack import HEALTHY_S, POOLED, UPSTREAM, live_a_day
from tests.live.world import SERVER, eventually

pytestmark = pytest.mark.native


def get(path):
    connection = http.client.HTTPConnection("127.0.0.1", HTTP_PORT)
    connection.request("GET", path, headers={"User-Agent": "a test of nginx's upstreams"})
    with connection.getresponse() as answer:
        answer.read()
    connection.close()
    return answer.status


def get_each(paths):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(get, paths))


# A starved upstream answers slowly, and a hang just after a slow answer goes unseen: docs/open.md.
WITH_IDLE_CORES = pytest.param(True, id="pooled", marks=pytest.mark.after_guests)


@pytest.mark.parametrize("pooled", [pytest.param(False, id="unpooled"), WITH_IDLE_CORES])
def test_each_502_and_504_is_one_event(net, program, tmp_path, pooled):
    log = tmp_path / "access.log"
    configuration = f"""
        log_format brief '$status $uri'; access_log {log} brief; error_log /dev/null;
        upstream app {{ server {SERVER[4]}:{UPSTREAM}; {"keepalive 4;" * pooled} }}
        server {{ listen {HTTP_PORT}; location / {{ proxy_pass http://app;
            proxy_read_timeout 1s; proxy_next_upstream off; {POOLED * pooled} }} }}"""
    paths = ["/ok"] * 100 + ["/closes"] * 12 + ["/killed"] * 9 + ["/hangs"] * 7
    random.Random(1).shuffle(paths)
    with Upstream(net.far, UPSTREAM), Nginx(net.near, tmp_path, http=configuration):
        tracer = program.json("--problems")
        statuses = net.client.call(get_each, paths)
        eventually(lambda: len(log.read_text().splitlines()) == len(paths))
        eventually(
            lambda: not net.near.run("ss", "-Htn", "state", "fin-wait-1", "state", "last-ack")
        )
        rows = tracer.rows()

    logged = Counter(log.read_text().splitlines())
    assert logged == {"200 /ok": 100, "502 /closes": 12, "502 /killed": 9, "504 /hangs": 7}
    assert Counter(statuses) == {200: 100, 502: 21, 504: 7}
    told = Counter(
        (r["comm"] == "nginx", r["cause"], r["closed_by"], r["peer_cause"]) for r in rows
    )
    assert told == {
        (True, "unanswered", "remote", None): logged["502 /closes"],
        (True, "unanswered", "remote", "process_died"): logged["502 /killed"],
        (True, "unanswered", "local", None): logged["504 /hangs"],
        (False, "process_died", "local", None): logged["502 /killed"],
    }


def test_a_healthy_stack_needs_nobody(stack, program, tmp_path):
    incidents = tmp_path / "incidents.jsonl"
    tracer = program.json(scope=stack.scope)
    why = program.start("why", "--duration", "1h", scope=stack.scope)
    recorder = program.start("record", "--trigger", "problem", "-o", incidents, scope=stack.scope)
    stack.client.begin(live_a_day, HEALTHY_S)
    runs = stack.client.result(timeout=HEALTHY_S + 150)
    rows = tracer.rows()
    closes = Counter(row["comm"] for row in rows if row["event"] == "close")
    failures = Counter((row["cause"], row["harmless"]) for row in rows if not row["ok"])
    print(runs, closes, failures, len(rows), sep="\n")
    assert all(closes[comm] > 10 for comm in ("nginx", "haproxy", "postgres", "redis-server"))
    assert [row for row in rows if (row["cause"] or not row["ok"]) and not row["harmless"]] == []
    assert failures["no_listener", "fallback"] == 4 * runs["fall_back"]
    assert failures["linger_abort", "deliberate_reset"] > 10

    said = why.stop()
    print(said)
    assert said.startswith("No problem") and "harmless" in said and "haproxy" in said
    recorder.stop()
    assert list(cmtrace.read(incidents)) == []
