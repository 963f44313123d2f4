"""Stalls, sums and lists of sockets, as the views show them."""

import csv
import json

import pytest

import cmtrace
from tests.program import cmtrace as run
from tests.program import rows
from tests.unit.released import describe
from tests.unit.samples import SERVER, event, recording

STUCK = {"ok": False, "cause": "zero_window", "detail": "the peer is not reading"}
STUCK |= {"state": "ESTABLISHED", "stalled_ns": 32 * 10**8, "unsent_bytes": 2048}
TOTALS = {"closed_by": "local", "bytes_received": 7}


@pytest.fixture
def sample(tmp_path):
    listener = {"raddr": None, "rport": None, "state": "LISTEN", "queued": 1, "backlog": 128}
    events = [
        event("socket", 0, SERVER, conn=None, **listener),
        event(
            "socket", 0, SERVER, state="ESTABLISHED", comm="=x\x1b[2J", bytes_sent=9, idle_ns=10**10
        ),
        event("socket", 0, bytes_sent=5000, peer_pid=812, peer_comm="postgres", **STUCK),
        event("stall", 1, retransmits=2, **STUCK),
        event("stall", 2, stalled_ns=42 * 10**8, retransmits=2),
        event("close", 3, bytes_sent=7048, retransmits=105, cause="packet_loss", **TOTALS),
        event(
            "close", 4, SERVER, bytes_sent=9, retransmits=1, ok=False, cause="peer_reset", **TOTALS
        ),
        event("socket", 5, conn=9, state="CLOSE_WAIT"),
    ]
    return recording(tmp_path / "sample.jsonl", events)


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_lines_of_stalls_and_closes(sample):
    lines = words(run("-r", sample).stdout)[2:]
    assert [line.partition(":5432 ")[2] or line for line in lines] == [
        "zero_window for 3.20 s, 2.0K unsent",
        "the peer is not reading",
        "ok, recovered after 4.20 s",
        "local tx 6.9K rx 7, 105 retransmits packet_loss",
        "<- 192.0.2.1:40000 peer_reset, 1 retransmit",
    ]


def test_no_other_view_shows_the_list(sample):
    assert {each.event for each in cmtrace.read(sample)} == {"stall", "close"}
    assert sum(row["count"] for row in rows("summary", "-r", sample, "--events", "all")) == 4
    assert "stall zero_window for 3.20 s" in run("timeline", "-r", sample).stdout


def test_sums_count_a_retransmit_once_and_stay_exact_under_a_limit(sample):
    asked = ("summary", "-r", sample, "--sum", "bytes_sent,retransmits")
    assert rows(*asked, "--by", "comm", "--sort", "bytes_sent", "--limit", 1) == [
        {"comm": "psql", "count": 3, "bytes_sent": 7048, "retransmits": 105},
        {"comm": None, "other": True, "count": 1, "bytes_sent": 9, "retransmits": 1},
    ]
    assert rows(*asked, "--by", "port", "--events", "stall", "--failed")[0]["retransmits"] == 2
    assert words(run(*asked, "--by", "port").stdout)[2] == "5432 4 6.9K 106"
    assert run(*asked, "--by", "port", "--format", "csv").stdout.splitlines() == [
        "port,count,bytes_sent,retransmits",
        "5432,4,7057,106",
    ]


def test_the_table_of_sockets(sample):
    result = run("sockets", "-r", sample)
    assert words(result.stdout)[2:] == [
        "7 psql ESTABLISHED 192.0.2.1:40000 192.0.2.2:5432 postgres, pid 812 4.9K - - "
        "zero_window, 2.0K unsent, stalled 3.20 s",
        "the peer is not reading",
        "812 postgres LISTEN 192.0.2.2:5432 - - - - - queue 1/128",
        r"812 =x\x1b[2J ESTABLISHED 192.0.2.2:5432 192.0.2.1:40000 - 9 - - idle 10.00 s",
    ]
    assert "3 sockets, 1 in trouble" in result.stderr


def test_sockets_are_sorted_filtered_and_grouped(sample):
    def listed(field, *arguments):
        return [row[field] for row in rows("sockets", "-r", sample, *arguments)]

    assert listed("bytes_sent", "--sort", "bytes_sent") == [5000, 9, None]
    assert listed("idle_ns", "--sort", "idle", "--limit", 1) == [10**10]
    assert listed("cause", "--problems") == ["zero_window"]
    assert listed("state", "--state", "listening") == ["LISTEN"]
    assert listed("state", "--since", "2026-03-01 14:02:12Z") == ["CLOSE_WAIT"]
    assert listed("bytes_sent", "--by", "state") == [5009, 0]
    table = csv.DictReader(run("sockets", "-r", sample, "--format", "csv").stdout.splitlines())
    assert [row["comm"] for row in table] == ["psql", "postgres", r"'=x\x1b[2J"]


def test_saved_rows_read_back(sample, tmp_path):
    saved = tmp_path / "saved.json"
    run("sockets", "-r", sample, "--format", "json", "-o", saved)
    assert rows("sockets", "-r", saved) == [*map(json.loads, saved.read_text().splitlines())]


def test_an_older_recording_has_no_list():
    result = run("sockets", "-r", describe.RECORDINGS / "53e8c64-tcp.jsonl.gz", "--format", "json")
    assert result.stdout == "" and "first release did not" in result.stderr


def test_the_api_refuses_a_filter_on_events():
    with pytest.raises(cmtrace.BadValue, match="slow"):
        cmtrace.sockets(slow=1)
