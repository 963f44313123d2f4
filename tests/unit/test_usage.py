"""Bad values are refused before anything needs a privilege."""

import pytest
from click.testing import CliRunner

from cmtrace.cli import main
from cmtrace.model.containers import identify


def invoke(line):
    return CliRunner().invoke(main, line.split())


@pytest.mark.parametrize(
    ("line", "quoted"),
    [
        ("--port 70000", "'70000'"),
        ("--port 80,,90", "'80,,90'"),
        ("--lport 9010-9000", "9000-9010"),
        ("--rport htttp", "'htttp'"),
        ("--addr 10.0.0.300", "'10.0.0.300'"),
        ("--netns nowhere", "'nowhere'"),
        ("--netns /etc/passwd", "'/etc/passwd'"),
        ("--events conect", "did you mean connect?"),
        ("--cause nolistener", "no_listener"),
        ("--pid nginx", "--comm"),
        ("--pid 4194303", "4194303"),
        ("--uid no-such-user", "'no-such-user'"),
        ("--container web/1", "'web/1'"),
        ("--container 0123456789ab", "'0123456789ab'"),
        ("--pod a/b/c", "NAMESPACE/NAME"),
        ("--unit backup.timer", "the service that it starts"),
        ("--errno econrefused", "did you mean ECONNREFUSED?"),
        ("--errno 0", "'0'"),
        ("--exclude-addr nowhere", "'nowhere'"),
        ("--since 14:37", "--read"),
        ("--read - --since 25:00", "'25:00'"),
        ("--duration soon", "'soon'"),
        ("--count 0", "'0'"),
        ("--buffer-size 5G", "'5G'"),
        ("--hooks magic", "'magic'"),
        ("--paused", "--control"),
        ("--since 10m", "--read"),
        ("--read nowhere.jsonl", "'nowhere.jsonl'"),
        pytest.param(f"--read {'n' * 300}", "cannot read 'nnn", id="a path that stat refuses"),
        pytest.param(f"--read - -o {'n' * 300}", "cannot create 'nnn", id="such an output"),
        ("--read - --hooks kprobe", "--hooks"),
        ("--pid 1 -- true", "'true'"),
        ("--port 80 summary", "'summary'"),
        ("sumary", "did you mean summary?"),
        ("summary --by proces", "'proces'"),
        ("summary --by comm --sort pid", "'pid'"),
        ("summary --sum comm", "'comm'"),
        ("summary --by rtt_ns --sum rtt_ns", "'rtt_ns'"),
        ("--stall 1ms", "'1ms'"),
        ("--read - --stall 1s", "--stall"),
        ("--events socket", "'socket'"),
        ("sockets --state openn", "'OPENN'"),
        ("sockets --by queue_ns", "'queue_ns'"),
        ("sockets --sort count", "'count'"),
        ("sockets --since 10m", "--read"),
        ("record -o x --trigger boom", "'boom'"),
        ("record -o x --before 1s", "--trigger"),
        ("record -o x --max-files 2", "--max-size"),
        ("serve --listen nowhere", "'nowhere'"),
        ("--fields time,cuase", "did you mean cause?"),
        ("summary --json --format csv", "'csv'"),
        ("doctor --json --format text", "'text'"),
        ("-c 0", "'0'"),
        ("explain fallbak", "did you mean fallback?"),
        ("explain the printer is on fire", "'the printer is on fire'"),
        ("explain no_listner", "did you mean no_listener?"),
    ],
)
def test_bad_usage(line, quoted):
    result = invoke(line)
    assert result.exit_code == 2 and quoted in result.output, result.output


@pytest.mark.parametrize("command", ["", *main.commands])
def test_help_has_examples(command):
    assert "  Example" in invoke(f"{command} --help").output


ID = "c0ffee12" * 8
POD = "0d5e3f1a-7c44-4b6e-9a10-2f8e6b1c9d07"
SLICE = f"/kubepods.slice/kubepods-pod{POD.replace('-', '_')}.slice"


@pytest.mark.parametrize(
    ("cgroup", "expected"),
    [
        (f"/system.slice/docker-{ID}.scope", (ID, None)),
        (f"/docker/{ID}", (ID, None)),
        (f"/machine.slice/libpod-{ID}.scope/container", (ID, None)),
        (f"{SLICE}/crio-{ID}.scope", (ID, POD)),
        (f"{SLICE}/cri-containerd-{ID}.scope", (ID, POD)),
        (f"/kubepods/burstable/pod{POD}/{ID}", (ID, POD)),
        (f"/machine.slice/libpod-conmon-{ID}.scope", (None, None)),
        ("/system.slice/docker.service", (None, None)),
    ],
)
def test_containers_by_their_cgroups(cgroup, expected):
    assert identify(cgroup) == expected
