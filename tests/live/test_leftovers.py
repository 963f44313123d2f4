"""A run removes only what it made, and one that fails to start leaves every file as it was."""

import os
import select
import socket
import stat
import subprocess

import pytest

from cmtrace.run.control import send
from tests.live import loads
from tests.live.world import PORT
from tests.program import CMTRACE, cmtrace

pytestmark = pytest.mark.native


def test_a_device_or_a_fifo_is_not_rotated(net, program, tmp_path):
    null, fifo = tmp_path / "null", tmp_path / "fifo"
    os.mknod(null, stat.S_IFCHR | 0o600, os.makedev(1, 3))
    os.mkfifo(fifo)
    for path in (null, fifo):
        arguments = ["record", "-o", path, "--max-size", "4K", "--max-files", "2", *program.scope]
        assert "cannot be rotated" in cmtrace(*arguments, status=2).stderr
    cmtrace("record", "-o", null, "--duration", "1ms", *program.scope)
    assert null.is_char_device() and fifo.is_fifo()


@pytest.mark.parametrize(
    ("ending", "status"),
    [(["--ready-file", "no/ready"], 2), (["--ready-file", "ready", "--", "no-such-program"], 127)],
    ids=["ready file", "command"],
)
def test_a_failed_start_leaves_nothing(program, tmp_path, ending, status):
    (tmp_path / "old").write_text("precious")
    for view in (["record", "-o", "new"], ["trace", "-o", "new"], ["trace", "-o", "old"]):
        cmtrace(*view, "--control", "control", *program.scope, *ending, status=status, cwd=tmp_path)
        assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
            ("old", "precious")
        ]


def test_a_ready_file_is_never_a_link(program, tmp_path):
    (tmp_path / "empty").touch()
    for target in ("empty", "nowhere"):
        (link := tmp_path / f"to-{target}").symlink_to(target)
        cmtrace("--ready-file", link, "--duration", "1ms", *program.scope, status=2)
        assert link.is_symlink()


def test_a_tracer_leaves_the_socket_that_has_taken_its_path(program, tmp_path):
    path = tmp_path / "control"
    first = program.start("--control", path)
    path.unlink()
    second = program.start("--control", path)
    first.stop()
    send(path, "enable")
    second.stop()
    assert not path.exists()


def test_another_programs_socket_is_not_even_connected_to(program, tmp_path):
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(tmp_path / "other"))
        arguments = ["--control", tmp_path / "other", "--duration", "1ms", *program.scope]
        cmtrace(*arguments, status=2)  # it does not listen yet
        other.listen()
        cmtrace(*arguments, status=2)
        assert select.select([other], [], [], 0)[0] == []


@pytest.mark.parametrize("view", ["trace", "record"])
def test_a_fifo_without_a_reader_obeys_the_duration(program, tmp_path, view):
    os.mkfifo(tmp_path / "fifo")
    arguments = [view, "-o", tmp_path / "fifo", "--duration", "0.1s", *program.scope]
    assert "start its reader" in cmtrace(*arguments, status=1).stderr


@pytest.mark.parametrize(("command", "status"), [([], 1), (["--", "touch", "ran"], 125)])
def test_a_fifo_without_a_reader_obeys_sigterm(program, tmp_path, command, status):
    os.mkfifo(tmp_path / "fifo")
    argv = [CMTRACE, "-o", "fifo", *program.scope, *command]
    with subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as tracer:
        try:
            assert any("tracing TCP" in line for line in tracer.stderr)
            tracer.terminate()
            assert tracer.wait(30) == status and "start its reader" in tracer.stderr.read()
        finally:
            tracer.kill()
    assert not (tmp_path / "ran").exists()


def test_the_banner_stays_out_of_the_data_if_standard_error_is_closed(net, program):
    tracer = program.json("--events", "connect", prefix=["sh", "-c", 'exec "$@" 2>&-', "sh"])
    net.client.call(loads.churn, PORT, 3)
    assert [row["event"] for row in tracer.rows()] == ["connect"] * 3


@pytest.mark.parametrize("limit", [5, 7, 12, 24])
def test_running_out_of_descriptors_is_named(program, tmp_path, limit):
    arguments = ["record", "-o", tmp_path / "run", "--duration", "1ms", *program.scope]
    said = cmtrace(*arguments, prefix=["prlimit", f"--nofile={limit}"], status=1).stderr
    assert "ulimit -n" in said and not (tmp_path / "run").exists()
