"""How fast a recording is read, and in how much memory: python -m bench.reading"""

import math
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import click
from tabulate import tabulate

from bench.load import PORT, churn, isolate
from bench.process import CMTRACE, Tracer

COMMANDS = ("summary --events all", "summary", "why", f"summary --port {PORT}", "--format json")
#: Release 53e8c64 has no `why`.
_NEWER = ("why",)
_EVENTS_IN_CONNECTION = 14
#: Connections whose events fit the buffer, so that none is lost.
_BURST = 1000


def record(paths: dict[str, Path], connections: int) -> None:
    """Each program records the same connections."""
    recorders = [
        Tracer([program, "record", "--port", str(PORT), "-o", str(path)], Path(os.devnull))
        for program, path in paths.items()
    ]
    for _ in range(math.ceil(connections / _BURST)):
        churn(_BURST)
        for recorder in recorders:
            recorder.await_idle()
    for recorder in recorders:
        recorder.stop()


def count_events(path: Path) -> int:
    argv = [CMTRACE, "summary", "--read", str(path), "--events=all", "--by=ok", "--format=csv"]
    rows = subprocess.check_output(argv, text=True).splitlines()[1:]
    return sum(int(row.rpartition(",")[2]) for row in rows)


def read(program: str, command: str, path: Path) -> tuple[float, float]:
    """The seconds, and the peak memory in MiB."""
    argv = [program, *command.split(), "--read", str(path)]
    began = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"this failed, or found a problem: {argv}")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


@click.command()
@click.option("--against", type=click.Path(exists=True, executable=True), help="Another cmtrace.")
@click.option("--events", default=10**6, show_default=True, help="Ten million take 4 GB.")
@click.option("--rounds", default=7, show_default=True)
@click.option("--suffix", default=".jsonl", type=click.Choice([".jsonl", ".jsonl.gz"]))
def main(against: str | None, events: int, rounds: int, suffix: str) -> None:
    """Record real connections, and have the commands read them in turn. Prints medians."""
    isolate()
    with tempfile.TemporaryDirectory() as folder:
        programs = filter(None, (CMTRACE, against))
        paths = {program: Path(folder, f"{n}{suffix}") for n, program in enumerate(programs)}
        record(paths, events // _EVENTS_IN_CONNECTION)
        events = count_events(paths[CMTRACE])
        print(f"{events:,} events of {paths[CMTRACE].stat().st_size / events:.0f} bytes\n")
        turns = [(p, c) for c in COMMANDS for p in paths if p == CMTRACE or c not in _NEWER]
        results = [{(p, c): read(p, c, paths[p]) for p, c in turns} for _ in range(rounds)]

    def speed_over(command: str, other: tuple[str, str]) -> float | None:
        if other not in turns:
            return None
        return median(each[other][0] / each[CMTRACE, command][0] for each in results)

    rows = [
        [
            f"`{command}`",
            events / median(each[CMTRACE, command][0] for each in results),
            max(each[CMTRACE, command][1] for each in results),
            speed_over(command, (CMTRACE, "summary")),
            speed_over(command, (against or "", command)),
        ]
        for command in COMMANDS
    ]
    headings = ["Command", "Events a second", "Peak MiB", "Speed / `summary`'s", "Speed / theirs"]
    print(tabulate(rows, headings, "github", floatfmt=("", ",.0f", ".0f", ".2f", ".2f")))


if __name__ == "__main__":
    main()
