"""This checkout, another installation and tcplife: python -m bench.compare OTHER/bin/cmtrace"""

import os
import sys
import tempfile
from collections import defaultdict
from itertools import permutations
from operator import add
from pathlib import Path
from statistics import median, quantiles

import click
from tabulate import tabulate

from bench.load import PORT, churn, isolate, mount_debugfs, translate
from bench.process import CMTRACE, Tracer
from cmtrace.loader.bpf import enable_statistics

COMMANDS = [
    f"--hooks tracepoint --lport {PORT} --events close",
    f"--port {PORT} --events close",
    f"--port {PORT}",
    f"--port {PORT} --phases --events all --format json",
    f"summary --port {PORT}",
    f"latency --port {PORT}",
    f"--port {PORT + 1}",  # these two hide every connection
    f"--port {PORT} --comm nobody",
]
TCPLIFE = ["tcplife", "-L", str(PORT)]
FIGURES = ("BPF time", "Time to ready", "Memory", "Tracer's CPU")
AGAINST_TCPLIFE = {"BPF time / tcplife's": 0, "CPU / tcplife's": 3}


def measure(argvs: list[list[str]], connections: int, folder: Path) -> list[tuple[float, ...]]:
    """All trace the same load at once, as a machine's speed drifts from one second to the next."""
    tracers = [Tracer(argv, folder / str(number)) for number, argv in enumerate(argvs)]
    churn(connections)
    first = [(tracer.bpf_time_s(), tracer.ready_s, tracer.memory_mib()) for tracer in tracers]
    return [(*figures, tracer.stop()) for figures, tracer in zip(first, tracers, strict=True)]


def in_each_order(argvs: list[list[str]], connections: int, folder: Path) -> list[list[float]]:
    """The programs that are attached first warm the caches for the others. So there is a pass
    in each order, and each tracer's figures are added up."""
    totals = [[0.0] * len(FIGURES) for _ in argvs]
    for order in permutations(range(len(argvs))):
        measured = measure([argvs[index] for index in order], connections, folder)
        for index, figures in zip(order, measured, strict=True):
            totals[index] = [*map(add, totals[index], figures, strict=True)]
    return totals


def spread(ratios: list[float]) -> str:
    low, _, high = quantiles(ratios, n=4, method="inclusive")
    return f"{median(ratios):.2f} ({low:.2f} to {high:.2f})"


@click.command()
@click.argument("other", type=click.Path(exists=True, dir_okay=False, executable=True))
@click.option("--connections", default=10_000, show_default=True)
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(2))
@click.option("--nat", is_flag=True, help="Translate every connection.")
def main(other: str, connections: int, rounds: int, nat: bool) -> None:
    """Print each figure as ours over theirs: the median of the rounds, with the quartiles."""
    isolate()
    mount_debugfs()
    if nat:
        translate()
    statistics = enable_statistics()
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            for command in COMMANDS:
                argvs = [[program, *command.split()] for program in (CMTRACE, other)]
                ours, theirs, peer = in_each_order([*argvs, TCPLIFE], connections, Path(folder))
                for n, figure in enumerate(FIGURES):
                    ratios[command, figure].append(ours[n] / theirs[n])
                for figure, n in AGAINST_TCPLIFE.items():
                    ratios[command, figure].append(ours[n] / peer[n])
    os.close(statistics)
    columns = [*FIGURES, *AGAINST_TCPLIFE]
    rows = [[f"`{each}`", *(spread(ratios[each, name]) for name in columns)] for each in COMMANDS]
    print(tabulate(rows, ["Command", *columns], "github"))


if __name__ == "__main__":
    main()
