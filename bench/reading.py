"""How fast a recording is read, and in how much memory: python -m bench.reading"""

import math
import os
import subprocess
import tempfile
import time
from pathlib import Path

import click

from bench.load import PORT, churn, isolate
from bench.process import CMTRACE, Tracer

_EVENTS_IN_CONNECTION = 14
#: Connections whose events fit the buffer, so that none is lost.
_BURST = 1000


def summarise(path: Path) -> tuple[int, float, float]:
    """The events that were counted, the seconds, and the peak memory in MiB."""
    argv = [CMTRACE, "summary", "--read", str(path), "--events", "all", "--format", "csv"]
    argv += ["--by", "comm,port,ok,cause"]
    began = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        rows = process.stdout.read().splitlines()[1:] if process.stdout else []
        peak_kib = os.wait4(process.pid, 0)[2].ru_maxrss
    events = sum(int(row.rpartition(",")[2]) for row in rows)
    return events, time.perf_counter() - began, peak_kib / 1024


@click.command()
@click.option("--events", "sizes", default=(10**6, 10**7), multiple=True, show_default=True)
@click.option("--suffix", default=".jsonl", type=click.Choice([".jsonl", ".jsonl.gz"]))
def main(sizes: tuple[int, ...], suffix: str) -> None:
    """Record real connections, and time `summary` on the file. Ten million events take 4 GB."""
    isolate()
    peaks = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"run{suffix}")
            argv = [CMTRACE, "record", "--port", str(PORT), "-o", str(path)]
            recorder = Tracer(argv, Path(os.devnull))
            for _ in range(math.ceil(size / _EVENTS_IN_CONNECTION / _BURST)):
                churn(_BURST)
                recorder.await_idle()
            recorder.stop()
            events, seconds, peak = summarise(path)
            peaks.append(peak)
            print(
                f"{events:,} events of {path.stat().st_size / events:.0f} bytes: "
                f"{events / seconds:,.0f} a second, {peak:.1f} MiB"
            )
    print(f"peak memory, last to first: {peaks[-1] / peaks[0]:.2f}")


if __name__ == "__main__":
    main()
