"""A long run and a wide one, which must leave nothing behind: python -m bench.soak"""

import json
import math
import os
import re
import resource
import socket
import subprocess
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from bench.load import PORT, churn, isolate
from bench.process import CMTRACE, Tracer

#: The maps that hold something for each socket or call.
_PER_SOCKET = ["conns", "held", "setups", "calls", "awaited", "awaited_sockets"]
_STEPS = 10
_PAIRS_IN_PROCESS = 5_000


def entries(tracer: Tracer) -> dict[str, int]:
    def bpftool(*arguments: str) -> str:
        return subprocess.check_output(["bpftool", "-j", "map", *arguments], text=True)

    ours = set(map(int, re.findall(r"map_id:\s+(\d+)", tracer.descriptors())))
    names = {each["name"]: each["id"] for each in json.loads(bpftool()) if each["id"] in ours}
    return {name: bpftool("dump", "id", str(names[name])).count('"key"') for name in _PER_SOCKET}


def hold_open(pairs: int, tracer: Tracer) -> None:
    """Each child has an address of its own, as one address has too few ports."""
    # The other thread only reads the tracer's output, and no child touches that.
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    release = os.pipe()
    children: list[int] = []
    for first in range(0, pairs, _PAIRS_IN_PROCESS):
        ready = os.pipe()
        if not (pid := os.fork()):
            os.close(release[1])
            resource.setrlimit(resource.RLIMIT_NOFILE, (2 * _PAIRS_IN_PROCESS + 100,) * 2)
            address = (f"127.0.1.{len(children) + 1}", PORT)
            with socket.create_server(address) as listener:
                count = min(_PAIRS_IN_PROCESS, pairs - first)
                ends = [
                    (socket.create_connection(address), listener.accept()) for _ in range(count)
                ]
            os.write(ready[1], b"!")
            os.read(release[0], 1)
            while ends:
                ends.pop()
            os._exit(0)
        os.close(ready[1])
        os.read(ready[0], 1)
        children.append(pid)
    print(f"{pairs:,} open at once: {entries(tracer)['conns']:,} ends tracked, {usage(tracer)}")
    os.close(release[1])
    for pid in children:
        os.waitpid(pid, 0)


def await_no_sockets() -> None:
    """A socket outlives its process until its last segments are acknowledged."""
    deadline = time.monotonic() + 120
    while subprocess.check_output(["ss", "-Htan"]) and time.monotonic() < deadline:
        time.sleep(0.1)


def usage(tracer: Tracer) -> str:
    return f"{tracer.memory_mib('VmRSS'):.1f} MiB, kernel {tracer.kernel_memory_mib():.1f} MiB"


def count_events(pipe: Path) -> tuple[int, int]:
    """Those shown, and those that the tracer says were lost."""
    shown = lost = 0
    with pipe.open("rb") as stream:
        while lines := stream.read(1 << 20) + stream.readline():
            losses = re.findall(rb'{"event":"lost".*"count":(\d+)', lines)
            shown += lines.count(b"\n") - len(losses)
            lost += sum(map(int, losses))
    return shown, lost


@click.command()
@click.option("--connections", default=5_000_000, show_default=True)
@click.option("--open-at-once", default=100_000, show_default=True)
def main(connections: int, open_at_once: int) -> None:
    """Exit 1 if memory grows, an entry stays, or the events do not add up."""
    isolate()
    argv = [CMTRACE, "--netns", f"/proc/{os.getpid()}/ns/net", "--phases", "--format", "json"]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        os.mkfifo(pipe := Path(folder, "events"))
        counting = pool.submit(count_events, pipe)
        tracer, memory = Tracer(argv, pipe), []
        for step in range(1, _STEPS + 1):
            churn(connections // _STEPS)
            memory.append(tracer.memory_mib("VmRSS"))
            print(f"{step * (connections // _STEPS):,} connections: {usage(tracer)}", flush=True)
        hold_open(open_at_once, tracer)
        await_no_sockets()
        left = entries(tracer)
        tracer.stop()
        shown, lost = counting.result()
        missed = tracer.missed_runs()

    listeners = _STEPS + math.ceil(open_at_once / _PAIRS_IN_PROCESS)
    made = 4 * (connections // _STEPS * _STEPS + open_at_once) + 2 * listeners
    absent = made - shown - lost
    checks = {
        f"memory is flat ({memory[-1] - memory[0]:+.1f} MiB)": memory[-1] - memory[0] < 2,
        f"no entry is left ({left})": not any(left.values()),
        f"of {made:,} events, {shown:,} are shown and {lost:,} lost; {absent:,} are absent, "
        f"within the {missed:,} probe runs reported as skipped": 0 <= absent <= missed,
    }
    for claim, holds in checks.items():
        print("yes" if holds else "NO ", claim)
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
