import bz2
import codecs
import gzip
import json
import lzma
import os
import re
import select
import subprocess
import time
import warnings

import pytest

import cmtrace
from cmtrace.model.encoding import event_lines
from tests.program import CMTRACE, rows
from tests.program import cmtrace as run
from tests.unit.samples import event, recording

EVENTS = [event(at=second, conn=second + 1) for second in range(3)]
OBJECTS = [json.loads(line) for line in event_lines(EVENTS).splitlines()]


def read(*paths, **filters):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        events = list(cmtrace.read(*paths, **filters))
    return events, [str(warning.message) for warning in caught]


def times(events):
    return [each.time for each in events]


@pytest.fixture
def whole(tmp_path):
    return recording(tmp_path / "whole.jsonl", EVENTS)


def test_a_cut_at_any_byte_gives_the_whole_events_and_a_warning(whole, tmp_path):
    data, cut = whole.read_bytes(), tmp_path / "cut"
    for size in range(len(data) - 1):
        cut.write_bytes(data[:size])
        events, said = read(cut)
        whole_lines = data[: size + 1].count(b"\n")
        assert (times(events), len(said)) == (times(EVENTS[: max(whole_lines - 1, 0)]), 1), size


def test_so_does_a_cut_in_gzip(whole, tmp_path):
    lines = whole.read_bytes().splitlines(keepends=True)
    data, counts = b"".join(gzip.compress(line, mtime=0) for line in lines), []
    for size in range(len(data)):
        (tmp_path / "cut").write_bytes(data[:size])
        events, said = read(tmp_path / "cut")
        assert times(events) == times(EVENTS[: len(events)]) and len(said) == 1, size
        assert "damaged" not in said[0], size
        counts.append(len(events))
    assert counts == sorted(counts) and set(counts) == {0, 1, 2}


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n\n"),
        lambda data: data.replace(b"}\n", b',"new":{"field":[1]}}\n'),
        lambda data: data.rstrip(),
        lambda data: data.replace(b"\n", b""),
        lambda data: data.replace(b"\n", b"\r").replace(b'":', b'": '),
        lambda data: re.sub(rb'(?<=":)(\d+)', rb"\1.0", data),
        lambda data: re.sub(rb'(?<=":)(\d+|true)', rb'"\1"', data),
        lambda data: data.replace(b"T14", b" 15").replace(b".000000000Z", b"+01:00"),
        lambda data: gzip.compress(codecs.BOM_UTF8 + data),
    ],
)
def test_harmless_changes_change_nothing(whole, tmp_path, change):
    (tmp_path / "changed").write_bytes(change(whole.read_bytes()))
    assert read(tmp_path / "changed") == (read(whole)[0], [])


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:40],
        lambda line: line.replace(b"psql", b"\xff\0"),
        lambda line: line.replace(b"2026-03", b"2026-13"),
        lambda line: line.replace(b'"pid":7', b'"pid":"seven"'),
        lambda line: line.replace(b'"pid":7', b'"pid":7.5'),
        lambda line: line.replace(b'"retries":null', b'"retries":' + b"9" * 401),
        lambda line: line.replace(b'"pid":7', b'"pid":"-1%s"' % (b"0" * 100)),
        lambda line: line.replace(b"}", b',"phases_ns":{"bind":1%s}}' % (b"0" * 100)),
        lambda line: line.replace(b"}", b',"count":0}'),
        lambda line: line.replace(b"connect", b"con\x7fect"),
        lambda line: b'{"x":' + b"[" * 100_000,
    ],
)
def test_a_damaged_line_is_named_and_the_rest_is_read(whole, damage):
    lines = whole.read_bytes().split(b"\n")
    lines[2] = damage(lines[2])
    whole.write_bytes(b"\n".join(lines))
    events, (said,) = read(whole)
    assert times(events) == times(EVENTS[::2]) and "line 3 is damaged" in said


