"""What each kind of hook costs, as counts. It needs a guest whose clock counts instructions:

python -m tests.guest.boot --count-instructions 6.12 python3 -m bench.hooks
"""

import os
import time

import click
from tabulate import tabulate

import cmtrace
from bench.load import PORT, churn, isolate
from cmtrace.loader.bpf import enable_statistics
from cmtrace.model.options import HOOKS


def instructions(connections: int) -> float:
    """For each connection: the thread's own time, as one instruction takes a nanosecond."""
    began_ns = time.thread_time_ns()
    churn(connections)
    return (time.thread_time_ns() - began_ns) / connections


def measure(kind: str, connections: int) -> tuple[float, float, float]:
    """The programs' runs and their instructions, and all the instructions that are added."""
    bare = instructions(connections)
    # Nothing reads the events, so only the kernel's part is counted.
    with cmtrace.trace(port=PORT, hooks=kind, engine="libbpf") as trace:
        added = instructions(connections) - bare
        statistics = enable_statistics()
        churn(connections)
        os.close(statistics)
        runs = trace.source.probing["tcp"].probes.runs().values()
        if any(trace.source.health()):
            raise SystemExit(f"the trace was not whole: {trace.source.health()}")
    counts = sum(each.runs for each in runs), sum(each.time_ns for each in runs)
    return counts[0] / connections, counts[1] / connections, added


@click.command()
@click.option("--connections", default=2000, show_default=True)
def main(connections: int) -> None:
    if not os.getenv("CMTRACE_COUNTS_INSTRUCTIONS"):
        raise SystemExit(__doc__)
    isolate()
    churn(connections)  # the first ones fill caches
    rows = [[f"`{kind}`", *measure(kind, connections)] for kind in HOOKS if kind != "auto"]
    headings = ["Hooks", "Runs", "Instructions in the programs", "Instructions added"]
    print(tabulate(rows, headings, "github", floatfmt=("", ".1f", ",.0f", ",.0f")))
    print(f"\nUntraced, {instructions(connections):,.0f} instructions. Linux {os.uname().release}")


if __name__ == "__main__":
    main()
