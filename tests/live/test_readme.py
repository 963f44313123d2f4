"""Each cmtrace command in the README, as it is written there: with no filter of the tests'."""

import fcntl
import os
import pty
import re
import shlex
import struct
import termios
import threading
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from tests.live import loads
from tests.live.program import Running
from tests.live.world import PORT, SERVER, eventually
from tests.program import CMTRACE, cmtrace

pytestmark = pytest.mark.own_run

README = (Path(__file__).parents[2] / "README.md").read_text()
LINES = re.findall(
    r"^(?:\$ )?(?:sudo )?cmtrace (.*?) *(?:#.*)?$", "".join(README.split("```")[1::2]), re.M
)
COMMANDS = {line.split()[0]: shlex.split(line) for line in LINES}


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = []

    def start(arguments, **popen):
        started.append(Running([CMTRACE, *arguments], tmp_path / "run", **popen))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.wait()


def traffic(net):
    """One refused connect, two good ones, and a bystander's refused one."""
    assert net.client.call(loads.knock, SERVER[4], [PORT]) == 1
    loads.exchange(net, SERVER[4], PORT, 2)
    assert net.actor(net.near, "bystander").call(loads.knock, SERVER[4], [81]) == 1


def test_demo():
    shown = cmtrace(*COMMANDS["demo"]).stdout
    for words in ("EADDRINUSE address_in_use", "is open on 127.0.0.1 only", "8 bytes unread"):
        assert words in shown and words in README


def test_why(net, start):
    why = start(COMMANDS["why"])
    traffic(net)
    shown = why.wait(status=3)
    assert shown.startswith("2 problems") and f"client (pid {net.client.pid})" in shown


def test_port(net, start):
    tracer = start(COMMANDS["--port"])
    traffic(net)
    shown = tracer.stop()
    assert shown.count(" connect ") == 3 and "ECONNREFUSED" in shown and "bystander" not in shown
    assert "unseen" not in tracer.err.read_text()


def test_pid(net, start):
    tracer = start([net.client.pid if word == "812" else word for word in COMMANDS["--pid"]])
    traffic(net)
    (line,) = [line for line in tracer.stop().splitlines() if "ECONNREFUSED" in line]
    assert f"{net.client.pid} " in line and f":{PORT} " in line


def test_sockets(net):
    client, _ = net.pair()
    shown = cmtrace(*COMMANDS["sockets"]).stdout
    assert shown.count(f":{client.port} ") == 2 and f"server, pid {net.server.pid}" in shown


def test_latency(net, tmp_path):
    net.server.listen(SERVER[4], PORT)
    connect = f": 3<>/dev/tcp/{SERVER[4]}/{PORT}\n"
    (tmp_path / "benchmark").write_text("#!/bin/bash\n" + connect * 3)
    (tmp_path / "benchmark").chmod(0o755)
    shown = net.near.inside(lambda: cmtrace(*COMMANDS["latency"], cwd=tmp_path)).stdout
    assert re.search(r" handshake +3 ", shown) and re.search(r" setup +3 ", shown)


def test_top(net, start):
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("HH4x", 30, 120))
    screen = bytearray()

    def watch():
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen.extend(chunk)

    threading.Thread(target=watch, daemon=True).start()
    terminal = os.environ | {"TERM": "xterm"}
    tracer = start(COMMANDS["top"], stdin=theirs, stdout=theirs, env=terminal)
    os.close(theirs)
    traffic(net)
    counts = b"2 connects, 2 accepts, 4 failed"  # each refusal fails at both ends
    eventually(lambda: counts in screen and b"no_listener" in screen, "the counts")
    os.write(ours, b"q")
    tracer.wait()
    os.close(ours)


def test_record_and_timeline(net, start):
    recorder = start(COMMANDS["record"])
    traffic(net)
    recorder.stop()
    shown = cmtrace(*COMMANDS["timeline"], prefix=["setpriv", "--bounding-set=-all"]).stdout
    assert "no_listener" in shown and f":{PORT}" in shown


def test_serve(net, start):
    def refused():
        with urllib.request.urlopen("http://127.0.0.1:9747/metrics") as answer:
            series = rf'cause="no_listener",event="connect",outcome="failed",port="{PORT}".* 1.0'
            return re.search(series, answer.read().decode())

    tracer = start(COMMANDS["serve"])
    traffic(net)
    eventually(refused, "the refused connect's count")
    tracer.stop()


def test_doctor():
    rows = dict(
        re.findall(r"^(\S.*?) +((?:un)?available)", cmtrace(*COMMANDS["doctor"]).stdout, re.M)
    )
    lacking = {"RDMA", *["fentry hooks"] * (os.uname().machine == "aarch64")}
    assert {check for check, word in rows.items() if word == "unavailable"} == lacking
    assert rows.keys() >= {"BCC", "cgroups", "kprobe hooks", "syscall hooks", "tracing"}
