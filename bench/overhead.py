"""What each tracer adds to a connection: python -m bench.overhead"""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

import click
from tabulate import tabulate

from bench.load import PORT, churn, isolate, mount_debugfs
from bench.process import CMTRACE, Tracer
from cmtrace.loader.bpf import enable_statistics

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


def spread(values: list[float]) -> str:
    low, middle, high = quantiles(values, n=4, method="inclusive")
    return f"{middle:.1f} ({low:.1f} to {high:.1f})"


def report(results: dict[str, Figures]) -> None:
    rows = [
        [
            name,
            *(spread(figures[figure]) for figure in ("added", "cpu", "bpf")),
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
    bare = [value for figures in results.values() for value in figures["bare"]]
    print(f"\nUntraced, a connection takes {spread(bare)} us.")
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{len(cpu)} x {cpu[0] if cpu else platform.machine()}, Linux {platform.release()}")


@click.command()
@click.option("--connections", default=50_000, show_default=True)
@click.option("--rounds", default=15, show_default=True, type=click.IntRange(2))
def main(connections: int, rounds: int) -> None:
    """Run each tracer in turn, round after round, and print medians with their quartiles."""
    isolate()
    mount_debugfs()
    chosen = list(entries())
    results: dict[str, Figures] = {entry.name: defaultdict(list) for entry in chosen}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            for entry in chosen[number % len(chosen) :] + chosen[: number % len(chosen)]:
                measure(entry, connections, output, results[entry.name])
                results[entry.name]["bpf"].append(time_in_bpf(entry, connections // 4, output))
    report(results)


if __name__ == "__main__":
    main()
