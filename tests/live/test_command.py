"""`-- COMMAND` behaves as the command would alone."""

import os
import pty
import signal
import stat
import subprocess
import sys

import pytest

from tests.live.world import PORT, eventually
from tests.program import cmtrace

pytestmark = pytest.mark.native

#: Names each signal, and makes a connect after it. It exits once its standard input has a line.
PATIENT = f"""
import os, signal, socket, sys
def note(number, _):
    socket.socket().connect_ex(("127.0.0.1", {PORT}))
    os.write(1, f"got {{signal.Signals(number).name}}\\n".encode())
for name in "INT TERM HUP QUIT USR1".split():
    signal.signal(signal.Signals["SIG" + name], note)
os.write(1, b"listening\\n")
sys.stdin.readline()
sys.exit(7)
"""
USUAL_SIGNALS = ["env", "--default-signal"]


def patient(net, program, *arguments, prefix=USUAL_SIGNALS, stdin=subprocess.PIPE, **popen):
    command = [sys.executable, "-c", PATIENT]
    tracer = net.near.inside(
        lambda: program.start(*arguments, prefix=prefix, command=command, stdin=stdin, **popen)
    )
    tracer.saying("listening")
    return tracer


def test_signals_are_passed_on_and_the_trace_lasts_as_long_as_the_command(net, program):
    tracer = patient(net, program, "--events", "connect")
    names = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1"]
    for name in names:
        tracer.process.send_signal(signal.Signals[name])
        tracer.saying(f"got {name}")
    with pytest.raises(subprocess.TimeoutExpired):  # longer than a trace's end gives a command
        tracer.process.wait(2)
    tracer.process.terminate()
    eventually(lambda: tracer.out.read_text().count("got SIGTERM") == 2)
    tracer.process.stdin.close()
    assert tracer.wait(7).count("ECONNREFUSED") == len(names) + 1


def test_ctrl_c_reaches_the_command_once_and_ends_nothing(net, program):
    keyboard, terminal = pty.openpty()
    prefix = ["setsid", "--ctty", *USUAL_SIGNALS]
    tracer = patient(net, program, "--events", "connect", prefix=prefix, stdin=terminal)
    tracer.freeze()  # so that a second SIGINT could not merge with the first
    os.write(keyboard, b"\x03")
    tracer.saying("got SIGINT")
    tracer.thaw()
    tracer.process.send_signal(signal.SIGUSR1)
    tracer.saying("got SIGUSR1")
    os.write(keyboard, b"\n")
    out = tracer.wait(7)
    assert (out.count("got SIGINT"), out.count("ECONNREFUSED")) == (1, 2)
    os.close(keyboard)
    os.close(terminal)


def test_a_command_that_drains_after_the_trace_is_waited_for(net, program):
    tracer = patient(net, program, "--count", "1", "--events", "connect")
    tracer.process.send_signal(signal.SIGUSR1)
    tracer.saying("got SIGTERM")
    tracer.process.stdin.close()
    tracer.wait(7)


def test_sigint_still_ends_the_trace_of_a_background_job(program):
    tracer = program.start(prefix=["env", "--ignore-signal=INT"], command=["sleep", "100"])
    tracer.stop(signal.SIGINT)


def test_a_failure_of_the_tracer_leaves_the_command_to_finish(net, program, tmp_path):
    os.mknod(tmp_path / "full", stat.S_IFCHR | 0o600, os.makedev(1, 7))
    tracer = patient(net, program, "--format", "json", "-o", tmp_path / "full")
    tracer.process.send_signal(signal.SIGUSR1)
    tracer.saying("goes on untraced")
    tracer.process.stdin.close()
    assert "SIGTERM" not in tracer.wait(125) and "No space left" in tracer.err.read_text()


@pytest.mark.parametrize(
    "command",
    [["grep", "^Sig[BI]", "/proc/self/status"], ["env"], ["ls", "/proc/self/fd"]],
    ids=["signals", "environment", "descriptors"],
)
def test_a_command_inherits_what_it_would_alone(command, tmp_path):
    odd = ["env", "-i", "--default-signal", "--ignore-signal=CHLD,HUP", "--block-signal=USR1"]
    prefix = ["sh", "-c", 'exec "$@" <&- 2>&- 7</dev/null', "sh", *odd]
    alone = subprocess.run([*prefix, *command], capture_output=True, text=True, check=True)
    assert cmtrace("-o", tmp_path / "out", "--", *command, prefix=prefix).stdout == alone.stdout


def test_a_status_is_given_even_if_sigchld_is_ignored():
    cmtrace("--", "sh", "-c", "exit 7", prefix=["env", "--ignore-signal=CHLD"], status=7)
