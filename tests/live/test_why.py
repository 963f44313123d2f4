"""`why` on a live host, around a command and on recordings; and what else counts problems."""

import json
import os
import re
import resource
import sys
from pathlib import Path

import pytest

from tests.live import loads, traffic
from tests.live.test_harmless import abort, try_each
from tests.live.test_serve import get
from tests.live.world import PORT, SERVER, eventually
from tests.program import cmtrace, rows


def stopped(why):
    return [json.loads(line) for line in why.stop(status=3).splitlines()]


def use_descriptors(count):
    """It leaves a tenth free."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (count * 10 // 9, count * 10))
    while os.dup(0) < count - 1:
        pass


@pytest.mark.native
def test_a_death_comes_before_its_consequences_and_warnings_last(net, program, tmp_path):
    net.near.sysctl("ipv4/ip_local_port_range", "40000 40009")
    slow = net.actor(net.far, "slow")
    slow.listen(SERVER[4], 81, backlog=10)
    for _ in range(9):
        net.client.connect(SERVER[4], 81)
    slow.call(use_descriptors, 90)
    client, server = net.pair()
    why = program.json("why", "--duration", "1h")
    recorder = program.start("record", "--trigger", "problem", "-o", tmp_path / "kept.jsonl")
    traffic.ask(client, server)
    net.server.kill()
    traffic.close_at_the_end(client)
    assert net.client.call(loads.knock, SERVER[4], [PORT] * 30) == 30

    died, refused, *warnings = stopped(why)
    assert (died["cause"], died["pid"], died["count"]) == ("process_died", net.server.pid, 1)
    assert (refused["cause"], refused["count"], refused["follows"]) == ("no_listener", 30, 1)
    assert (refused["pid"], refused["raddr"], refused["port"]) == (net.client.pid, SERVER[4], PORT)
    assert f"(server, pid {net.server.pid}) was killed by SIGKILL" in refused["detail"]
    figures = {row["cause"]: (row["pid"], row["detail"].split()[:3]) for row in warnings}
    assert figures == {
        "accept_queue_full": (slow.pid, [str(net.far.ss()[81, 0]["recv_q"]), "of", "10"]),
        "fd_limit": (slow.pid, [str(len([*Path(f"/proc/{slow.pid}/fd").iterdir()])), "of", "100"]),
        "ports_exhausted": (net.client.pid, ["9", "of", "10"]),
    }
    assert all(row["warning"] for row in warnings)

    recorder.stop()
    later = rows("why", "--read", tmp_path / "kept.jsonl", status=3)
    assert [(row["cause"], row["count"]) for row in later[:2]] == [
        ("process_died", 1),
        ("no_listener", 30),
    ]


@pytest.mark.native
def test_a_command_keeps_its_status_and_one_with_no_connection_is_told_so(net):
    dial = f"import socket; socket.create_connection(('{SERVER[4]}', {PORT}))"
    command = [sys.executable, "-c", f"import sys; sys.excepthook = lambda *_: None; {dial}"]
    said = net.near.inside(lambda: cmtrace("why", "--", *command, status=1)).stdout
    assert said.startswith("1 problem") and "no_listener" in said and "no connection" not in said
    said = net.near.inside(lambda: cmtrace("why", "--", "sh", "-c", "exit 6", status=6)).stdout
    assert said.startswith("No problem") and "no connection at all" in said and "lookup" in said


@pytest.mark.native
def test_the_metric_of_problems_leaves_the_harmless_out(net, program):
    """So many fall back that the kernel counts most of them itself."""
    net.near.inside(lambda: program.start("serve", "--exclude-port", "9747"))
    client, server = net.pair()
    traffic.exchange(client, server)
    abort(client)
    net.server.listen(SERVER[4], 81, backlog=500)
    net.client.call(fall_back_often, 81, 300)
    net.client.call(loads.knock, SERVER[4], [82] * 2)

    def counts(metric, labels=""):
        series = (
            rf'cmtrace_{metric}_total{{cause="(\w+)",event="(\w+)",{labels}port="(\d+)".* (\d+)'
        )
        return {found[:3]: int(found[3]) for found in re.findall(series, get(net.near, 9747))}

    eventually(lambda: sum(counts("events", 'outcome="failed",').values()) == 2 + 600 + 4)
    assert counts("problems") == {("no_listener", kind, "82"): 2 for kind in ("connect", "reject")}


def fall_back_often(port, times):
    for _ in range(times):
        assert try_each([SERVER[6], SERVER[4]], port=port)


@pytest.mark.guest_only
@pytest.mark.whole_matrix
def test_conntrack_and_memory_are_nearly_full(net, program, conntrack_limit):
    net.far.firewall("input", "ct state new counter")
    net.server.listen(SERVER[4], PORT)
    for _ in range(9):
        net.client.call(traffic.write_until_timed_out, net.client.connect(SERVER[4], PORT))
    conntrack_limit.write_text("10")
    limits = Path("/proc/sys/net/ipv4/tcp_mem")
    before, pages = limits.read_text(), int(Path("/proc/net/sockstat").read_text().split()[13]) // 2
    try:
        limits.write_text(f"{pages} {pages} {pages * 100}")
        found = {row["cause"]: row for row in stopped(program.json("why", "--duration", "1h"))}
    finally:
        limits.write_text(before)
    assert found["conntrack_full"]["detail"].startswith("9 of 10 ")
    assert found["conntrack_full"]["netns"] == net.far.inode
    assert f" of {pages:,} pages" in found["tcp_memory"]["detail"]
