"""This checkout against another installation: python -m bench.compare OTHER/bin/cmtrace"""

import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median, quantiles

import click
from tabulate import tabulate

from bench.load import PORT, churn, isolate, translate
from bench.process import CMTRACE, Tracer
from cmtrace.loader.bpf import enable_statistics

COMMANDS = [
    f"--hooks tracepoint --lport {PORT} --events close",
    f"--port {PORT}",
    f"--port {PORT} --phases --events all --format json",
    f"summary --port {PORT}",
    f"latency --port {PORT}",
    f"--port {PORT + 1}",  # these two hide every connection
    f"--port {PORT} --comm nobody",
]
FIGURES = ("BPF time", "Time to ready", "Memory", "Tracer's CPU")


def measure(argvs: list[list[str]], connections: int, folder: Path) -> list[tuple[float, ...]]:
    """All trace the same load at once, as a machine's speed drifts from one second to the next."""
    tracers = [Tracer(argv, folder / str(number)) for number, argv in enumerate(argvs)]
    churn(connections)
    first = [(tracer.bpf_time_s(), tracer.ready_s, tracer.memory_mib()) for tracer in tracers]
    return [(*figures, tracer.stop()) for figures, tracer in zip(first, tracers, strict=True)]


def spread(ratios: list[float]) -> str:
    low, _, high = quantiles(ratios, n=4, method="inclusive")
    return f"{median(ratios):.2f} ({low:.2f} to {high:.2f})"


@click.command()
@click.argument("other", type=click.Path(exists=True, dir_okay=False, executable=True))
@click.option("--connections", default=10_000, show_default=True)
@click.option("--rounds", default=9, show_default=True, type=click.IntRange(2))
@click.option("--nat", is_flag=True, help="Translate every connection.")
def main(other: str, connections: int, rounds: int, nat: bool) -> None:
    """Print each figure as ours over theirs: the median of the rounds, with the quartiles."""
    isolate()
    if nat:
        translate()
    statistics = enable_statistics()
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            for command in COMMANDS:
                # The programs that are attached first warm the caches for the others. So a round
                # has a pass in each order, and adds the two up.
                argvs = [[program, *command.split()] for program in (CMTRACE, other)]
                ours, theirs = measure(argvs, connections, Path(folder))
                theirs_too, ours_too = measure(argvs[::-1], connections, Path(folder))
                for n, figure in enumerate(FIGURES):
                    ratio = (ours[n] + ours_too[n]) / (theirs[n] + theirs_too[n])
                    ratios[command, figure].append(ratio)
    os.close(statistics)
    rows = [[f"`{each}`", *(spread(ratios[each, f]) for f in FIGURES)] for each in COMMANDS]
    print(tabulate(rows, ["Command", *FIGURES], "github"))


if __name__ == "__main__":
    main()
