"""`record`, and its files against the live views."""

import gzip
import json
import os
import stat

import pytest

import cmtrace
from cmtrace.events import FILTERS_FIELDS
from cmtrace.run.control import send
from tests.live import loads
from tests.live.world import PORT, SERVER, eventually
from tests.program import cmtrace as run
from tests.program import rows

pytestmark = pytest.mark.native

#: These differ between two tracers of the same connections.
OWN_TO_A_RUN = {"time", "conn", "host", *FILTERS_FIELDS}


def comparable(row):
    return {k: v for k, v in row.items() if k not in OWN_TO_A_RUN and not k.endswith("_ns")}


def connects(*paths):
    return [event.rport for event in cmtrace.read(*paths, events="connect")]


def test_every_view_gives_the_same_from_a_recording(net, program, tmp_path):
    path = tmp_path / "run.jsonl.gz"
    recorder = program.start("record", "-o", path, "--hooks", "syscall")
    views = [["trace"], ["summary", "--by", "event,comm,cause,port"], ["latency"], ["timeline"]]
    tracers = [program.json(*view) for view in views]
    loads.exchange(net, SERVER[6], PORT, 13)
    net.client.call(loads.knock, SERVER[4], [81, 82])
    live = [tracer.rows() for tracer in tracers]
    recorder.stop()
    read = [rows(*view, "--read", path) for view in views]

    def same(index, simplify):
        ours, theirs = (sorted(str(simplify(row)) for row in each[index]) for each in (live, read))
        assert ours == theirs != []

    same(0, comparable)
    assert live[1] == read[1]
    same(2, lambda row: (row["phase"], row["count"]))
    same(3, lambda row: sorted(str(comparable(event)) for event in row["events"]))
    assert len(read[3]) == 15

    header = json.loads(gzip.decompress(path.read_bytes()).splitlines()[0])
    assert (header["version"], header["host"], header["kernel"]) == (1, *os.uname()[1:3])
    assert header["hooks"] == {"tcp": "syscall"} and len(header["filters"]["netns"]) == 2
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["killed.jsonl", "killed.jsonl.gz"])
def test_events_reach_the_file_without_a_clean_exit(net, program, tmp_path, name):
    recorder = program.start("record", "-o", tmp_path / name)
    net.client.call(loads.churn, PORT, 101)
    with pytest.warns(cmtrace.RecordingWarning, match="never closed"):
        eventually(lambda: len(connects(tmp_path / name)) == 101)
        recorder.process.kill()
        recorder.process.wait()
        assert len(connects(tmp_path / name)) == 101


def test_it_never_replaces_a_file_and_names_can_differ(program, tmp_path):
    (tmp_path / "old.jsonl").write_text("precious")
    assert "%t" in run("record", "-o", tmp_path / "old.jsonl", *program.scope, status=2).stderr
    assert (tmp_path / "old.jsonl").read_text() == "precious"
    program.start("record", "-o", tmp_path / "%h-%t.jsonl").stop()
    assert len(list(tmp_path.glob(f"{os.uname().nodename}-2*T*Z.jsonl"))) == 1


def test_rotation(net, program, tmp_path):
    limits = {"all": [], "last": ["--max-files", "3"]}
    recorders = []
    for name, more in limits.items():
        (tmp_path / name).mkdir()
        path = tmp_path / name / "run.jsonl"
        recorders.append(program.start("record", "-o", path, "--max-size", "100K", *more))
    net.client.call(loads.churn, PORT, 211)
    for recorder in recorders:
        recorder.stop()
    sizes = [path.stat().st_size for path in (tmp_path / "all").iterdir()]
    assert len(sizes) > 3 and max(sizes) <= 100 << 10
    assert len(rows("timeline", "--read", tmp_path / "all")) == 211
    assert len(list((tmp_path / "last").iterdir())) == 3
    assert list(cmtrace.read(tmp_path / "last"))[-1].event == "close"


def test_a_full_disk_is_an_error_and_leaves_a_readable_file(net, program, tmp_path):
    disk, copy = tmp_path / "disk", tmp_path / "copy.jsonl"
    disk.mkdir()
    script = f'mount -t tmpfs -o size=64k none {disk}; "$@"; s=$?; cp {disk}/* {copy}; exit $s'
    prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]
    recorder = program.start("record", "-o", disk / "run.jsonl", prefix=prefix)
    net.client.call(loads.churn, PORT, 211)
    assert recorder.process.wait(30) == 1
    assert "No space left on device" in recorder.err.read_text()
    assert len([json.loads(line) for line in copy.read_text().splitlines()]) > 50


def test_the_flight_recorder_writes_each_incident(net, program, tmp_path):
    path, control = tmp_path / "flight.jsonl", tmp_path / "control"
    options = ["--trigger", "no_listener", "--after", "1ns", "--control", control]
    recorder = program.start("record", "-o", path, "--events", "connect", *options)
    for port in (81, 82):
        net.client.call(loads.churn, PORT, 2)
        net.client.call(loads.knock, SERVER[4], [port])
    net.client.call(loads.churn, 8080, 1)
    send(control, "dump")
    net.client.call(loads.churn, 9090, 1)
    recorder.stop()
    assert connects(path) == [PORT, PORT, 81, PORT, PORT, 82, 8080]


def test_the_flight_recorder_accounts_for_what_overflows_the_ring_and_its_memory(
    net, program, tmp_path
):
    path, control = tmp_path / "flight.jsonl", tmp_path / "control"
    small = ["--max-memory", "100K", "--buffer-size", "64K", "--before", "5m"]
    options = ["--events", "connect", "--trigger", "failed", "--control", control, *small]
    recorder = program.start("record", "-o", path, *options)
    for _ in range(4):
        recorder.freeze()
        net.client.call(loads.churn, PORT, 1000)
        recorder.thaw()
        send(control, "enable")  # answered once the ring has been read
    net.client.call(loads.knock, SERVER[4], [81])
    recorder.stop()
    events = list(cmtrace.read(path))
    assert "--max-memory" in events[0].detail and " 0 lost" not in recorder.err.read_text()
    assert sum(event.count for event in events) == 4001
