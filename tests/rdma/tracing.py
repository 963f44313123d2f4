"""Runs the command, and lets a test wait for its events."""

import itertools
import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.rdma.fabric import HERE
from tests.rdma.librdmacm import PATIENCE_S, Id

COMMAND = [sys.executable, "-m", "cmtrace"]
OUTCOMES = ("listen", "connect", "accept", "reject", "close")

ports = itertools.count(8000)


def pick(event, *names):
    return tuple(event.get(name) for name in names)


class Trace:
    """Of RDMA, as JSON. It is live once it is made."""

    def __init__(self, *options, patience_s=120):
        self.events = []
        self._changed = threading.Condition()
        with tempfile.TemporaryDirectory() as folder:
            ready = Path(folder, "ready")
            self.process = subprocess.Popen(
                [*COMMAND, "--proto=rdma", "--format=json", f"--ready-file={ready}", *options],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            deadline = time.monotonic() + patience_s
            while not ready.exists():
                if time.monotonic() > deadline:
                    self.process.kill()
                assert self.process.poll() is None, self.process.stderr.read()
                time.sleep(0.1)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.send_signal(signal.SIGINT)
        self._reader.join(PATIENCE_S)
        self.remarks = self.process.communicate(timeout=PATIENCE_S)[1]
        assert self.process.returncode == 0, self.remarks

    def matching(self, **fields):
        return [e for e in self.events if pick(e, *fields) == tuple(fields.values())]

    def wait(self, count=1, **fields):
        with self._changed:
            came = self._changed.wait_for(lambda: len(self.matching(**fields)) >= count, PATIENCE_S)
        assert came, f"no {count} of {fields}; the last were {self.events[-6:]}"
        return self.matching(**fields)

    def catch_up(self):
        """Waits for all that has happened so far, by making an event that comes after it."""
        port = next(ports)
        with Id() as marker:
            marker.connect(HERE, port).told()
        self.wait(event="connect", port=port)

    def only(self, **fields):
        """The one event with these fields."""
        self.wait(**fields)
        self.catch_up()
        [event] = self.matching(**fields)
        return event

    def story(self, **fields):
        """The kinds of the default events, in order."""
        return [e["event"] for e in self.matching(**fields) if e["event"] in OUTCOMES]

    def _read(self):
        for line in self.process.stdout:
            with self._changed:
                self.events.append(json.loads(line))
                self._changed.notify_all()
