"""The views that are left on, under healthy traffic at full speed: python -m bench.watching"""

import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import click
from tabulate import tabulate

from bench.load import churn, isolate
from bench.scale import VIEWS, Running, scrape

COMMANDS = {
    "why": ["why", "--duration", "1h"],
    "--problems": ["--problems"],
    "top": VIEWS["top"],
    "serve": VIEWS["serve"],
}
_BURST = 10_000


def measure(name: str, seconds: float) -> tuple[float, float, float]:
    """Connections a second, the percentage of a core, and the peak memory in MiB."""
    with ExitStack() as stack:
        tracer = Running(COMMANDS[name], (), stack)
        tracer.catch_up()
        made, before_s, began = 0, tracer.cpu_s(), time.monotonic()
        while time.monotonic() < began + seconds:
            churn(_BURST)
            made += _BURST
        if name == "serve":
            scrape()
        lasted_s = time.monotonic() - began
        return made / lasted_s, 100 * (tracer.cpu_s() - before_s) / lasted_s, tracer.peak_mib()


@click.command()
@click.option("--seconds", default=15.0, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(seconds: float, rounds: int) -> None:
    """The commands take turns. Each figure is the median of the rounds."""
    isolate()
    # The walks have to go through sockets in TIME_WAIT too, as they would on a real host.
    Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("32768")
    results = [{name: measure(name, seconds) for name in COMMANDS} for _ in range(rounds)]
    rows = [
        [f"`{name}`", *map(median, zip(*(each[name] for each in results), strict=True))]
        for name in COMMANDS
    ]
    headings = ["Command", "Connections/s", "% of a core", "Peak MiB"]
    print(tabulate(rows, headings, "github", floatfmt=("", ",.0f", ".1f", ".1f")))


if __name__ == "__main__":
    main()
