"""`sockets` against `ss`, and the cost of watching for stalls: python -m bench.sockets"""

import json
import multiprocessing
import os
import re
import resource
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import click
from tabulate import tabulate

from bench.load import isolate
from bench.process import CMTRACE
from bench.scale import VIEWS, Running

_FIRST_PORT = 20_000
#: Each process holds both ends of so many connections, which any limit on descriptors allows.
_CONNECTIONS_EACH = 5_000
_VIEWS = ("events", "summary", "top", "serve", "record")
#: State, local end, remote end, pid, bytes unread, and bytes received.
Facts = tuple[str, str, str, int, int, int]


def _hold(port: int, connections: int, pipe: Connection) -> None:
    ends = []
    with socket.create_server(("127.0.0.1", port)) as listener:
        for number in range(connections):
            ends += [client := socket.create_connection(("127.0.0.1", port)), listener.accept()[0]]
            client.sendall(bytes(1 + number % 100))
            if number % 100:  # the others keep their data unread
                ends[-1].recv(100)
    pipe.send(None)
    pipe.recv()


@contextmanager
def open_sockets(count: int) -> Iterator[None]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        for port, made in enumerate(range(0, count // 2, _CONNECTIONS_EACH), _FIRST_PORT):
            ours, theirs = multiprocessing.Pipe()
            share = min(_CONNECTIONS_EACH, count // 2 - made)
            holder = multiprocessing.get_context("fork").Process(
                target=_hold, args=(port, share, theirs)
            )
            holder.start()
            stack.callback(holder.join)
            stack.callback(holder.kill)
            theirs.close()
            ours.recv()
        yield


def timed(argv: list[str], output: Path) -> float:
    began = time.perf_counter()
    with output.open("wb") as out:
        subprocess.run(argv, stdout=out, stderr=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def by_ss(output: Path) -> set[Facts]:
    pattern = r"^(\S+) +(\d+) +\d+ +(\S+) +(\S+) .*pid=(\d+).*\n\t(?:.*bytes_received:(\d+))?"
    return {
        (
            {"ESTAB": "ESTABLISHED"}.get(state, state),
            local,
            remote,
            int(pid),
            int(unread),
            int(got or 0),
        )
        for state, unread, local, remote, pid, got in re.findall(pattern, output.read_text(), re.M)
    }


def by_us(output: Path) -> set[Facts]:
    return {
        (
            row["state"],
            f"{row['laddr']}:{row['lport']}",
            f"{row['raddr']}:{row['rport']}",
            row["pid"],
            row["unread_bytes"],
            row["bytes_received"],
        )
        for row in map(json.loads, output.read_text().splitlines())
    }


def idle_percent(view: str, seconds: float) -> float:
    with ExitStack() as stack:
        tracer = Running(VIEWS[view], (), stack)
        tracer.catch_up()
        before, began = tracer.cpu_s(), time.monotonic()
        time.sleep(seconds)
        return 100 * (tracer.cpu_s() - before) / (time.monotonic() - began)


@click.command()
@click.option("--sockets", "count", default=100_000, show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--idle", default=20, show_default=True, help="Seconds of watching.")
def main(count: int, rounds: int, idle: int) -> None:
    """The commands take turns. Each time is the median of the rounds."""
    isolate()
    ours = [CMTRACE, "sockets", "--netns", f"/proc/{os.getpid()}/ns/net"]
    commands = {"ss -tanpi": ["ss", "-tanpi"], "sockets": ours}
    commands |= {
        f"sockets {more}": [*ours, *more.split()] for more in ("--format json", "--by pid")
    }
    with open_sockets(count), tempfile.TemporaryDirectory() as folder:
        outputs = {name: Path(folder, name) for name in commands}
        times = [[timed(commands[name], outputs[name]) for name in commands] for _ in range(rounds)]
        medians = [median(column) for column in zip(*times, strict=True)]
        rows = [[f"`{name}`", s, s / medians[0]] for name, s in zip(commands, medians, strict=True)]
        print(tabulate(rows, ["Command", "Seconds", "Against ss"], "github", floatfmt=".2f"))

        theirs, listed = by_ss(outputs["ss -tanpi"]), by_us(outputs["sockets --format json"])
        print(
            f"\n{len(theirs & listed):,} sockets agree, and {len(theirs ^ listed):,} rows differ\n"
        )
        shares = [[view, idle_percent(view, idle)] for view in _VIEWS]
        print(tabulate(shares, ["Watching", "% of a core"], "github", floatfmt=".1f"))
    if theirs != listed or len(listed) != count:
        raise SystemExit("`sockets` and `ss` disagree")


if __name__ == "__main__":
    main()
