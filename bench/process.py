"""A tracer as a process: ours or a peer, measured from outside in the same way."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from bench.load import TRACER_CPU
from cmtrace.host.syscalls import libc

CMTRACE = str(Path(sys.executable).with_name("cmtrace"))
_PATIENCE_S = 120


def cpu_s(pid: int) -> float:
    """By the process's clock, which has the time of threads that have ended too."""
    clock = ctypes.c_int()
    if libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise SystemExit("the tracer has ended")
    return time.clock_gettime(clock.value)


def memory_mib(pid: int, field: str = "VmHWM") -> float:
    return _sum(field, Path(f"/proc/{pid}/status").read_text()) / 1024


def _sum(field: str, text: str) -> int:
    return sum(map(int, re.findall(rf"^{field}:\s+(\d+)", text, re.MULTILINE)))


class Tracer:
    """Running and ready once this is made: each of them waits in epoll when it is."""

    def __init__(self, argv: Sequence[str], output: Path) -> None:
        began = time.perf_counter()
        self._errors = tempfile.TemporaryFile("a+")  # noqa: SIM115
        with output.open("wb") as out:
            self._process = subprocess.Popen(
                argv,
                stdout=out,
                stderr=self._errors,
                preexec_fn=lambda: os.sched_setaffinity(0, {TRACER_CPU}),
            )
        self._proc = Path(f"/proc/{self._process.pid}")
        self.await_idle()
        self.ready_s = time.perf_counter() - began
        self._cpu_when_ready_s = self._cpu_s()

    def memory_mib(self, field: str = "VmHWM") -> float:
        return memory_mib(self._process.pid, field)

    def kernel_memory_mib(self) -> float:
        return _sum("memlock", self.descriptors()) / 2**20

    def bpf_time_s(self) -> float:
        """The kernel counts it only while BPF statistics are on."""
        return _sum("run_time_ns", self.descriptors()) / 1e9

    def missed_runs(self) -> int:
        """By cmtrace's own warnings."""
        self._errors.seek(0)
        warnings = self._errors.read().replace(",", "")
        return sum(map(int, re.findall(r"skipped (\d+) run", warnings)))

    def stop(self) -> float:
        """Gives the CPU time that it used between being ready and being done."""
        time.sleep(0.25)  # the peers have no way to say that they have drained, nor do they drain
        self.await_idle()
        used_s = self._cpu_s() - self._cpu_when_ready_s
        self._process.send_signal(signal.SIGINT)
        self._process.wait(_PATIENCE_S)
        return used_s

    def await_idle(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while (self._proc / "wchan").read_text() not in ("ep_poll", "do_epoll_wait"):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._process.kill()
                raise SystemExit(f"this does not get ready: {self._process.args!r}")
            time.sleep(0.001)

    def _cpu_s(self) -> float:
        return cpu_s(self._process.pid)

    def descriptors(self) -> str:
        """Each program and map once, however many descriptors it has."""
        texts = {}
        for path in self._proc.glob("fdinfo/*"):
            try:
                text = path.read_text()
            except FileNotFoundError:
                continue
            if "memlock" in text and (number := re.search(r"(prog|map)_id:\s+\d+", text)):
                texts[number[0]] = text
        return "".join(texts.values())
