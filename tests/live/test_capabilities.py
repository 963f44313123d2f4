"""What each capability gives, as docs/kernels.md says. The tracer is a user who is not root."""

import ctypes
import os
import re
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import cmtrace
from cmtrace.errors import Unavailable
from cmtrace.host.syscalls import libc
from cmtrace.rdma.host import LiveHost
from tests import program
from tests.live import loads
from tests.live.timeouts import overflow_conntrack
from tests.live.world import PORT, SERVER, brief, drained, only
from tests.rdma import fabric

pytestmark = pytest.mark.own_run

BITS = {
    "DAC_READ_SEARCH": 2,
    "SYS_PTRACE": 19,
    "SYS_ADMIN": 21,
    "SYSLOG": 34,
    "PERFMON": 38,
    "BPF": 39,
}
LEAST = "BPF PERFMON"
PARANOIA = Path("/proc/sys/kernel/perf_event_paranoid")
_KEEP_CAPABILITIES, _DUMPABLE, _NOBODY = 8, 4, 65534
_tracers = []


def become_nobody(names):
    libc.prctl(_KEEP_CAPABILITIES, 1)
    os.setgid(_NOBODY)
    os.setuid(_NOBODY)
    high, low = divmod(sum(1 << BITS[name] for name in names.split()), 1 << 32)
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    assert libc.capset(header, struct.pack("6I", low, low, 0, high, high, 0)) == 0
    libc.prctl(_DUMPABLE, 1)


def _start(options):
    try:
        _tracers.append(cmtrace.trace(**options))
    except Unavailable as error:
        return str(error)


def _finish():
    return drained(_tracers[0]), "\n".join(_tracers[0].notes)


class Tracer:
    """It runs in the client's namespace, so the server's is another one."""

    def __init__(self, net, capabilities, before=None, **options):
        self._actor = net.actor(net.near, "tracer")
        if before:
            self._actor.call(before)
        self._actor.call(become_nobody, capabilities)
        #: Why it did not start.
        self.refusal = self._actor.call(_start, {"hooks": "tracepoint"} | options)

    def finish(self):
        """Its events and its notes."""
        assert not self.refusal
        return self._actor.call(_finish)


@contextmanager
def paranoia(level):
    before = PARANOIA.read_text()
    PARANOIA.write_text(str(level))
    try:
        yield
    finally:
        PARANOIA.write_text(before)


@pytest.mark.parametrize("capabilities", ["BPF", "PERFMON"])
def test_one_of_the_two_is_not_enough(net, capabilities):
    assert Tracer(net, capabilities).refusal.startswith("needs root")


@pytest.mark.parametrize(
    ("capabilities", "hooks"), [(LEAST, "fentry"), (LEAST, "tracepoint"), ("SYS_ADMIN", "kprobe")]
)
def test_the_least_trace_tcp_and_say_what_they_lack(net, capabilities, hooks):
    tracer = Tracer(net, capabilities, hooks=hooks)
    net.client.call(loads.knock, SERVER[4], [PORT])
    events, notes = tracer.finish()
    connect = only(events, "connect")
    assert (brief(connect), connect.pid) == ("connect ECONNREFUSED no_listener", net.client.pid)
    assert len(re.findall("it lacks CAP_DAC_READ_SEARCH, .*CAP_SYS_PTRACE, so these", notes)) == 1


@pytest.mark.parametrize("more", ["SYS_PTRACE", "DAC_READ_SEARCH", "SYS_PTRACE DAC_READ_SEARCH"])
def test_the_owner_of_another_users_older_socket(net, more):
    client, server = net.pair()
    tracer = Tracer(net, f"{LEAST} {more}")
    client.close()
    server.recv(1)
    server.close()
    events, notes = tracer.finish()
    both = " " in more
    assert only(events, "close", role="server").pid == (net.server.pid if both else None)
    assert ("older sockets" in notes) != both


