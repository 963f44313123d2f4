"""Hostile recordings get a refusal, and very many of them need little of anything."""

import gzip
import json
import os
import signal
import subprocess
import threading
import tracemalloc

import pytest

import cmtrace
from cmtrace.model.encoding import event_lines
from cmtrace.model.filters import Filters
from cmtrace.model.text import MAX_CELL
from cmtrace.recording.replay import Replay
from tests.program import CMTRACE, rows
from tests.program import cmtrace as run
from tests.unit.samples import event, recording
from tests.unit.test_reading import read

LINE = event_lines([event()])
HEADER = b'{"format":"cmtrace","version":1,"host":"%s"}\n'


def replay(*paths, warn=pytest.fail):
    return Replay(paths, Filters(), warn, False)


def descriptors():
    return len(os.listdir("/proc/self/fd"))  # noqa: PTH208


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (lambda: event_lines([event(comm="x" * 900_000)]) * 12, "`comm` in line 1 is over 32,768"),
        (lambda: event_lines([event(ancestors=(1,) * 20_000)]), "`ancestors` in line 1 is over"),
        (lambda: HEADER % (b"x" * 32_769) + LINE, "`host` in line 1 is over"),
        (lambda: LINE * 120_000, "expands to over 200 times its size"),
        (lambda: bytes(1 << 26), "expands to over 200 times its size"),
        (lambda: LINE + b"junk\n" * 200_000, "over 100,000 lines in a row are damaged"),
        (lambda: b"junk\n" * 200_000, "not a cmtrace recording"),
    ],
    ids=["comm", "list", "host", "repeats", "zeros", "junk", "only-junk"],
)
def test_a_small_gzip_of_much_nonsense_is_refused(tmp_path, text, words):
    (tmp_path / "file").write_bytes(gzip.compress(text()))
    assert words in run("timeline", "-r", tmp_path / "file", status=1).stderr


def test_false_starts_of_gzip_members_cannot_each_read_the_whole_file(tmp_path):
    (tmp_path / "file").write_bytes(b"\x1f\x8b\x08\x08" * 100_000)  # each opens an endless name
    with pytest.raises(cmtrace.CmtraceError, match="expands"):
        read(tmp_path / "file")


def test_an_endless_hole_is_refused():
    with pytest.raises(cmtrace.CmtraceError, match="line 1 is over 1 MiB"):
        read("/dev/zero")


def test_values_at_the_limits_are_read_and_every_view_shows_them(tmp_path):
    events = [event(comm="x" * 32_768, detail="1" * 200), event(comm="null")]
    for number in (10**100 - 1, 1 - 10**100):
        phases = {"setup_ns": number, "phases_ns": {"wakeup": number}}
        events += [event(handshake_ns=number, count=abs(number), lport=number, **phases)]
        events += [event("close", bytes_sent=number, bytes_received=0, duration_ns=number)]
    path = recording(tmp_path / "file", events)
    assert [(each.comm, each.lport) for each in read(path)[0]] == [
        (each.comm, each.lport) for each in events
    ]
    for view in (["trace", "--phases"], ["summary"], ["latency", "--by", "comm"]):
        assert max(map(len, run(*view, "-r", path).stdout.splitlines())) < 3 * MAX_CELL
    assert {row["buckets"][0]["from_ns"] for row in rows("latency", "-r", path)} == {0}
    assert json.loads(run("timeline", "-r", path, "--format", "perfetto").stdout)["traceEvents"]


@pytest.mark.parametrize("limit", [["--interval", "1h"], ["--duration", "1h"]])
def test_the_last_second_of_the_year_9999(tmp_path, limit):
    path = recording(tmp_path / "file", [event(time="9999-12-31T23:59:59.000000000Z")])
    assert [row["count"] for row in rows("summary", "-r", path, *limit)] == [1]
    run("summary", "-r", path, *limit, env=os.environ | {"TZ": "XXX-14"})


def test_stop_is_obeyed_at_the_next_junk_line(tmp_path):
    (tmp_path / "file").write_bytes(gzip.compress(LINE * 1000 + b"junk\n" * 200_000))
    said = []
    source = replay(tmp_path / "file", warn=lambda words: (said.append(words), source.stop()))
    assert list(source.batches()) and len(said) == 1


def test_sigterm_ends_a_wait_on_a_silent_pipe():
    argv = [CMTRACE, "-r", "-", "--format", "json"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        os.write(reader.stdin.fileno(), LINE)
        assert reader.stdout.readline() == LINE
        reader.send_signal(signal.SIGTERM)
        assert reader.wait(60) == 0


def test_close_from_another_thread_frees_all_and_ends_the_iteration(tmp_path):
    path = recording(tmp_path / "file", [event(at=n) for n in range(1000)])
    os.mkfifo(fifo := tmp_path / "fifo")  # which never gets a writer
    before, ended = descriptors(), []
    source = replay(fifo, path)
    thread = threading.Thread(target=lambda: ended.append(list(source.batches())), daemon=True)
    thread.start()
    while descriptors() == before:
        thread.join(0.01)
    source.close()
    assert descriptors() == before
    thread.join(60)
    assert ended == [[]]


def test_close_frees_the_descriptor_of_a_half_read_file(tmp_path):
    path = recording(tmp_path / "file", [event(at=n) for n in range(1000)])
    before, source = descriptors(), replay(path)
    batches = source.batches()
    assert next(batches).events and descriptors() == before + 1
    source.close()
    assert descriptors() == before and list(batches) == []


def overlapping(folder, files, each):
    folder.mkdir()
    for number in range(files):
        events = [event(at=n + number / files, uid=number) for n in range(each)]
        recording(folder / f"{number}.jsonl{'.gz' * (number % 2)}", events)
    return folder


def test_1100_overlapping_recordings_under_a_limit_of_64_descriptors(tmp_path):
    folder = overlapping(tmp_path / "all", 1100, each=25)
    shown = rows("trace", "-r", folder, prefix=["prlimit", "--nofile=64"])
    assert [row["uid"] for row in shown] == [*range(1100)] * 25


def test_ten_times_the_recordings_take_far_less_than_ten_times_the_memory(tmp_path):
    def peak(files):
        source = replay(overlapping(tmp_path / str(files), files, each=350))
        tracemalloc.start()
        try:
            assert sum(len(batch.events) for batch in source.batches()) == files * 350
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < 5 * peak(20)


@pytest.mark.parametrize("fate", ["removed", "replaced", "rewritten"])
def test_a_file_that_goes_while_it_is_not_open_costs_only_itself(tmp_path, fate):
    early, late = (recording(tmp_path / str(n), [event(at=n, uid=n)]) for n in (1, 2))
    said = []
    source = replay(early, late, warn=said.append)
    other = recording(tmp_path / "other", [event(at=2, uid=3, retries=1)])
    if fate == "removed":
        late.unlink()
    elif fate == "replaced":
        other.replace(late)
    else:  # as when a new file gets the old one's inode
        late.write_bytes(other.read_bytes())
    assert [each.uid for batch in source.batches() for each in batch.events] == [1]
    assert len(said) == 1 and f"{late}: it was removed or replaced" in said[0]


def test_joined_recordings_without_a_run_id_never_share_numbers(tmp_path):
    (tmp_path / "file").write_bytes((HEADER % b"here" + LINE) * 50)
    assert len({each.conn for each in read(tmp_path / "file")[0]}) == 50
