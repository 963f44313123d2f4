"""A shop behind NAT: haproxy with health checks, nginx, PostgreSQL and redis, and its clients."""

import http.client
import os
import socket
import ssl
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.live import servers
from tests.live.actors import Namespace, connect
from tests.live.networks import CONTAINER, SIBLING, Docker
from tests.live.servers import HTTP_PORT, Nginx, Upstream, postgres_program
from tests.live.world import SERVER

UPSTREAM, NGINX_TLS, HAPROXY, POSTGRES, REDIS = 3000, 8443, 9443, 5432, 6379
#: haproxy passes these on to PostgreSQL and to redis.
VIA_HAPROXY = {POSTGRES: 15432, REDIS: 16379}
#: For a long run, as in docs/performance.md.
HEALTHY_S = int(os.getenv("HEALTHY_S", 10))
IDLE_S = 2
POOLED = 'proxy_http_version 1.1; proxy_set_header Connection "";'


class Stack(Docker):
    """The host publishes the containers' ports at SERVER, over IPv4, and masquerades."""

    def __init__(self, folder):
        super().__init__(*(Namespace() for _ in range(self.NAMESPACES)))
        self._servers = ExitStack()
        try:
            self.router.ip(
                f"address add {SERVER[4]}/24 dev wan0", f"address add {SERVER[6]}/64 dev wan0 nodad"
            )
            fronted = ", ".join(map(str, (HAPROXY, *VIA_HAPROXY.values())))
            published = f"ip daddr {SERVER[4]} tcp dport"
            rules = f"{published} {{ {fronted} }} dnat ip to {SIBLING[4]};"
            rules += f"{published} 1024-65535 dnat ip to {CONTAINER[4]}"
            self.router.firewall("prerouting", rules, "nat")
            self.router.firewall("postrouting", "ct status dnat masquerade fully-random", "nat")
            start_servers(self._servers, self.far, self.sibling.namespace, folder)
        except BaseException:
            self.close()
            raise

    @property
    def scope(self):
        return ["--netns", ",".join(map(str, self.inodes))]

    def close(self):
        self._servers.close()
        super().close()


def start_servers(stack, namespace, front, folder):
    """haproxy runs in `front`, and the others in `namespace`."""
    pem = servers.make_certificate(folder)
    proxy = f"location / {{ proxy_pass http://app; {POOLED} }}"
    impatient = "location /hangs { proxy_pass http://app; proxy_read_timeout 1s; }"
    nginx = f"""
        access_log off; keepalive_timeout {IDLE_S};
        upstream app {{ server 127.0.0.1:{UPSTREAM}; keepalive 8; keepalive_timeout {IDLE_S}; }}
        server {{ listen {HTTP_PORT}; listen {NGINX_TLS} ssl http2; ssl_protocols TLSv1.2 TLSv1.3;
            ssl_certificate {pem}; ssl_certificate_key {pem}; {proxy} {impatient} }}"""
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
            server one {CONTAINER[4]}:{POSTGRES}
        listen redis
            bind :{VIA_HAPROXY[REDIS]}
            option redis-check
            server one {CONTAINER[4]}:{REDIS}
        listen web
            mode http
            bind :{HAPROXY} ssl crt {pem} alpn h2,http/1.1
            option httpchk GET /
            server plain {CONTAINER[4]}:{HTTP_PORT}
            server tls {CONTAINER[4]}:{NGINX_TLS} ssl verify none\n"""
    stack.enter_context(Upstream(namespace, UPSTREAM))
    stack.enter_context(Nginx(namespace, folder, workers=2, http=nginx))
    stack.enter_context(servers.Postgres(namespace, folder, POSTGRES, pem))
    stack.enter_context(servers.Redis(namespace, folder, REDIS, pem, IDLE_S))
    stack.enter_context(servers.Haproxy(front, folder, HAPROXY, haproxy))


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


def fall_back():
    """nginx is published on IPv4 alone, and the clients try IPv6 first."""
    name = f"shop.example:{HTTP_PORT}"
    addresses = f"{name}:[{SERVER[6]}],{SERVER[4]}"
    run("curl", "-sf", "--noproxy", "*", "--resolve", addresses, f"http://{name}/")
    with pytest.raises(ConnectionRefusedError):
        connect(SERVER[6], HTTP_PORT)
    connect(SERVER[4], HTTP_PORT).close()
    time.sleep(0.3)


HABITS = [browse, poll, keep_a_pool, query, query_slowly_and_rest, use_the_cache, fall_back]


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
