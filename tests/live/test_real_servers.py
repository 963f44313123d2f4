"""Behind real servers: each failed request is one event, and healthy traffic gives none."""

import http.client
import os
import random
import socket
import ssl
import subprocess
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.live import servers
from tests.live.servers import HTTP_PORT, Nginx, Upstream, postgres_program
from tests.live.world import SERVER, eventually

pytestmark = pytest.mark.native
UPSTREAM, NGINX_TLS, HAPROXY, POSTGRES, REDIS = 3000, 8443, 9443, 5432, 6379
#: haproxy passes these on to PostgreSQL and to redis.
VIA_HAPROXY = {POSTGRES: 15432, REDIS: 16379}
#: For a long run, as in docs/performance.md.
HEALTHY_S = int(os.getenv("HEALTHY_S", 10))
IDLE_S = 2
OF_OPEN_CONNECTIONS = {"process_died", "unanswered", "zero_window", "not_reading", "no_ack"}
OF_OPEN_CONNECTIONS |= {"mtu_black_hole", "packet_loss", "close_wait"}
POOLED = 'proxy_http_version 1.1; proxy_set_header Connection "";'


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


@pytest.mark.parametrize("pooled", [False, True], ids=["unpooled", "pooled"])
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


def start_stack(stack, namespace, folder):
    pem = servers.make_certificate(folder)
    proxy = f"location / {{ proxy_pass http://app; {POOLED} }}"
    nginx = f"""
        access_log off; keepalive_timeout {IDLE_S};
        upstream app {{ server 127.0.0.1:{UPSTREAM}; keepalive 8; keepalive_timeout {IDLE_S}; }}
        server {{ listen {HTTP_PORT}; listen {NGINX_TLS} ssl http2; ssl_protocols TLSv1.2 TLSv1.3;
            ssl_certificate {pem}; ssl_certificate_key {pem}; {proxy} }}"""
    haproxy = f"""
        defaults
            timeout connect 5s
            timeout client 60s
            timeout server 60s
            timeout http-keep-alive {IDLE_S}s
            default-server check inter 500ms
        listen postgres
            bind :{VIA_HAPROXY[POSTGRES]}
            option pgsql-check user shop
            server one 127.0.0.1:{POSTGRES}
        listen redis
            bind :{VIA_HAPROXY[REDIS]}
            option redis-check
            server one 127.0.0.1:{REDIS}
        listen web
            mode http
            bind :{HAPROXY} ssl crt {pem} alpn h2,http/1.1
            option httpchk GET /
            server plain 127.0.0.1:{HTTP_PORT}
            server tls 127.0.0.1:{NGINX_TLS} ssl verify none\n"""
    stack.enter_context(Upstream(namespace, UPSTREAM))
    stack.enter_context(Nginx(namespace, folder, workers=2, http=nginx))
    stack.enter_context(servers.Postgres(namespace, folder, POSTGRES, pem))
    stack.enter_context(servers.Redis(namespace, folder, REDIS, pem, IDLE_S))
    stack.enter_context(servers.Haproxy(namespace, folder, HAPROXY, haproxy))


def run(*argv):
    subprocess.run([*map(str, argv)], check=True, stdout=subprocess.DEVNULL)


def browse():
    for port in (NGINX_TLS, HAPROXY):
        url = f"https://{SERVER[4]}:{port}"
        for version in ("--http1.1", "--http2"):
            run("curl", "-skf", "--noproxy", "*", version, f"{url}/", f"{url}/large")
        tls = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
        urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(url).read()
    time.sleep(0.2)


def poll():
    run("curl", "-skf", "--noproxy", "*", f"https://{SERVER[4]}:{HAPROXY}/poll")


def keep_a_pool():
    """The servers close these, and the pool finds out only much later."""
    context = ssl._create_unverified_context()
    pool = [http.client.HTTPConnection(SERVER[4], HTTP_PORT) for _ in range(8)]
    pool += [
        http.client.HTTPSConnection(SERVER[4], p, context=context) for p in (NGINX_TLS, HAPROXY) * 4
    ]
    for connection in pool:
        connection.request("GET", "/")
        assert connection.getresponse().read()
    caches = [socket.create_connection((SERVER[4], p)) for p in (REDIS, VIA_HAPROXY[REDIS]) * 4]
    for cache in caches:
        cache.sendall(b"PING\r\n")
        assert cache.recv(100) == b"+PONG\r\n"
    time.sleep(min(HEALTHY_S - 2, 90))
    for connection in (*pool, *caches):
        connection.close()


def database(port, ssl_mode):
    return f"host={SERVER[4]} port={port} user=shop dbname=postgres sslmode={ssl_mode}"


def query():
    for port in (POSTGRES, VIA_HAPROXY[POSTGRES]):
        for ssl_mode in ("require", "disable"):
            rows = "select repeat('x', 1000) from generate_series(1, 2000)"
            run(postgres_program("psql"), "-Xc", rows, database(port, ssl_mode))
    time.sleep(0.2)


def query_slowly_and_rest():
    steps = ["-c", "select pg_sleep(4)", "-c", r"\! sleep 4"]
    run(postgres_program("psql"), "-X", *steps, database(POSTGRES, "require"))


def use_the_cache():
    for how in (["-p", REDIS + 1, "--tls", "--insecure"], ["-p", VIA_HAPROXY[REDIS]]):
        run("redis-benchmark", "-h", SERVER[4], *how, "-n", 500, "-c", 5, "-t", "set,get")
        run("redis-cli", "-h", SERVER[4], *how, "blpop", "nothing", 4)


HABITS = [browse, poll, keep_a_pool, query, query_slowly_and_rest, use_the_cache]


def live_a_day(seconds):
    """Gives how often each habit ran."""
    deadline = time.monotonic() + seconds

    def repeat(habit):
        times = 0
        while not times or time.monotonic() < deadline - 3:
            habit()
            times += 1
        return times

    with ThreadPoolExecutor(len(HABITS)) as pool:
        return dict(zip((each.__name__ for each in HABITS), pool.map(repeat, HABITS), strict=True))


def test_healthy_traffic_gives_no_stall_and_no_cause_of_an_open_connection(net, program, tmp_path):
    with ExitStack() as stack:
        start_stack(stack, net.far, tmp_path)
        tracer = program.json()
        net.client.begin(live_a_day, HEALTHY_S)
        runs = net.client.result(timeout=HEALTHY_S + 150)
        rows = tracer.rows()
    closes = Counter(row["comm"] for row in rows if row["event"] == "close")
    print(runs, closes, Counter(row["cause"] for row in rows), sep="\n")
    assert all(closes[comm] > 10 for comm in ("nginx", "haproxy", "postgres", "redis-server"))
    assert [row for row in rows if row["event"] in ("stall", "lost")] == []
    assert [row for row in rows if row["cause"] in OF_OPEN_CONNECTIONS] == []
