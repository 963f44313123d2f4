"""Under load, and when things go wrong around it, the counts still add up."""

import csv
import json
import os
import subprocess
import threading
from collections import Counter

import pytest

import cmtrace
from tests.live import loads
from tests.live.servers import HTTP_PORT, Nginx
from tests.live.world import PORT, SERVER, eventually, failing_with

pytestmark = pytest.mark.native


def totals(rows):
    counts = Counter()
    for row in rows:
        counts[row["event"]] += row.get("count", 1)
    return counts


def made(connections):
    """What loads.churn makes."""
    return {
        "listen": 1,
        "connect": connections,
        "accept": connections,
        "close": 2 * connections + 1,
    }


def test_shown_and_lost_add_up_after_sigstop(net, program, variant):
    tracer = program.json("--buffer-size", "64K", "--hooks", variant)
    tracer.freeze()
    net.client.call(loads.churn, PORT, 2003)
    counts = totals(tracer.rows())
    assert counts["lost"] > 0 and counts.total() == sum(made(2003).values())
    assert f"{counts['lost']:,} lost" in tracer.err.read_text()


def test_a_blocked_output_loses_only_what_it_counts(net, program):
    tracer = program.json("--buffer-size", "64K", stdout=subprocess.PIPE)
    net.client.call(loads.churn, PORT, 2003)
    tracer.process.terminate()
    counts = totals(map(json.loads, tracer.process.stdout))
    assert counts["lost"] > 0 and counts.total() == sum(made(2003).values())
    tracer.wait()


def test_the_default_buffer_loses_nothing_of_100_000_connections(net, program):
    tracer = program.start()
    net.client.call(loads.churn, PORT, 100_000)
    kinds = Counter(line.split()[3] for line in tracer.stop().splitlines()[1:])
    assert kinds == made(100_000)


def test_summary_counts_exactly_while_it_is_stopped(net, program, variant):
    tracer = program.json("summary", "--by", "event", "--buffer-size", "64K", "--hooks", variant)
    tracer.freeze()
    net.client.call(loads.churn, PORT, 20_000)
    assert totals(tracer.rows()) == made(20_000)


def test_a_full_table_has_an_other_row_and_an_exact_total(net, program):
    tracer = program.json("summary", "--by", "event,lport,rport")
    tracer.freeze()
    net.client.call(loads.churn, PORT, 30_011)
    rows = tracer.rows()
    assert rows[-1]["other"] and sum(row["count"] for row in rows) == sum(made(30_011).values())


def test_two_tracers_see_the_same(net, program):
    tracers = [program.json(), program.json()]
    net.client.call(loads.churn, PORT, 503)
    assert [totals(tracer.rows()) for tracer in tracers] == [made(503)] * 2


def test_a_full_map_is_reported_and_no_event_is_wrong(net, program, variant):
    tracer = program.json("--max-connections", "16", "--hooks", variant)
    listener = net.server.listen(SERVER[4], PORT)
    pairs = [(net.client.connect(SERVER[4], PORT), listener.take()) for _ in range(53)]
    for client, server in pairs:
        client.close()
        server.recv(1)
        server.close()
    rows = tracer.rows()
    assert "a map was full" in tracer.err.read_text()
    owners = {"client": net.client.pid, "server": net.server.pid}
    assert rows and all(row["ok"] and row["pid"] in (owners[row["role"]], None) for row in rows)
    seen = Counter((row["event"], row["lport"], row["rport"]) for row in rows)
    assert set(seen.values()) == {1}


def test_a_deleted_namespace_leaves_no_entry(net):
    with cmtrace.trace(netns=[net.near.inode, net.far.inode], phases=True) as tracer:
        net.pair()
        for side in (net.near, net.far):
            side.sysctl("ipv4/tcp_orphan_retries", 1)
        net.near.ip("link delete veth0")
        net.close()
        maps = tracer.source.session.maps
        eventually(lambda: all(maps[name].is_empty() for name in ("conns", "setups", "held")))
        tracer.stop()
        kinds = Counter(event.event for event in tracer)
    assert kinds == made(1)


def test_a_reader_that_ends_first_does_not_close_under_stop(net, monkeypatch):
    def wake_late(fd, value, wake=os.eventfd_write):
        reader.join(1)  # long enough for it to finish, unless stop() holds it back
        wake(fd, value)

    with cmtrace.trace(netns=[net.near.inode]) as tracer:
        reader = threading.Thread(target=list, args=[tracer])
        reader.start()
        monkeypatch.setattr(os, "eventfd_write", wake_late)
        tracer.stop()
        eventually(lambda: not reader.is_alive())


def test_nginx_under_wrk_has_no_failure_that_the_kernel_does_not_confirm(net, program, tmp_path):
    with Nginx(net.far, tmp_path, workers=2):
        tracer = program.json("summary", "--by", "event,ok,cause")
        url = f"http://{SERVER[4]}:{HTTP_PORT}/"
        net.near.run("wrk", "-t1", "-c32", "-d10s", "-H", "Connection: close", url)
        eventually(lambda: not net.far.counter("TcpCurrEstab"))
        rows = tracer.rows()

    def counter(name):
        return net.near.counter(name) + net.far.counter(name)

    def failed(kind):
        return sum(row["count"] for row in rows if row["event"] == kind and not row["ok"])

    assert totals(rows)["connect"] == counter("TcpActiveOpens") > 1000
    assert failed("connect") <= counter("TcpAttemptFails")
    assert failed("close") <= counter("TcpEstabResets") + counter("TcpOutRsts")
    assert failed("reject") <= counter("TcpExtListenDrops") and not failed("accept")


HOSTILE = b'=\x1b[2J",\n\xff\xc2\x9b'


def test_a_hostile_name_stays_text_in_every_format(net, program):
    outputs = {
        (view, form): program.start(view, "--format", form, "--events", "connect")
        for view in ("trace", "summary")
        for form in ("text", "json", "csv")
    }
    outputs["timeline", "text"] = program.start("timeline")
    with failing_with("ECONNREFUSED"):
        net.actor(net.near, os.fsdecode(HOSTILE)).connect(SERVER[4], PORT)
    spelled = '=\\x1b[2J",\\n\\xff\\x9b'
    for (_, form), tracer in outputs.items():
        text = tracer.stop()
        assert text.replace("\n", "").isprintable() and text.isascii()
        if form == "json":
            assert json.loads(text)["comm"] == '=\x1b[2J",\n\\xff\x9b'
        elif form == "csv":
            assert next(csv.DictReader(text.splitlines()))["comm"] == f"'{spelled}"
        else:
            assert spelled in text


def test_the_least_capabilities_give_the_tracepoint_floor(net, program):
    prefix = ["setpriv", "--bounding-set=-all,+bpf,+perfmon"]
    tracer = program.json("--hooks", "tracepoint", prefix=prefix)
    net.client.call(loads.churn, PORT, 11)
    rows = tracer.rows()
    assert totals(rows) == made(11) and {row["pid"] for row in rows} == {net.client.pid}
