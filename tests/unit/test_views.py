import csv
import json
import math
import os

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from cmtrace.model.batch import Batch
from cmtrace.views.latency import Latency
from cmtrace.views.sections import share_lines
from cmtrace.views.summary import Summary
from cmtrace.views.tables import Layout, draw
from tests.program import cmtrace, rows
from tests.unit.samples import SERVER, event, recording

UTC = os.environ | {"TZ": "UTC"}
REFUSED = {"ok": False, "errno": "ECONNREFUSED", "cause": "no_listener", "detail": "nobody there"}


@pytest.fixture
def sample(tmp_path):
    events = [
        event(handshake_ns=210_000, retries=0),
        event("accept", 0.001, SERVER, queue_ns=5_000),
        event("close", 2.5, closed_by="local", duration_ns=25 * 10**8, bytes_sent=2048,
              bytes_received=7),
        event(at=86_400, conn=3, lport=40001, **REFUSED),
        event("reject", 86_401, SERVER, conn=None, rport=None, ok=False, cause="no_listener",
              count=1009),
        event("lost", 86_402, {}, proto=None, port=None, ok=False, count=13),
    ]  # fmt: skip
    return recording(tmp_path / "sample.jsonl", events)


def test_text(sample):
    lines = cmtrace("-r", sample, env=UTC).stdout.splitlines()
    assert max(map(len, lines)) <= 120
    assert [" ".join(line.split()) for line in lines] == [
        "TIME PID COMM EVENT LOCAL REMOTE RESULT",
        "--- 2026-03-01",
        "14:02:11.000 7 psql connect 192.0.2.1:40000 -> 192.0.2.2:5432 ok 0.21 ms",
        "14:02:11.001 812 postgres accept 192.0.2.2:5432 <- 192.0.2.1:40000 ok queued 5.0 us",
        "14:02:13.500 7 psql close 192.0.2.1:40000 -> 192.0.2.2:5432 local 2.50 s tx 2.0K rx 7",
        "--- 2026-03-02",
        "14:02:11.000 7 psql connect 192.0.2.1:40001 -> 192.0.2.2:5432 ECONNREFUSED no_listener",
        "nobody there",
        "14:02:12.000 812 postgres reject 192.0.2.2:5432 <- 192.0.2.1 no_listener x1,009",
        "14:02:13.000 - - lost 13 events lost: raise --buffer-size, or filter more",
    ]


@pytest.mark.parametrize(
    ("style", "third"),
    [("iso", "2026-03-01T15:02:13.500000+01:00"), ("relative", "2.500000"), ("delta", "+2.499000")],
)
def test_time_formats(sample, style, third):
    text = cmtrace("-r", sample, "--time-format", style, env=UTC | {"TZ": "XXX-1"}).stdout
    assert text.splitlines()[3].split()[0] == third


def test_csv_has_what_json_has(sample):
    table = csv.DictReader(cmtrace("-r", sample, "--format", "csv").stdout.splitlines())
    for cells, row in zip(table, rows("trace", "-r", sample), strict=True):
        assert {name: text for name, text in cells.items() if text} == {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in ({"count": 1} | row).items()
            if value is not None
        }


def test_a_loss_is_never_filtered_out(sample):
    assert [row["event"] for row in rows("trace", "-r", sample, "--pid", "1")] == ["lost"]
    assert "13 events had been lost" in cmtrace("summary", "-r", sample, "--by", "comm").stderr


def test_summary_sorts_and_limits_with_an_exact_total(sample):
    assert rows("summary", "-r", sample, "--by", "comm,ok", "--limit", "2") == [
        {"comm": "postgres", "ok": False, "count": 1009},
        {"comm": "psql", "ok": True, "count": 2},
        {"comm": None, "ok": None, "other": True, "count": 2},
    ]
    by_cause = rows("summary", "-r", sample, "--by", "pid", "--sort", "pid")
    assert by_cause == [{"pid": 7, "count": 3}, {"pid": 812, "count": 1010}]
    text = cmtrace("summary", "-r", sample, "--by", "closed_by", "--limit", "1").stdout
    assert [line.split() for line in text.splitlines()[2:]] == [["-", "1,012"], ["(other)", "1"]]


def test_intervals_follow_recorded_time(sample):
    found = rows("summary", "-r", sample, "--by", "proto", "--interval", "2s")
    assert [(row["time"][8:19], row["count"]) for row in found] == [
        ("01T14:02:13", 2),
        ("01T14:02:15", 1),
        ("02T14:02:13", 1010),
    ]


def test_tables_are_bounded():
    batch = Batch([event(lport=port, handshake_ns=port) for port in range(1, 1010)])
    for aggregate in (Summary, Latency):
        table = aggregate(Layout(("lport",), max_rows=100))
        table.add(batch)
        found = table.rows()
        assert len(found) <= 101 and found[-1]["other"]
        assert sum(row["count"] for row in found) == 1009


@seed(1)
@given(st.lists(st.integers(0, 10**12) | st.integers(0, 10**4), min_size=1))
def test_percentiles_are_within_a_tenth_and_the_maximum_is_exact(samples):
    latency = Latency(Layout(()))
    latency.add(Batch([event(handshake_ns=ns) for ns in samples]))
    (row,) = latency.rows()
    for percent in (50, 90, 99):
        exact = sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]
        assert row[f"p{percent}_ns"] == pytest.approx(exact, rel=0.1)
    assert row["max_ns"] == max(samples)
    drawn = [
        line.split(" |")[0].split()[-1] for line in latency.text([row]).split("\n") if "|" in line
    ]
    assert sum(map(int, drawn)) == sum(bucket["count"] for bucket in row["buckets"]) == len(samples)


def test_latency_times_failures_only_when_asked(tmp_path):
    events = [event(handshake_ns=1000), event(handshake_ns=10**9, **REFUSED)]
    path = recording(tmp_path / "two.jsonl", events)
    assert [row["max_ns"] for row in rows("latency", "-r", path)] == [1000]
    assert [row["max_ns"] for row in rows("latency", "-r", path, "--failed")] == [10**9]


@seed(1)
@given(st.lists(st.integers(0, 50), min_size=3, max_size=3), st.integers(-3, 60))
def test_tops_sections_fit_the_screen(wanted, lines):
    shares = share_lines(wanted, lines)
    used = sum(rows + 1 + bool(index) for index, rows in enumerate(shares) if rows)
    assert used <= max(lines, 0) and (shares == wanted or used >= lines - 2)


def test_a_close_by_an_unknown_end(tmp_path):
    events = [event("close", bytes_sent=1, bytes_received=2), event("close")]
    lines = cmtrace("-r", recording(tmp_path / "closes.jsonl", events)).stdout.splitlines()
    assert lines[-2].endswith(" closed tx 1 rx 2") and lines[-1].endswith(" closed")


def test_a_long_table_is_set_as_a_short_one_is():
    short = [["a", "longer than its heading", "7"], ["bb", "-", "1,234,567"]]
    lines = draw(["comm", "cause", "count"], short * 2000, numbers=1).splitlines()
    assert lines[:4] == draw(["comm", "cause", "count"], short, numbers=1).splitlines()
    assert lines[2:] == lines[2:4] * 2000
