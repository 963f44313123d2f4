"""Each live view at the usual size and at ten times it: python -m bench.scale"""

import ctypes
import os
import pty
import re
import resource
import select
import signal
import socket
import subprocess
import tempfile
import termios
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from fcntl import ioctl
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import click
from tabulate import tabulate

from bench.load import TRACER_CPU, isolate
from bench.process import CMTRACE, cpu_s, memory_mib
from cmtrace.host.syscalls import syscall

_METRICS = "127.0.0.1:9747"
VIEWS = {
    "events": ["trace"],
    "summary": ["summary"],
    "latency": ["latency", "--by", "port"],
    "top": ["top"],
    "timeline": ["timeline"],
    "serve": ["serve", "--listen", _METRICS],
    "record": ["record", "--output", "recording.jsonl"],
}
_FIRST_PORT = 1024
_TICK_S = 0.1
_PATIENCE_S = 120


class Scene(NamedTuple):
    """What a tracer is started on, and what then happens there."""

    #: Other than the benchmark's own, by inode.
    namespaces: Sequence[int] = ()
    load: Callable[[], object] = lambda: None
    #: How long after the load a view may begin work that belongs to it.
    lag_s: float = 0
    #: Called ten times a second while the tracer counts as idle.
    tick: Callable[[], object] = lambda: None


@contextmanager
def scanned_ports(count: int) -> Iterator[Scene]:
    def scan() -> None:
        for port in range(_FIRST_PORT, _FIRST_PORT + count):
            with socket.socket() as client:
                client.connect_ex(("127.0.0.2", port))

    yield Scene(load=scan, lag_s=2.2)


@contextmanager
def many_listeners(count: int) -> Iterator[Scene]:
    with ExitStack() as stack:
        ports = iter(range(_FIRST_PORT, 1 << 16))

        def listen(more: int = 1) -> None:
            for port in islice(ports, more):
                stack.enter_context(socket.create_server(("127.0.0.2", port)))

        yield Scene(load=lambda: listen(count), lag_s=1.1, tick=listen)


@contextmanager
def idle_namespaces(count: int) -> Iterator[Scene]:
    """Each has a listener, held by a process that ends when its input closes."""

    def listen_in_a_new_namespace() -> None:
        os.unshare(os.CLONE_NEWNET)
        os.set_inheritable(socket.create_server(("", _FIRST_PORT)).detach(), True)

    with ExitStack() as stack:
        inodes = []
        for _ in range(count):
            holder = subprocess.Popen(
                ["cat"],
                stdin=subprocess.PIPE,
                close_fds=False,
                preexec_fn=listen_in_a_new_namespace,
            )
            inodes.append(_namespace_of(stack.enter_context(holder).pid))
        yield Scene(inodes)


#: With the usual size.
SCENARIOS: dict[str, tuple[Callable[[int], AbstractContextManager[Scene]], int]] = {
    "ports": (scanned_ports, 6_000),
    "listeners": (many_listeners, 1_000),
    "namespaces": (idle_namespaces, 50),
}


def _namespace_of(pid: int) -> int:
    return Path(f"/proc/{pid}/ns/net").stat().st_ino


@contextmanager
def terminal() -> Iterator[int]:
    """Of 50 lines by 160 columns. What is drawn on it is read and thrown away."""

    def drain() -> None:
        with suppress(OSError):
            while os.read(ours, 1 << 16):
                pass

    ours, theirs = pty.openpty()
    ioctl(theirs, termios.TIOCSWINSZ, bytes((ctypes.c_ushort * 4)(50, 160)))
    reader = threading.Thread(target=drain)
    reader.start()
    try:
        yield theirs
    finally:
        os.close(theirs)
        reader.join()
        os.close(ours)


