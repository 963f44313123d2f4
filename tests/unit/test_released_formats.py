"""What a release recorded opens, whole, in every later one. Never change these files."""

import gzip
import json
import warnings

import pytest

from cmtrace import read
from tests.program import cmtrace, rows
from tests.unit.released.describe import RECORDINGS

FORMAT_1 = RECORDINGS / "format-1.jsonl.gz"


@pytest.mark.parametrize("path", sorted(RECORDINGS.iterdir()), ids=lambda path: path.name)
def test_every_field_of_every_event_is_read(path):
    header, *stored = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(read(path))) == len(stored) == header["events"] > 100
    shown = rows("trace", "-r", path, "--events", "all", "--private-data")
    for ours, theirs in zip(shown, stored, strict=True):
        known = {name: value for name, value in theirs.items() if value is not None}
        assert ours.items() >= (known | {"host": header["host"]}).items()
        assert ours.keys() >= theirs.keys()


def test_format_1_in_the_views():
    assert cmtrace("summary", "-r", FORMAT_1).stderr == ""
    failures = rows("summary", "-r", FORMAT_1, "--failed", "--by", "proto,cause")
    assert [tuple(row.values()) for row in failures] == [
        ("rdma", "address_in_use", 1),
        ("rdma", "listener_mismatch", 1),
        ("rdma", "no_listener", 1),
        ("tcp", "no_listener", 1),
    ]
    timed = {(row["proto"], row["phase"]): row["count"] for row in rows("latency", "-r", FORMAT_1)}
    assert (timed["tcp", "wakeup"], timed["rdma", "resolve_route"]) == (3, 1)
    ladders = cmtrace("timeline", "-r", FORMAT_1, "--proto", "rdma").stdout
    assert "rdma 192.0.2.1:51917 -> 192.0.2.1:29178" in ladders
    assert ladders.count("-- RTU --") == 2
