"""--control, --paused and cmtrace.window()."""

import socket
import stat

import pytest

import cmtrace
from cmtrace.run.control import send
from tests.live import loads
from tests.live.world import PORT
from tests.program import cmtrace as run

pytestmark = pytest.mark.native


@pytest.fixture
def path(tmp_path):
    return tmp_path / "control"


def connected(path):
    client = socket.socket(socket.AF_UNIX)
    client.connect(str(path))
    return client


@pytest.mark.parametrize("view", [["summary", "--by", "event"], ["trace"]], ids=lambda v: v[0])
def test_only_what_is_inside_a_window_counts(net, program, path, view):
    tracer = program.json(*view, "--events", "connect", "--control", path, "--paused")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for inside in (101, 53):
        net.client.call(loads.churn, PORT, 31)
        with cmtrace.window(path):
            net.client.call(loads.churn, PORT, inside)
    net.client.call(loads.churn, PORT, 31)
    assert sum(row.get("count", 1) for row in tracer.rows()) == 101 + 53
    assert not path.exists()


def test_dump_prints_the_table_before_it_answers(net, program, path):
    tracer = program.json("summary", "--by", "event", "--events", "accept", "--control", path)
    net.client.call(loads.churn, PORT, 7)
    send(path, "dump")
    assert tracer.out.read_text() == '{"event":"accept","count":7}\n'


def test_silent_rude_and_vanished_clients_stall_nothing(net, program, path):
    tracer = program.json("--events", "connect", "--control", path, "--paused")
    silent = [connected(path) for _ in range(100)]
    with connected(path) as rude, rude.makefile("rb") as answers:
        rude.sendall(b"\x1b[2Jplease\n")
        assert answers.readline().startswith(b"error: '\\x1b[2Jplease' is not one of enable")
    with connected(path) as endless:
        endless.sendall(bytes(10_000))
    with connected(path) as vanished:
        vanished.sendall(b"disable\n")
    with connected(path) as deaf:
        deaf.sendall(b"x\n" * 20_000)
        with cmtrace.window(path):
            net.client.call(loads.churn, PORT, 7)
    assert len(tracer.rows()) == 7
    for client in silent:
        client.close()


def test_a_stale_socket_is_replaced_and_a_live_one_or_a_file_is_not(program, path, tmp_path):
    first = program.start("--control", path)
    assert "a running program" in run("--control", path, *program.scope, status=2).stderr
    first.process.kill()
    first.process.wait()
    with pytest.raises(cmtrace.CmtraceError, match="no tracer answers"):
        send(path, "enable")
    program.start("--control", path)
    send(path, "enable")

    (tmp_path / "notes").write_text("kept")
    for option in ("--control", "--ready-file"):
        run(option, tmp_path / "notes", *program.scope, status=2)
    assert (tmp_path / "notes").read_text() == "kept"
