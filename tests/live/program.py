"""Runs the installed cmtrace, always limited to the test's own namespaces."""

import json
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.live.actors import PATIENCE_S
from tests.live.world import eventually
from tests.program import CMTRACE


def flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


class Running:
    def __init__(self, argv, stem, patience_s=PATIENCE_S, command=(), **popen):
        self.out, self.err, ready = (stem.with_suffix(s) for s in (".out", ".err", ".ready"))
        with self.out.open("wb") as out, self.err.open("wb") as err:
            popen = {"stdout": out, "stderr": err} | popen
            argv = [*map(str, argv), "--ready-file", ready, *(command and ["--", *command])]
            self.process = subprocess.Popen(argv, **popen)
        self.pid = self.process.pid
        eventually(
            lambda: ready.exists() or self.process.poll() is not None, "the tracer", patience_s
        )
        assert ready.exists(), self.err.read_text()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        with open(f"/proc/{self.pid}/stat") as stat:  # noqa: PTH123
            eventually(lambda: stat.seek(0) == 0 and ") T " in stat.read())

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def runs_at(self, tracepoint):
        """Of its programs there, by the kernel's count. That needs enable_statistics()."""
        files = []
        for info in Path(f"/proc/{self.pid}/fdinfo").iterdir():
            with suppress(FileNotFoundError):
                files.append(dict(re.findall(r"(\w+):\s+(\S+)", info.read_text())))
        attached = {each["prog_id"] for each in files if each.get("tp_name") == tracepoint}
        assert attached, f"it has no program at {tracepoint}"
        runs = {each["prog_id"]: int(each["run_cnt"]) for each in files if "run_cnt" in each}
        return sum(runs[program] for program in attached)

    def saying(self, text):
        eventually(lambda: text in self.out.read_text() + self.err.read_text(), repr(text))

    def wait(self, status=0):
        assert self.process.wait(PATIENCE_S) == status, self.err.read_text()
        assert "Traceback" not in self.err.read_text()
        return self.out.read_text()

    def stop(self, number=signal.SIGINT, status=0):
        self.process.send_signal(number)
        self.thaw()
        return self.wait(status)

    def rows(self):
        return [json.loads(line) for line in self.stop().splitlines()]


class Programs:
    def __init__(self, world, folder):
        self.scope = ["--netns", f"{world.near.inode},{world.far.inode}"]
        self._folder, self._started = folder, []

    def start(self, *arguments, scope=None, prefix=(), **popen):
        argv = [*prefix, CMTRACE, *arguments, *(scope or self.scope)]
        self._started.append(Running(argv, self._folder / f"run{len(self._started)}", **popen))
        return self._started[-1]

    def json(self, *arguments, **options):
        return self.start(*arguments, "--format", "json", **options)

    def skips_reported(self):
        said = "".join(each.err.read_text() for each in self._started).replace(",", "")
        return sum(map(int, re.findall(r"the kernel skipped (\d+) run", said)))

    def close(self):
        for each in self._started:
            each.process.kill()
            each.process.wait()
