"""What naming the rule costs on a host with 20,000 of them: python -m bench.rules"""

import gc
import itertools
import os
import resource
import socket
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

import cmtrace
from bench.load import PORT, TRACER_CPU, churn, isolate
from cmtrace.firewall.worker import Worker

DROPPED_PORT = PORT + 1
_ROUND_S, _DROPS_IN_ROUND, _HEALTHY_IN_ROUND = 0.1, 100, 100


def load_rules(tool: str, count: int) -> None:
    """All in one chain, so that every drop has to be judged against every rule."""
    sources = [f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}" for n in range(count)]
    if tool == "nft":
        rules = [f"ip saddr {source} tcp dport {n % 999} drop" for n, source in enumerate(sources)]
        head = f"type filter hook input priority 0\ntcp dport != {DROPPED_PORT} accept"
        body = "\n".join([head, *rules, f"tcp dport {DROPPED_PORT} drop"])
        argv, script = ["nft", "-f", "-"], f"table inet bench {{ chain input {{\n{body}\n}}\n}}"
    else:
        rules = [
            f"-s {source} -p tcp --dport {n % 999} -j DROP" for n, source in enumerate(sources)
        ]
        rules = [f"-p tcp ! --dport {DROPPED_PORT} -j ACCEPT", *rules, "-p tcp -j DROP"]
        body = "".join(f"-A INPUT {rule}\n" for rule in rules)
        argv, script = [f"{tool}-restore"], f"*filter\n{body}COMMIT\n"
    subprocess.run(argv, input=script, text=True, check=True)


def flood(rounds: int) -> None:
    """Dropped connects among healthy ones."""
    for _ in range(rounds):
        ends = time.monotonic() + _ROUND_S
        for _ in range(_DROPS_IN_ROUND):
            with socket.socket() as client:
                client.setblocking(False)
                client.connect_ex(("127.0.0.1", DROPPED_PORT))
        churn(_HEALTHY_IN_ROUND)
        time.sleep(max(0, ends - time.monotonic()))


def stop_after(pid: int, stop: Callable[[], None]) -> None:
    os.waitpid(pid, 0)
    stop()


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def rulesets_read() -> int:
    """The count is not part of the API."""
    return sum(each.reads for each in gc.get_objects() if isinstance(each, Worker))


def measure(tool: str, count: int, seconds: int) -> dict[str, Any]:
    isolate()
    load_rules(tool, count)
    rounds, (gate, opener) = int(seconds / _ROUND_S), os.pipe()
    if not (load := os.fork()):
        os.read(gate, 1)
        flood(rounds)
        os._exit(0)
    os.sched_setaffinity(0, {TRACER_CPU})
    namespace = Path("/proc/self/ns/net").stat().st_ino
    seen: Counter[str] = Counter()
    with cmtrace.trace(netns=[namespace], events="connect") as tracer:
        before_mib, cpu_before_s = resident_mib(), time.process_time()
        times, first_s = [time.monotonic()], 0.0
        os.write(opener, b"!")
        threading.Thread(target=stop_after, args=(load, tracer.stop)).start()
        for batch in tracer.batches():
            times.append(time.monotonic())
            for event in batch.events:
                seen[event.event] += event.count
                seen["named"] += event.count * bool(getattr(event, "rule", None))
            first_s = first_s or (times[-1] - times[0] if seen["named"] else 0)
        cpu_s = time.process_time() - cpu_before_s
        grown_mib, reads = resident_mib() - before_mib, rulesets_read()
    busy = [at for at in times if at < times[0] + seconds]
    return {
        "tool": tool,
        "drops": rounds * _DROPS_IN_ROUND,
        "named": seen["named"],
        "lost": rounds * (_DROPS_IN_ROUND + _HEALTHY_IN_ROUND) - seen["connect"],
        "reads": reads,
        "first rule, s": round(first_s, 2),
        "longest gap, ms": round(1000 * max(b - a for a, b in itertools.pairwise(busy))),
        "own CPU, s": round(cpu_s, 1),
        "memory added, MiB": round(grown_mib),
    }


@click.command()
@click.option("--rules", default=20_000, show_default=True)
@click.option("--seconds", default=10, show_default=True, type=click.IntRange(1, 600))
def main(rules: int, seconds: int) -> None:
    rows = []
    for tool in ("nft", "iptables-nft", "iptables-legacy"):
        with ProcessPoolExecutor(1) as fresh:  # for its own namespace, and its own memory
            rows.append(fresh.submit(measure, tool, rules, seconds).result())
    print(tabulate(rows, headers="keys"))


if __name__ == "__main__":
    main()
