import json
import re
from itertools import pairwise

import pytest

from tests.program import cmtrace, rows
from tests.unit.samples import CLIENT, SERVER, event, recording

PHASES = {"socket": 1000, "app": 43_000_000, "route": 2000, "handshake": 1_000_000}


def client_end(at=0.0, conn=1):
    return [
        event("state", at, conn=conn, old_state="CLOSE", new_state="SYN_SENT"),
        event("connect", at + 0.001, conn=conn, handshake_ns=1_000_000, phases_ns=PHASES,
              setup_ns=sum(PHASES.values())),
        event("message", at + 0.1, conn=conn, message="RST", direction="received"),
        event("close", at + 0.1, conn=conn, ok=False, errno="ECONNRESET", cause="peer_reset"),
    ]  # fmt: skip


def server_end(at=0.0, conn=1):
    return [
        event("state", at + 0.0015, SERVER, conn=conn, old_state="LISTEN", new_state="SYN_RECV"),
        event("accept", at + 0.002, SERVER, conn=conn, queue_ns=500_000),
        event("close", at + 0.09, SERVER, conn=conn, ok=False, cause="unread_data", detail="8 B"),
    ]


def two_hosts(folder, skew):
    recording(folder / "a.jsonl", client_end(), "laptop")
    recording(folder / "b.jsonl", server_end(skew), "db")
    return folder


def test_two_recordings_share_a_ladder(tmp_path):
    text = cmtrace("timeline", "-r", two_hosts(tmp_path, 0), "--cause", "peer_reset").stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[0].endswith("tcp 192.0.2.1:40000 -> 192.0.2.2:5432")
    assert lines[1:] == [
        "client: psql, pid 7 on laptop | | server: postgres, pid 812 on db",
        "+0.0 us CLOSE > SYN_SENT |------- SYN -------->|",
        "+1.00 ms connect ok 1.00 ms | |",
        "+1.50 ms | | LISTEN > SYN_RECV",
        "+2.00 ms | | accept ok queued 0.50 ms",
        "+90.0 ms | | close unread_data",
        "+100.0 ms RST received |<------- RST --------|",
        "+100.0 ms close ECONNRESET peer_reset | |",
        "verdict: close unread_data: 8 B",
        "",
    ]


@pytest.mark.parametrize(("skew", "words"), [(-3, "3.00 s behind"), (3600, "60.0 min ahead of")])
def test_clocks_that_disagree(tmp_path, skew, words):
    text = cmtrace("timeline", "-r", two_hosts(tmp_path, skew)).stdout
    assert text.count("verdict") == 1 and f"db is at least {words} laptop" in text


def resent_request(folder, skew):
    """The first REQ is lost, so the handshake is far longer than the clocks' error."""

    def message(at, end, name, direction, retries=0):
        fields = {"message": name, "direction": direction, "retries": retries}
        return event("message", at + skew * (end is SERVER), end, proto="rdma", **fields)

    client = [message(0, CLIENT, "REQ", "sent"), message(4, CLIENT, "REQ", "sent", 1)]
    client += [message(4.03, CLIENT, "REP", "received"), message(4.04, CLIENT, "RTU", "sent")]
    client.append(event("connect", 4.04, proto="rdma", handshake_ns=4_040_000_000, retries=1))
    server = [message(4.01, SERVER, "REQ", "received"), message(4.02, SERVER, "REP", "sent")]
    server.append(event("accept", 4.02 + skew, SERVER, proto="rdma", queue_ns=10_000_000))
    server.append(message(4.05, SERVER, "RTU", "received"))
    recording(folder / "a.jsonl", client, "laptop")
    recording(folder / "b.jsonl", server, "db")
    return folder


@pytest.mark.parametrize(("skew", "error_ns"), [(0, None), (-0.5, -49e7), (0.5, 49e7)])
def test_a_message_never_comes_before_it_was_sent(tmp_path, skew, error_ns):
    (row,) = rows("timeline", "-r", resent_request(tmp_path, skew))
    assert row["clock_error_ns"] == error_ns
    text = cmtrace("timeline", "-r", tmp_path).stdout
    assert re.findall(r"(\w+ (?:sent|received))", text) == [
        *("REQ sent", "REQ sent", "REQ received"),
        *("REP sent", "REP received", "RTU sent", "RTU received"),
    ]
    assert ("its events are moved" in text) == bool(skew)