@pytest.mark.parametrize("with_header", [True, False])
def test_an_event_of_a_newer_kind_is_counted_and_is_no_damage(whole, with_header):
    header, *lines = whole.read_bytes().splitlines(keepends=True)
    lines[0] = lines[2] = lines[0].replace(b'"connect"', b'"unheard_of","more":[1]')
    whole.write_bytes(b"".join([header] * with_header + lines))
    events, (said,) = read(whole)
    assert times(events) == times(EVENTS[1:2])
    assert "2 events of a kind that this release leaves out (unheard_of)" in said


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"format":"cmtrace","version":2,"host":[]}\n', "format version 2"),
        (b"time,event\n1,connect\n", "it is CSV"),
        (b"TIME          PID     COMM\n", "it is text output"),
        (json.dumps(OBJECTS).encode(), "one JSON array"),
        (json.dumps(OBJECTS * 2000).encode(), "one JSON array"),
        (b"[\n%s\n]" % event_lines(EVENTS).strip().replace(b"\n", b",\n"), "one JSON array"),
        ("\n".join(json.dumps(each, indent=2) for each in OBJECTS * 200).encode(), "jq -c . FILE"),
        (lzma.compress(event_lines(EVENTS)), "xzcat FILE"),
        (bz2.compress(event_lines(EVENTS)), "bzcat FILE"),
        (gzip.compress(gzip.compress(event_lines(EVENTS))), "gzip twice"),
        (event_lines(EVENTS).replace(b'"uid":null,', b""), "missing required field `uid`"),
        (b'{"level":"info"}', "not a cmtrace recording"),
        (b'{"time":"2026-03-01T14:02:11Z","event":"login"}\n', "not a cmtrace recording"),
        (b"\xd4\xc3\xb2\xa1" + bytes(range(256)), "not a cmtrace recording"),
        (event_lines(EVENTS) + b"x" * (1 << 20) + b"x\n", "line 4 is over 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(cmtrace.CmtraceError, match=re.escape(words)):
        read(tmp_path / "file")


def test_saved_output_is_read_from_a_pipe(whole):
    saved = run("-r", whole, "--format", "json").stdout
    assert rows("trace", "-r", "-", input=saved) == [json.loads(s) for s in saved.splitlines()]


def test_files_merge_by_time_and_their_numbers_never_mix(tmp_path):
    for host, offset in (("a", 0), ("b", 0.5)):
        events = [event(at=n + offset, conn=n % 7 + 1) for n in range(2003)]
        recording(tmp_path / f"{host}.jsonl", events[:1000], host, run=host)
        recording(tmp_path / f"{host}.1.jsonl.gz", events[1000:], host, run=host)
    events, said = read(tmp_path, tmp_path / "a.jsonl")
    assert [each.host for each in events] == ["a", "b"] * 2003 and not said
    assert len({each.conn for each in events}) == 14

    (tmp_path / "merged").write_bytes(event_lines(events))
    assert len({each.conn for each in read(tmp_path / "merged", tmp_path / "b.jsonl")[0]}) == 21


def test_files_joined_with_cat(tmp_path):
    parts = [recording(tmp_path / host, EVENTS, host).read_bytes() for host in "ab"]
    (tmp_path / "both").write_bytes(b"".join(parts))
    events, said = read(tmp_path / "both")
    assert len({(each.host, each.conn) for each in events}) == len({e.conn for e in events}) == 6
    assert not said


def test_time_filters_and_limits(whole):
    assert len(rows("trace", "-r", whole, "--since", "2026-03-01T14:02:12Z")) == 2
    env = os.environ | {"TZ": "XXX-1"}
    assert len(rows("trace", "-r", whole, "--until", "2026-03-01 15:02:11", env=env)) == 1
    assert len(rows("trace", "-r", whole, "--duration", "1.5s")) == 2
    assert len(rows("trace", "-r", whole, "--count", "1")) == 1


def test_private_data_is_shown_only_on_request(tmp_path):
    path = recording(tmp_path / "keys.jsonl", [event(proto="rdma", private_data="5ec2e7")])
    assert "5ec2e7" not in run("-r", path, "--format", "json").stdout
    assert "5ec2e7" in run("-r", path, "--private-data").stdout


def test_the_output_never_overwrites_the_input(whole):
    before = whole.read_bytes()
    assert "is being read" in run("-r", whole, "-o", whole, status=2).stderr
    assert whole.read_bytes() == before


def test_reading_loads_nothing_of_the_kernel(whole):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imported = run("summary", "-r", whole, env=env).stderr
    assert "cmtrace.views" in imported and "cmtrace.loader" not in imported


def test_a_long_read_shows_progress_on_a_terminal():
    ours, theirs = os.openpty()
    argv = [CMTRACE, "summary", "-r", "-"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=theirs) as reader:
        deadline = time.monotonic() + 60
        while not select.select([ours], [], [], 0.05)[0] and time.monotonic() < deadline:
            reader.stdin.write(event_lines(EVENTS))
            reader.stdin.flush()
    os.close(theirs)
    assert re.match(rb"\rreading: \d+ events", os.read(ours, 1000))
    os.close(ours)