@pytest.mark.parametrize("more", ["SYS_ADMIN", "SYS_PTRACE", "SYS_ADMIN SYS_PTRACE"])
def test_an_older_listener_and_its_queue_in_another_namespace(net, more):
    net.server.listen(SERVER[4], PORT, backlog=0)
    tracer = Tracer(net, f"{LEAST} {more}")
    net.client.connect(SERVER[4], PORT)
    with pytest.raises(TimeoutError):
        net.client.connect(SERVER[4], PORT, timeout=0.3)
    events, notes = tracer.finish()
    both = " " in more
    seen = sum(event.count for event in events if brief(event) == "reject accept_queue_full")
    assert net.far.counter("TcpExtListenOverflows") > 0
    assert seen == net.far.counter("TcpExtListenOverflows") * both
    assert ("in other namespaces" in notes) != both


@pytest.mark.parametrize("hooks", ["kprobe", "syscall"])
def test_debian_keeps_perf_events_for_sys_admin_and_upstream_does_not(net, hooks):
    assert PARANOIA.read_text() == "3\n"
    assert "grant CAP_SYS_ADMIN" in Tracer(net, f"{LEAST} DAC_READ_SEARCH", hooks=hooks).refusal
    with paranoia(2):
        assert not Tracer(net, f"{LEAST} DAC_READ_SEARCH", hooks=hooks).refusal


def unmount_tracefs():
    os.unshare(os.CLONE_NEWNS)
    subprocess.run(["umount", "/sys/kernel/tracing"], check=True)


@pytest.mark.parametrize(
    ("capabilities", "before", "works"),
    [
        ("SYS_ADMIN", None, False),
        ("SYS_ADMIN DAC_READ_SEARCH", unmount_tracefs, True),
        ("SYS_ADMIN", unmount_tracefs, False),
        (f"{LEAST} DAC_READ_SEARCH", unmount_tracefs, False),
    ],
)
def test_syscall_hooks_need_to_read_tracefs_or_to_mount_it(net, capabilities, before, works):
    refusal = Tracer(net, capabilities, before, hooks="syscall").refusal
    assert not refusal if works else "tracefs" in refusal


@pytest.mark.parametrize(
    ("capabilities", "level", "seen"), [(LEAST, 3, False), (LEAST, 2, True), ("SYS_ADMIN", 3, True)]
)
def test_a_hook_in_a_module(net, conntrack_limit, capabilities, level, seen):
    """fentry needs the module's BTF, and a kprobe stands in where it is allowed."""
    with paranoia(level):
        tracer = Tracer(net, capabilities, hooks="fentry")
    overflow_conntrack(net, conntrack_limit)
    events, notes = tracer.finish()
    assert only(events, "connect", ok=False).cause == (
        "conntrack_full" if seen else "firewall_drop"
    )
    assert ("unseen: conntrack_full" in notes) != seen


def module_of(address):
    return LiveHost(None).module_at(address)


def test_rdma(net):
    fabric.shell("modprobe rdma_cm")
    symbols = Path("/proc/kallsyms").read_text()
    address = int(re.search(r"^(\w+) . ib_cm_listen\t", symbols, re.M)[1], 16)
    try:
        assert "RDMA is not traced: a module's BTF" in Tracer(net, LEAST).finish()[1]
        for capabilities, name in (("SYS_ADMIN", None), ("SYS_ADMIN SYSLOG", "ib_cm")):
            assert ("CAP_SYSLOG" in Tracer(net, capabilities, proto="rdma").finish()[1]) != bool(
                name
            )
            reader = net.actor(net.near, "reader")
            reader.call(become_nobody, capabilities)
            assert reader.call(module_of, address) == name
    finally:
        net.kill_actors()
        fabric.remove()


def test_demo_says_what_it_lacks():
    least = ["setpriv", "--bounding-set=-all,+bpf,+perfmon"]
    said = program.cmtrace("demo", "--hooks", "tracepoint", prefix=least, status=1).stderr
    assert "the demo needs CAP_SYS_ADMIN" in said