@pytest.mark.parametrize(
    ("until", "verdict"),
    [
        (3, "stall no_reply for 3.00 s; still open"),
        (4, "connect ok 4.00 s; the REP was resent 1 time; still open"),
    ],
)
def test_an_rdma_stall_is_the_verdict_only_while_it_lasts(tmp_path, until, verdict):
    client, server = CLIENT | {"proto": "rdma"}, SERVER | {"proto": "rdma"}
    stalled = {"ok": False, "cause": "no_reply", "stalled_ns": 3 * 10**9}
    events = [event("accept", 0, server)]
    events += [event("stall", 3, end, **stalled) for end in (client, server)]
    if until == 4:
        events.append(event("message", 4, server, message="REP", direction="sent", retries=1))
        events += [event("stall", 4, end) for end in (client, server)]
        events.append(event("connect", 4, client, handshake_ns=4 * 10**9))
    text = cmtrace("timeline", "-r", recording(tmp_path / "one.jsonl", events)).stdout
    assert f"verdict: {verdict}\n" in text


def test_reused_addresses_make_separate_ladders(tmp_path):
    events = [*client_end(), *server_end(conn=2), *client_end(0.5, 3), *server_end(0.5, 4)]
    path = recording(tmp_path / "one.jsonl", sorted(events, key=lambda each: each.time))
    found = rows("timeline", "-r", path)
    assert [{each["conn"] for each in row["events"]} for row in found] == [{1, 2}, {3, 4}]
    assert rows("timeline", "-r", path, "--slow", "2ms") == []


@pytest.mark.parametrize(("end", "arrow"), [(CLIENT, "RST -------->"), (SERVER, "<------- RST")])
def test_a_reset_from_a_socket_that_is_gone_joins_its_end(tmp_path, end, arrow):
    gone = end | dict.fromkeys(("role", "conn", "pid", "comm"))
    late = event("message", 0.2, gone, message="RST", direction="sent")
    events = sorted([*client_end(), *server_end(conn=2), late], key=lambda each: each.time)
    path = recording(tmp_path / "one.jsonl", events)
    assert [len(row["events"]) for row in rows("timeline", "-r", path)] == [len(events)]
    lines = cmtrace("timeline", "-r", path).stdout.splitlines()
    assert [arrow in line for line in lines if "RST sent" in line] == [True]
    assert "client: psql, pid 7" in lines[1] and "server: postgres, pid 812" in lines[1]


def test_perfetto_has_a_slice_for_each_phase(tmp_path):
    text = cmtrace("timeline", "-r", two_hosts(tmp_path, 0), "--format", "perfetto").stdout
    slices = [entry for entry in json.loads(text)["traceEvents"] if entry["ph"] == "X"]
    assert [each["name"] for each in slices] == [*PHASES, "open", "accept_queue", "open"]
    assert [each["dur"] * 1000 for each in slices[:4]] == [*PHASES.values()]
    for earlier, later in pairwise(slices[:5]):
        assert earlier["ts"] + earlier["dur"] == pytest.approx(later["ts"], abs=0.001)


def test_a_ladder_is_hidden_only_if_all_its_problems_are_harmless(tmp_path):
    reset = {"ok": False, "cause": "linger_abort", "harmless": "deliberate_reset"}
    events = [event("close", **reset), event(at=1, conn=2, lport=2, cause="firewall_drop")]
    events.append(event("close", 2, conn=2, lport=2, **reset))
    path = recording(tmp_path / "checks.jsonl", events)
    result = cmtrace("timeline", "-r", path, "--failed")
    assert result.stdout.count("verdict") == 1 and "1 ladder of harmless" in result.stderr
    assert cmtrace("timeline", "-r", path, "--failed", "--harmless").stdout.count("verdict") == 2
    assert len(rows("timeline", "-r", path, "--failed")) == 2
    assert len(rows("timeline", "-r", path, "--no-harmless")) == 1
