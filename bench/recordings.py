"""What ten times as many overlapping recordings cost to read: python -m bench.recordings"""

import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click

from bench.process import CMTRACE
from cmtrace.events import NS_PER_S, Connect, format_time, make
from cmtrace.model.encoding import event_lines
from cmtrace.recording.files import Files
from cmtrace.recording.header import Header

_START_NS = 1_772_373_731 * NS_PER_S


class Cost(NamedTuple):
    peak_mib: float
    cpu_s: float
    wall_s: float
    stop_s: float


def write(path: Path, number: int, events: int) -> None:
    """One host's connects, one a second, over the same time as every other host's."""
    same = {"proto": "tcp", "comm": "psql", "pid": 7, "role": "client", "ok": True}
    same |= {"laddr": "192.0.2.1", "raddr": "192.0.2.2", "rport": 5432, "port": 5432}
    times = (format_time(_START_NS + n * NS_PER_S + number * 1000) for n in range(events))
    made = [
        make(Connect, time=when, conn=n + 1, lport=32768 + n % 28000, handshake_ns=n + 1, **same)
        for n, when in enumerate(times)
    ]
    header = Header(format="cmtrace", version=1, host=f"host{number}", run=str(number))
    files = Files(path, header, None, None)
    files.write(event_lines(made))
    files.close()


def measure(folder: Path, events: int) -> Cost:
    argv = [CMTRACE, "summary", "--read", str(folder), "--by", "ok", "--format", "csv"]
    began = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        table = process.stdout.read() if process.stdout else ""
        usage = os.wait4(process.pid, 0)[2]
    wall_s = time.perf_counter() - began
    if not table.endswith(f",{events}\n"):
        raise SystemExit(f"{events:,} events were written, but the summary is {table!r}")
    stop_s = max(stop_after(argv, wall_s * share) for share in (0.1, 0.3, 0.5, 0.7))
    return Cost(usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime, wall_s, stop_s)


def stop_after(argv: list[str], seconds: float) -> float:
    """The time from SIGTERM to the exit."""
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as process:
        time.sleep(seconds)
        began = time.perf_counter()
        process.send_signal(signal.SIGTERM)
    return time.perf_counter() - began


@click.command()
@click.option("--events", default=1000, show_default=True, help="In each recording.")
@click.option("--suffix", default=".jsonl", type=click.Choice([".jsonl", ".jsonl.gz"]))
def main(events: int, suffix: str) -> None:
    """Time `summary` on 100 and on 1,000 made-up recordings. It needs no privilege."""
    costs = []
    for count in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            for number in range(count):
                write(Path(folder, f"{number}{suffix}"), number, events)
            costs.append(cost := measure(Path(folder), count * events))
        print(
            f"{count:,} recordings: {cost.peak_mib:.0f} MiB, {cost.cpu_s:.1f} s of CPU, "
            f"{cost.wall_s:.1f} s in all, SIGTERM obeyed within {cost.stop_s:.2f} s"
        )
    few, many = costs
    print(
        f"1,000 to 100: memory {many.peak_mib / few.peak_mib:.1f}, CPU {many.cpu_s / few.cpu_s:.1f}"
    )


if __name__ == "__main__":
    main()
