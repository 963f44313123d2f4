"""Hosts that differ from the usual one. A trace there is right, or says what it cannot see."""

import re
import sys

import pytest

import cmtrace
from cmtrace.errors import Unavailable
from cmtrace.host import cgroups
from cmtrace.loader import hooks, objects, probes
from cmtrace.loader.btf import KERNEL_BTF
from tests import program as command
from tests.live import loads
from tests.live.containers import CONTAINER
from tests.live.world import PORT, SERVER, drained, only
from tests.program import findings, hiding
from tests.unit.test_probes import functions

NO_CGROUPS = hiding("umount -a -t cgroup,cgroup2")
LEAST = ["setpriv", "--bounding-set=-all,+bpf,+perfmon"]


def knock(net, actor=None):
    assert (actor or net.client).call(loads.knock, SERVER[4], [PORT]) == 1


@pytest.mark.native
def test_no_cgroups(net, program):
    tracer = program.json("--events", "connect", prefix=NO_CGROUPS)
    knock(net)
    assert [(row["pid"], row["cgroup"]) for row in tracer.rows()] == [(net.client.pid, None)]
    assert tracer.err.read_text().count("neither cgroup2 nor") == 1
    for option in (["--container", CONTAINER], ["--unit", "nginx"]):
        said = command.cmtrace(*option, *program.scope, prefix=NO_CGROUPS, status=2).stderr
        assert "mount cgroup2" in said
    row = findings(prefix=NO_CGROUPS)["cgroups"]
    assert not row["available"] and "neither cgroup2 nor" in row["reason"]


@pytest.mark.parametrize("mount", ["own", "hosts"])
def test_in_a_cgroup_namespace_paths_are_those_of_the_mount(net, program, container_cgroup, mount):
    """The service's cgroup is removed and made again, as at a restart."""
    top, service = cgroups.Tree().point, container_cgroup / f"service-{mount}"
    service.mkdir()
    prefix = ["sh", "-c", f'echo $$ > {container_cgroup}/cgroup.procs && exec "$@"', "sh"]
    prefix += ["unshare", "--cgroup"]
    path = str(service).removeprefix(top)
    if mount == "own":
        prefix += hiding(f"umount {top} && mount -t cgroup2 none {top}")
        path = f"/{service.name}"

    (service / "cgroup.procs").write_text(str(net.client.pid))
    client, server = net.pair()
    tracer = program.json("--cgroup", path, "--events", "connect,close", prefix=prefix)
    client.close()
    server.recv(1)
    server.close()
    net.listener.close()
    net.client.kill()
    service.rmdir()
    service.mkdir()
    restarted = net.actor(net.near, "restarted")
    (service / "cgroup.procs").write_text(str(restarted.pid))
    knock(net, restarted)
    knock(net, net.actor(net.near, "bystander"))
    seen = [(row["comm"], row["cgroup"]) for row in tracer.rows()]
    assert seen == [("client", path), ("restarted", path)]
    assert ("only a part of the cgroup tree" in tracer.err.read_text()) == (mount == "own")


@pytest.mark.native
def test_a_user_namespace_is_not_root(program):
    prefix = ["unshare", "--map-root-user"]
    assert "user namespace" in command.cmtrace(*program.scope, prefix=prefix, status=1).stderr
    assert not findings(prefix=prefix, status=1)["privileges"]["available"]


@pytest.mark.native
def test_doctor_has_a_row_for_each_capability_that_is_missing():
    missing = {check for check in findings(prefix=LEAST) if check.startswith("CAP_")}
    assert missing == {"CAP_SYS_ADMIN", "CAP_SYS_PTRACE", "CAP_DAC_READ_SEARCH", "CAP_SYSLOG"}


@pytest.mark.native
def test_a_kernel_without_mptcp_needs_no_sys_admin(net, program, tmp_path):
    """Renaming its types is what makes libbpf look for them in the modules."""
    (tmp_path / "btf").write_bytes(KERNEL_BTF.read_bytes().replace(b"mptcp", b"other"))
    prefix = hiding(f"mount --bind {tmp_path}/btf {KERNEL_BTF}") + LEAST
    tracer = program.json("--hooks", "tracepoint", "--events", "connect", prefix=prefix)
    knock(net)
    assert [row["cause"] for row in tracer.rows()] == ["no_listener"]


@pytest.mark.native
def test_a_refusal_by_the_verifier_is_one_line_that_calls_it_our_bug(program, tmp_path):
    reads_no_register = bytes.fromhex("bf50000000000000")
    for path in objects.DIRECTORY.glob("tcp.*.o"):
        code = next(code for name, _, code in functions(path) if name.startswith("inet_sock_set"))
        broken = path.read_bytes().replace(code, reads_no_register + code[8:])
        (tmp_path / path.name).write_bytes(broken)
    script = "import sys, cmtrace.cli, cmtrace.loader.objects as objects\n"
    script += f"objects.DIRECTORY = objects.Path({str(tmp_path)!r})\n"
    script += "cmtrace.cli.main(sys.argv[2:])"
    broken = {"prefix": ["env", f"TMPDIR={tmp_path}", sys.executable, "-c", script], "status": 1}

    (line,) = command.cmtrace(*program.scope, **broken).stderr.splitlines()
    (log,) = tmp_path.glob("*.log")
    assert re.fullmatch(f"cmtrace: a bug in cmtrace .* report it, with the log in {log}", line)
    assert "R5 !read_ok" in log.read_text() and log.stat().st_mode & 0o077 == 0
    row = findings(**broken)["tracing"]
    assert not row["available"] and "a bug in cmtrace" in row["reason"]


def divert(monkeypatch, function, other):
    """Has the hooks on one kernel function attach to another."""

    def attach(hook, program):
        return hooks.attach(
            hook._replace(target=other) if hook.target == function else hook, program
        )

    monkeypatch.setattr(probes, "attach", attach)


@pytest.mark.guest_only
def test_a_hook_that_attaches_and_never_runs_is_not_used(monkeypatch):
    """That is what a kernel does whose compiler has inlined the function."""
    divert(monkeypatch, "__sys_bind", "tcp_abort")
    with pytest.raises(Unavailable, match=r"kprobe __sys_bind never runs for bind\(\)"):
        cmtrace.trace(hooks="kprobe")


@pytest.mark.guest_only
def test_a_hook_that_the_kernel_lacks_gives_one_note(net, monkeypatch):
    divert(monkeypatch, "tcp_v6_connect", "no_such_function")
    with cmtrace.trace(hooks="kprobe") as tracer:
        knock(net)
        assert only(drained(tracer), "connect").cause == "no_listener"
    (note,) = tracer.notes
    assert "tcp_v6_connect" in note and note.endswith("unseen: some causes over IPv6")


def test_it_says_so_if_a_reset_for_a_closed_port_goes_unseen(net):
    with cmtrace.trace(netns=net.far.inode, events="message", hooks="tracepoint") as tracer:
        knock(net)
        seen = [event for event in drained(tracer) if event.message == "RST"]
    assert net.far.counter("TcpOutRsts") == 1
    assert len(seen) + sum("every reset" in note for note in tracer.notes) == 1