class Running:
    """A view, ready once this is made."""

    def __init__(self, view: Sequence[str], namespaces: Sequence[int], stack: ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._errors, ready = folder / "errors", folder / "ready"
        scope = [f"--netns={inode}" for inode in (_namespace_of(os.getpid()), *namespaces)]
        screen = stack.enter_context(terminal()) if "top" in view else subprocess.DEVNULL
        self._process = subprocess.Popen(
            [CMTRACE, *view, *scope, f"--ready-file={ready}"],
            stdin=screen,
            stdout=screen,
            stderr=stack.enter_context(self._errors.open("wb")),
            cwd=folder,
            env=os.environ | {"TERM": "xterm"},
        )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        os.sched_setaffinity(self._process.pid, {TRACER_CPU})
        deadline = time.monotonic() + _PATIENCE_S
        while not ready.exists():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{view[0]} does not get ready: {self._errors.read_text()}")
            time.sleep(0.01)

    def cpu_s(self) -> float:
        if self._process.poll() is not None:
            raise SystemExit(f"the tracer has ended: {self._errors.read_text()}")
        return cpu_s(self._process.pid)

    def peak_mib(self) -> float:
        return memory_mib(self._process.pid)

    def catch_up(self) -> None:
        """Waits for a moment in which it is mostly asleep."""
        for _ in range(round(_PATIENCE_S / _TICK_S)):
            before = self.cpu_s()
            time.sleep(_TICK_S)
            if self.cpu_s() - before < _TICK_S / 10:
                return

    def terminate(self) -> tuple[float, float]:
        """Gives the seconds that it took to exit, and its peak memory in MiB."""
        ended, poller = syscall("pidfd_open", self._process.pid, 0), select.poll()
        poller.register(ended)
        began = time.perf_counter()
        self._process.send_signal(signal.SIGTERM)
        if not poller.poll(_PATIENCE_S * 1000):
            raise SystemExit(f"the tracer ignores SIGTERM for {_PATIENCE_S} s")
        exit_s = time.perf_counter() - began
        os.close(ended)
        _, status, usage = os.wait4(self._process.pid, 0)
        if status:
            raise SystemExit(f"the tracer failed: {self._errors.read_text()}")
        return exit_s, usage.ru_maxrss / 1024

    def lost(self) -> int:
        """By its last line. A tracer that loses events does less work than the load asked for."""
        return int(re.findall(r"([\d,]+) lost", self._errors.read_text())[-1].replace(",", ""))


class Figures(NamedTuple):
    start_cpu_s: float
    load_cpu_s: float
    peak_mib: float
    idle_percent: float
    exit_s: float
    lost: int


_HEADINGS = ["view", "start, CPU s", "load, CPU s", "peak MiB", "idle, % CPU", "exit s", "lost"]


def scrape() -> None:
    with closing(HTTPConnection(_METRICS, timeout=_PATIENCE_S)) as connection:
        connection.request("GET", "/metrics")
        connection.getresponse().read()


def measure(view: str, scene: Scene, idle_s: float) -> Figures:
    with ExitStack() as stack:
        tracer = Running(VIEWS[view], scene.namespaces, stack)
        started = tracer.cpu_s()
        scene.load()
        time.sleep(scene.lag_s)
        tracer.catch_up()
        if view == "serve":
            scrape()
        loaded, began = tracer.cpu_s(), time.monotonic()
        for tick in range(1, round(idle_s / _TICK_S) + 1):
            scene.tick()
            time.sleep(max(began + tick * _TICK_S - time.monotonic(), 0))
        idle = (tracer.cpu_s() - loaded) / (time.monotonic() - began)
        exit_s, peak_mib = tracer.terminate()
        return Figures(started, loaded - started, peak_mib, 100 * idle, exit_s, tracer.lost())


def compared(usual: Figures, large: Figures) -> list[str]:
    return [
        f"{a:,.{digits}f} / {b:,.{digits}f}" + (f" (x{b / a:.1f})" if a else "")
        for a, b, digits in zip(usual, large, (2, 2, 0, 1, 2, 0), strict=True)
    ]


@click.command()
@click.option("--scenario", "scenarios", type=click.Choice([*SCENARIOS]), multiple=True)
@click.option("--view", "views", type=click.Choice([*VIEWS]), multiple=True)
@click.option("--idle", default=3, type=click.IntRange(1, 60), help="Seconds.  [default: 3]")
def main(scenarios: Sequence[str], views: Sequence[str], idle: int) -> None:
    """Each cell has the figure at the usual size, at ten times it, and their ratio."""
    isolate()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for scenario in scenarios or SCENARIOS:
        make_scene, usual = SCENARIOS[scenario]
        rows = []
        for view in views or VIEWS:
            figures = []
            for size in (usual, 10 * usual):
                with make_scene(size) as scene:
                    figures.append(measure(view, scene, idle))
            rows.append([view, *compared(*figures)])
        print(f"{usual:,} / {10 * usual:,} {scenario}\n")
        print(tabulate(rows, _HEADINGS, tablefmt="github"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
