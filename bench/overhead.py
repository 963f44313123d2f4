"""What each tracer adds to a connection: python -m bench.overhead"""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

import click
from tabulate import tabulate

from bench.load import PORT, TRACER_CPU, churn, isolate
from bench.process import CMTRACE, Tracer
from cmtrace.host.syscalls import libc
from cmtrace.loader.bpf import enable_statistics

_CLONE_NEWNS = 0x20000
_BPFTRACE = (
    f"tracepoint:sock:inet_sock_set_state /args->sport == {PORT} && args->newstate == 7/ "
    '{ printf("%d %s %s %d %s %d\\n", pid, comm, ntop(args->saddr), args->sport, '
    "ntop(args->daddr), args->dport); }"
)
Figures = dict[str, list[float]]


class Entry(NamedTuple):
    name: str
    argv: list[str]
    #: The events that one connection should give.
    events: int


def entries() -> Iterator[Entry]:
    floor = [CMTRACE, "--hooks", "tracepoint", "--lport", str(PORT), "--events"]
    yield Entry("tcplife", ["tcplife", "-L", str(PORT)], 1)
    yield Entry("bpftrace", ["bpftrace", "-e", _BPFTRACE], 1)
    yield Entry("cmtrace --events close", [*floor, "close"], 1)
    yield Entry("tcpstates", ["tcpstates", "-L", str(PORT)], 5)
    yield Entry("cmtrace --events state", [*floor, "state"], 5)

    report = subprocess.run([CMTRACE, "doctor", "--format", "json"], capture_output=True).stdout
    findings = [json.loads(line) for line in report.splitlines()]
    kinds = [f["check"].split()[0] for f in findings if f["available"] and "hooks" in f["check"]]
    for kind in kinds:
        name = f"cmtrace, {kind} hooks" + " (default)" * (kind == kinds[0])
        yield Entry(name, [CMTRACE, "--hooks", kind, "--port", str(PORT)], 4)
    yield Entry("cmtrace summary", [CMTRACE, "summary", "--by", "role", "--port", str(PORT)], 4)


def printed(entry: Entry, output: Path) -> int:
    """The connections' events, without the listener's own."""
    text = output.read_text()
    if "summary" in entry.argv:
        return sum(int(n.replace(",", "")) for n in re.findall(r" ([\d,]+)\n", text)) - 2
    return sum(line.count("127.0.0.1") == 2 for line in text.splitlines())


def measure(entry: Entry, connections: int, output: Path, figures: Figures) -> None:
    """The load also runs bare just before and after, as a machine's speed drifts."""
    before_us = churn(connections // 4)
    tracer = Tracer(entry.argv, output)
    traced_us = churn(connections)
    figures["memory"].append(tracer.memory_mib())
    figures["kernel"].append(tracer.kernel_memory_mib())
    figures["cpu"].append(tracer.stop() / connections * 1e6)
    bare_us = (before_us + churn(connections // 4)) / 2
    figures["bare"].append(bare_us)
    figures["added"].append(traced_us - bare_us)
    figures["ready"].append(tracer.ready_s)
    figures["busy"].append(figures["cpu"][-1] / traced_us)
    figures["lost"].append(entry.events * connections - printed(entry, output))


def time_in_bpf(entry: Entry, connections: int, output: Path) -> float:
    """A pass of its own, since keeping the statistics slows the programs."""
    statistics = enable_statistics()
    tracer = Tracer(entry.argv, output)
    churn(connections)
    seconds = tracer.bpf_time_s()
    tracer.stop()
    os.close(statistics)
    return seconds / connections * 1e6


def time_to_import_click() -> float:
    began = time.perf_counter()
    command = ["taskset", "-c", str(TRACER_CPU), sys.executable, "-c", "import click"]
    subprocess.run(command, check=True)
    return time.perf_counter() - began


def spread(values: list[float]) -> str:
    low, middle, high = quantiles(values, n=4, method="inclusive")
    return f"{middle:.1f} ({low:.1f} to {high:.1f})"


def targets(results: dict[str, Figures], click_s: float) -> Iterator[tuple[str, float, float]]:
    def of(name: str, figure: str) -> float:
        return median(results[name][figure])

    for kind, peer, share in (("close", "tcplife", 0.5), ("state", "tcpstates", 0.25)):
        ours = f"cmtrace --events {kind}"
        yield f"{kind}: added time / {peer}'s", of(ours, "added") / of(peer, "added"), share
        yield f"{kind}: CPU / {peer}'s", of(ours, "cpu") / of(peer, "cpu"), 1
    floor = ["cmtrace --events close", "cmtrace --events state"]
    yield "ready / `import click`", max(of(name, "ready") for name in floor) / click_s, 5
    yield "memory, MiB", max(max(results[name]["memory"]) for name in floor), 50
    yield "summary: % of a core", 100 * of("cmtrace summary", "busy"), 2


def report(results: dict[str, Figures], click_s: float) -> None:
    rows = [
        [
            name,
            *(spread(figures[figure]) for figure in ("added", "cpu")),
            f"{figures['bpf'][0]:.1f}",
            f"{sum(figures['lost']):,}",
            f"{median(figures['ready']):.2f}",
            *(f"{max(figures[figure]):.0f}" for figure in ("memory", "kernel")),
        ]
        for name, figures in results.items()
    ]
    headings = [
        "Tracer",
        "Added, us",
        "CPU, us",
        "BPF, us",
        "Lost",
        "Ready, s",
        "MiB",
        "Kernel MiB",
    ]
    print(tabulate(rows, headings, "github", disable_numparse=True), end="\n\n")
    verdicts = [
        (name, f"{value:.2f}", str(limit), "yes" if value <= limit else "no")
        for name, value, limit in targets(results, click_s)
    ]
    print(tabulate(verdicts, ["Target", "Measured", "At most", "Met"], "github"))
    bare = [value for figures in results.values() for value in figures["bare"]]
    print(f"\nUntraced, a connection takes {spread(bare)} us; `import click` {click_s:.3f} s.")
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{len(cpu)} x {cpu[0] if cpu else platform.machine()}, Linux {platform.release()}")


@click.command()
@click.option("--connections", default=50_000, show_default=True)
@click.option("--rounds", default=15, show_default=True, type=click.IntRange(2))
def main(connections: int, rounds: int) -> None:
    """Run each tracer in turn, round after round, and print medians with their quartiles."""
    isolate()
    # The peers need tracefs, which is mounted for this process and its children alone.
    libc.unshare(_CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "debugfs", "none", "/sys/kernel/debug"], check=False)
    chosen, click_times = list(entries()), []
    results: dict[str, Figures] = {entry.name: defaultdict(list) for entry in chosen}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            for entry in chosen[number % len(chosen) :] + chosen[: number % len(chosen)]:
                measure(entry, connections, output, results[entry.name])
                click_times.append(time_to_import_click())
        for entry in chosen:
            results[entry.name]["bpf"].append(time_in_bpf(entry, connections, output))
    report(results, median(click_times))


if __name__ == "__main__":
    main()
