"""What `serve` takes of a core under healthy traffic at full speed: python -m bench.serve"""

import re
import socket
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection
from ipaddress import IPv4Address
from pathlib import Path

import click
from tabulate import tabulate

from bench.load import PORT, TRACER_CPU, isolate
from bench.process import CMTRACE, cpu_s
from bench.sockets import open_sockets

_BY = "pod_namespace,pod,container_name,comm,raddr"
_FIRST_CLIENT = IPv4Address("127.1.0.0")
#: The labels, how many addresses the clients have, and the sockets that stay open.
_CASES = [("", 1, 0), (_BY, 1, 0), (_BY, 400, 0), (_BY, 1_000_000, 0)]
_CASES += [("", 1, 100_000), (_BY, 400, 100_000), ("comm,nat_addr", 1, 0)]


def _scrape() -> list[float]:
    with closing(HTTPConnection("127.0.0.1", 9747)) as connection:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
    return [*map(float, re.findall(r"^cmtrace_connections_total\S* (\S+)", page, re.MULTILINE))]


def _churn(clients: int, seconds: float) -> int:
    made, deadline = 0, time.monotonic() + seconds
    with socket.create_server(("127.0.0.1", PORT)) as listener:
        while time.monotonic() < deadline:
            with socket.socket() as client:
                client.bind((str(_FIRST_CLIENT + made % clients), 0))
                client.connect(("127.0.0.1", PORT))
                listener.accept()[0].close()
            made += 1
    return made


def measure(by: str, clients: int, seconds: float) -> list[str]:
    """One scrape is part of the time."""
    netns = str(Path("/proc/self/ns/net").stat().st_ino)
    argv = ["taskset", "-c", str(TRACER_CPU), CMTRACE, "serve", "--netns", netns]
    argv += ["--exclude-port", "9747", *(["--by", by] if by else [])]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as tracer:
        try:
            if not any("serving" in line for line in tracer.stderr or ()):
                raise SystemExit("serve did not start")
            before_s = cpu_s(tracer.pid)
            made = _churn(clients, seconds)
            _scrape()
            share = (cpu_s(tracer.pid) - before_s) / seconds
            time.sleep(2)  # the kernel's counts are read each second
            counts = _scrape()
        finally:
            tracer.terminate()
    missing = 2 * made - sum(counts)
    return [f"{made / seconds:,.0f}", f"{100 * share:.1f}", str(len(counts)), f"{missing:,.0f}"]


@click.command()
@click.option("--seconds", default=15.0, show_default=True)
def main(seconds: float) -> None:
    isolate()
    # The walks have to go through sockets in TIME_WAIT too, as they would on a real host.
    Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("32768")
    rows = []
    for by, clients, sockets in _CASES:
        with open_sockets(sockets):
            rows.append([by, f"{clients:,}", f"{sockets:,}", *measure(by, clients, seconds)])
    headings = ["--by", "Clients", "Open sockets", "Connections/s", "% of a core", "Series"]
    print(tabulate(rows, [*headings, "Uncounted"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
