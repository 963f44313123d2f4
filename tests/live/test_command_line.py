"""The program itself: commands, signals, output, and hosts that cannot trace."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.live import loads
from tests.live.world import PORT, SERVER, eventually
from tests.program import CMTRACE, cmtrace, findings, hiding, rows

pytestmark = pytest.mark.native

NO_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def test_a_command_is_traced_and_gives_its_status(net):
    curl = ["curl", "--noproxy", "*", "-s", f"http://127.0.0.1:{PORT}"]
    (event,) = net.near.inside(lambda: rows("trace", "--", *curl, status=7))
    assert (event["comm"], event["errno"], event["cause"]) == (
        "curl",
        "ECONNREFUSED",
        "no_listener",
    )


@pytest.mark.parametrize(
    ("command", "status"),
    [(["no-such-program"], 127), (["/etc/passwd"], 126), (["sh", "-c", "kill -9 $$"], 137)],
)
def test_a_command_that_cannot_run_or_is_killed(command, status):
    assert cmtrace("--format", "json", "--", *command, status=status).stdout == ""


def test_a_command_runs_as_the_caller_of_sudo_and_keeps_off_the_data():
    env = os.environ | {"SUDO_UID": "65534", "SUDO_GID": "65534"}
    result = cmtrace("--format", "json", "--", "sh", "-c", "echo uid $(id -u)", env=env)
    assert "uid 65534" in result.stderr and result.stdout == ""


def test_a_command_does_not_start_if_the_tracer_cannot(tmp_path):
    cmtrace("--", "touch", tmp_path / "ran", prefix=NO_CAPABILITIES, status=125)
    assert not (tmp_path / "ran").exists()


def test_a_command_that_outlives_the_duration_is_ended():
    banner, *others = cmtrace("--duration", "0.1s", "--", "sleep", "1000").stderr.splitlines()
    assert len(banner) <= 80 and any("0 events" in line for line in others)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_drains_what_is_pending(net, program, number):
    tracer = program.start("--events", "connect", "--format", "csv")
    tracer.freeze()
    loads.exchange(net, SERVER[4], PORT, 11)
    assert len(tracer.stop(number).splitlines()) == 1 + 11
    assert "11 events" in tracer.err.read_text()


def test_count_and_output(net, program, tmp_path):
    tracer = program.start("--count", "5", "-o", tmp_path / "five")
    loads.exchange(net, SERVER[4], PORT, 11)
    assert tracer.wait() == ""
    heading, *lines = (tmp_path / "five").read_text().splitlines()
    assert heading.split()[:2] == ["TIME", "PID"] and len(lines) == 5


def test_a_closed_pipe_ends_the_run_quietly(net, program):
    tracer = program.start(stdout=subprocess.PIPE)
    tracer.process.stdout.close()
    loads.exchange(net, SERVER[4], PORT, 1)
    tracer.wait()
    assert "rror" not in tracer.err.read_text()


def bpf_programs(pid):
    texts = [path.read_text() for path in Path(f"/proc/{pid}/fdinfo").iterdir()]
    lines = [line for text in texts for line in text.splitlines()]
    return {int(line.split()[1]) for line in lines if line.startswith("prog_id:")}


def test_nothing_stays_attached_or_mounted_after_sigkill(program):
    def loaded():
        listed = subprocess.run(["bpftool", "-j", "prog"], capture_output=True, check=True)
        return {each["id"] for each in json.loads(listed.stdout)}

    mounts = Path("/proc/self/mounts").read_text()
    tracer = program.start("--hooks", "syscall")
    ours = bpf_programs(tracer.pid)
    assert ours and ours <= loaded()
    tracer.process.kill()
    eventually(lambda: not ours & loaded(), "the programs to go")
    assert Path("/proc/self/mounts").read_text() == mounts


def test_without_privilege(program):
    assert "needs root: " in cmtrace(*program.scope, prefix=NO_CAPABILITIES, status=1).stderr
    assert "needs root" in cmtrace("doctor", prefix=NO_CAPABILITIES, status=1).stdout


def test_without_btf(program):
    prefix = hiding("mount -t tmpfs none /sys/kernel/btf")
    result = cmtrace("--engine", "libbpf", *program.scope, prefix=prefix, status=1)
    assert "no BTF" in result.stderr and "--engine bcc" in result.stderr
    prefix = ["env", "BCC_KERNEL_SOURCE=/nowhere", *prefix]
    assert "install linux-headers" in cmtrace(*program.scope, prefix=prefix, status=1).stderr


def test_without_libbpf(program):
    prefix = hiding("mount --bind /dev/null $(realpath /usr/lib/*/libbpf.so.1)")
    assert "install libbpf1" in cmtrace(*program.scope, prefix=prefix, status=1).stderr


def test_doctor_agrees_with_what_works(program):
    found = findings()
    assert found["tracepoint hooks"]["available"]
    for hooks in ("fentry", "kprobe", "syscall"):
        finding = found[f"{hooks} hooks"]
        arguments = ["--hooks", hooks, "--duration", "1ms", *program.scope]
        said = cmtrace(*arguments, status=0 if finding["available"] else 1).stderr
        assert (f"with {hooks} hooks" if finding["available"] else finding["remedy"]) in said


def test_demo_shows_its_causes_and_leaves_nothing():
    def leftovers():
        return Path("/proc/self/mounts").read_text(), Path("/proc/net/dev").read_text().count("\n")

    before = leftovers()
    stream, why = cmtrace("demo").stdout.split("`cmtrace why`")
    causes = {line.split()[-1] for line in why.splitlines() if line[:1].isdigit()}
    assert causes >= {"no_listener", "no_route", "address_in_use", "unread_data", "fd_limit"}
    assert len(causes) >= 6 and "port 5432 is open on 127.0.0.1 only (database, pid" in stream
    assert leftovers() == before


def test_a_wheel_works_outside_the_checkout(tmp_path):
    """The wheel is built from the files that git has, with no compiler on the path."""
    checkout = Path(__file__).parents[2]
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(checkout, source, ignore=shutil.ignore_patterns(".*", "_bpf", "__pycache__"))
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [*pip, "--target", target, source], check=True, env={"PATH": "", "HOME": tmp_path}
    )
    assert len(list(target.glob("cmtrace/_bpf/*.o"))) == 5
    env = os.environ | {"PYTHONPATH": str(target)}
    script = "import cmtrace.cli as c, sys; print(c.__file__, file=sys.stderr); c.main()"
    command = [sys.executable, "-c", script, "--", "true"]
    result = subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, check=True)
    assert str(target) in result.stderr and "tracing TCP" in result.stderr


def test_shell_completion():
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        env = os.environ | words | {"_CMTRACE_COMPLETE": "bash_complete"}
        said = subprocess.run([CMTRACE], env=env, capture_output=True, text=True, check=True).stdout
        return [line.partition(",")[2] for line in said.splitlines()]

    assert complete("cmtrace sum") == ["summary"]
    assert complete("cmtrace --fail") == ["--failed"]
    assert complete("cmtrace -4 --cause refused,no_li") == ["refused,no_listener"]
    assert complete("cmtrace summary --by com") == ["comm", "comm_id"]
    assert complete("cmtrace trace --fields time,container_") == ["time,container_name"]
