"""What a release recorded opens, whole, in every later one. Never change these files."""

import gzip
import json
from pathlib import Path

from tests.program import cmtrace, rows

FORMAT_1 = Path(__file__).with_name("recordings") / "format-1.jsonl.gz"


def test_format_1_gives_every_field_of_every_event():
    header, *stored = map(json.loads, gzip.decompress(FORMAT_1.read_bytes()).splitlines())
    assert cmtrace("summary", "-r", FORMAT_1).stderr == ""
    read = rows("trace", "-r", FORMAT_1, "--events", "all")
    assert len(read) == len(stored) == 144
    for ours, theirs in zip(read, stored, strict=True):
        known = {name: value for name, value in theirs.items() if value is not None}
        assert ours.items() >= (known | {"host": header["host"]}).items()


def test_format_1_in_the_views():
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
