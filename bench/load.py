"""Bounded loads over loopback, in a network namespace that has nothing else."""

import os
import socket
import subprocess
import time
from pathlib import Path

PORT = 15432
LOAD_CPU, TRACER_CPU = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


def _unshare(kind: int) -> None:
    try:
        os.unshare(kind)
    except PermissionError:
        raise SystemExit("the benchmarks need root") from None


def isolate() -> None:
    """Moves this process to a new namespace, and to a CPU that the tracers keep off."""
    _unshare(os.CLONE_NEWNET)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Sockets left in TIME_WAIT would make each round slower than the one before.
    Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
    os.sched_setaffinity(0, {LOAD_CPU})


def mount_debugfs() -> None:
    """The peers need it. Only this process and its children see it."""
    _unshare(os.CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "debugfs", "none", "/sys/kernel/debug"], check=False)


def translate() -> None:
    """Gives each connection in this namespace another source address."""
    chain = "chain out { type nat hook postrouting priority srcnat; snat to 127.0.0.2; }"
    subprocess.run(["nft", f"table ip bench {{ {chain}; }}"], check=True)


def churn(connections: int) -> float:
    """Connects, accepts and closes. Gives the microseconds that each connection took."""
    address = ("127.0.0.1", PORT)
    with socket.create_server(address) as listener:
        began = time.perf_counter()
        for _ in range(connections):
            client = socket.socket()
            client.connect(address)
            server = listener.accept()[0]
            server.close()
            client.close()
        return (time.perf_counter() - began) / connections * 1e6
