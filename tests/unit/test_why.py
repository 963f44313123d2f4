"""`why` on recordings: what is one fault, what comes first, and how it reads."""

import csv
import io
from pathlib import Path

import pytest

import cmtrace
from tests import program
from tests.unit.samples import CLIENT, SERVER, event, recording

WEB = {"laddr": "192.0.2.1", "lport": 80, "raddr": "203.0.113.9", "rport": 50000, "port": 80}
WEB |= {"role": "server", "pid": 7, "comm": "psql", "conn": 3}
NOBODY = SERVER | {"pid": None, "comm": None, "conn": None}


def failure(kind, cause, n=0, end=CLIENT, **fields):
    """Of the nth connection."""
    port = {"lport" if end["role"] == "client" else "rport": 40000 + n}
    known = {"ok": False, "cause": cause, "flow": f"{n + 1:06x}000001"} | port
    return event(kind, n / 1000, end, **known | fields)


@pytest.fixture
def why(tmp_path):
    def ask(*hosts, **filters):
        """Each host is a list of its events."""
        paths = [
            recording(tmp_path / f"{n}.jsonl", each, f"host{n}") for n, each in enumerate(hosts)
        ]
        try:
            return cmtrace.why(*paths, **filters)
        finally:
            for path in paths:
                path.unlink()

    return ask


def briefly(problems):
    return [(problem.cause, problem.count) for problem in problems]


def test_both_ends_are_one_problem(why):
    ends = [("reject", NOBODY), ("connect", CLIENT)]
    (problem,) = why(
        [failure(kind, "no_listener", n, end) for n in range(46) for kind, end in ends]
    )
    assert (problem.count, problem.comm, problem.raddr, problem.port) == (
        46,
        "psql",
        "192.0.2.2",
        5432,
    )
    assert problem.summary == "46 connects from psql (pid 7) to 192.0.2.2:5432 were refused"


def test_another_hosts_drop_explains_a_silence(why):
    connects = [failure("connect", "no_reply", n, retries=2) for n in range(3)]
    drops = [failure("reject", "firewall_drop", n // 3, SERVER, rule="drop") for n in range(9)]
    (problem,) = why(connects, drops)
    assert (problem.cause, problem.count, problem.comm, problem.rule) == (
        "firewall_drop", 3, "psql", "drop"
    )  # fmt: skip
    assert "psql (pid 7) on host0 to postgres (pid 812) on host1" in problem.summary


def test_but_not_if_later_syns_went_further(why):
    events = [
        failure("reject", "firewall_drop", 0, NOBODY),
        failure("connect", "no_reply", retries=2),
    ]
    assert briefly(why(events)) == [("no_reply", 1)]


def test_a_late_success_is_one_problem_with_its_drop_and_ranks_below_a_failure(why):
    late = [failure("reject", "firewall_drop", n, NOBODY) for n in range(5)]
    late += [
        failure("connect", None, n, ok=True, retries=1, flow=f"{n + 1:06x}abcdef") for n in range(5)
    ]
    problems = why([*late, failure("connect", "no_route", 9, raddr="198.51.100.1")])
    assert briefly(problems) == [("no_route", 1), ("firewall_drop", 5)]
    assert problems[1].summary.endswith("had to retry")


def test_a_reset_has_the_cause_of_the_end_that_sent_it(why):
    reset, unread = failure("close", "peer_reset"), failure("close", "unread_data", 0, SERVER)
    (problem,) = why([reset], [unread])
    assert (problem.cause, problem.comm) == ("unread_data", "postgres")
    assert briefly(why([failure("close", "peer_reset", peer_cause="unread_data")])) == [
        ("unread_data", 1)
    ]


def test_a_stall_its_socket_and_its_close_count_once(why):
    events = [failure(kind, "zero_window", 0, SERVER) for kind in ("socket", "stall", "close")]
    assert briefly(why([*events, failure("stall", "not_reading")])) == [("zero_window", 1)]


def test_what_a_server_only_counted_is_not_counted_again(why):
    folded = event("reject", 1, NOBODY, ok=False, cause="no_listener", count=90, rport=None)
    connects = [failure("connect", "no_listener", n) for n in range(100)]
    (problem,) = why([*connects, folded])
    assert (problem.count, problem.comm) == (100, "psql")
    polled = event("reject", 1, SERVER, ok=False, cause="accept_queue_full", count=9, raddr=None)
    (problem,) = why([failure("connect", "abandoned", n) for n in range(3)], [polled])
    assert (problem.cause, problem.count) == ("accept_queue_full", 3) and "psql" in problem.summary


def test_a_cause_ranks_above_its_consequences_however_many(why):
    events = [failure("close", "process_died", 0, SERVER)]
    events += [failure("connect", "no_listener", n) for n in range(1, 50)]
    events += [failure("close", "peer_reset", n, WEB) for n in range(100, 300)]
    events += [
        failure("connect", "no_route", n, raddr="10.0.0.1", comm="cron") for n in range(400, 420)
    ]
    problems = why(events)
    assert [(p.cause, p.follows) for p in problems] == [
        ("process_died", None), ("no_listener", 1), ("peer_reset", 2), ("no_route", None)
    ]  # fmt: skip


def test_a_scan_is_one_problem_and_the_last(why):
    scan = [
        failure("reject", "no_listener", n, NOBODY, lport=n + 1, port=n + 1, flow="aaaaaabbbbbb")
        for n in range(3000)
    ]
    problems = why([*scan, failure("connect", "no_listener", 5000)][::-1])
    assert briefly(problems) == [("no_listener", 1), ("no_listener", 3000)]
    assert problems[1].port is None


def test_the_harmless_are_no_problem_unless_asked_for(why):
    check = failure("close", "linger_abort", 1, harmless="deliberate_reset")
    fallback = failure("connect", "no_listener", harmless="fallback")
    assert why([check, fallback], [failure("reject", "no_listener", 0, NOBODY)]) == []
    assert briefly(why([check], harmless=True)) == [("linger_abort", 1)]


def test_a_recorded_queue_that_is_nearly_full_is_a_warning(why):
    def listener(queued, port):
        ends = SERVER | {"raddr": None, "rport": None, "lport": port, "port": port}
        return event("socket", 0, ends, state="LISTEN", queued=queued, backlog=100)

    (problem,) = why([listener(90, 80), listener(50, 81)])
    assert (problem.cause, problem.port, problem.warning) == ("accept_queue_full", 80, True)


def test_the_command_and_its_status(tmp_path):
    healthy = recording(tmp_path / "healthy.jsonl", [event(), event("lost", ok=False, count=4)])
    said = program.cmtrace("why", "-r", healthy).stdout
    assert said.startswith("No problem") and "Not seen: 4 events that found no room" in said
    assert program.rows("why", "-r", healthy) == []
    quiet = recording(tmp_path / "quiet.jsonl", [])
    assert program.cmtrace("why", "-r", quiet).stdout.startswith("No problem, in what was recorded")

    hostile = failure("connect", "no_listener", comm="=\x1b[2J", detail="漢字 " * 60 + "\x07")
    sick = recording(tmp_path / "sick.jsonl", [hostile, failure("close", "peer_reset", 1, WEB)])
    said = program.cmtrace("why", "-r", sick, "--limit", 1, status=3).stdout
    assert "\x1b" not in said and "\x07" not in said and "1 more" in said
    assert max(len(line) + line.count("漢") * 2 for line in said.splitlines()) == 100
    table = program.cmtrace("why", "-r", sick, "--format", "csv", status=3).stdout
    assert next(csv.DictReader(io.StringIO(table)))["comm"] == "'=\\x1b[2J"


def test_a_released_recording_says_that_nothing_in_it_is_marked_harmless():
    old = Path(__file__).with_name("recordings") / "53e8c64-tcp.jsonl.gz"
    said = " ".join(program.cmtrace("why", "-r", old, status=3).stdout.split())
    assert "no_listener" in said and "which failures were harmless" in said


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["--failed"], 1),
        (["--problems", "-c", 1], 1),
        (["--failed", "--harmless"], 2),
        ([], 2),
        (["--failed", "--format", "json"], 2),
        (["--failed", "--format", "csv"], 2),
        (["--no-harmless", "--format", "json"], 1),
    ],
)
def test_only_text_of_failures_hides_the_harmless(tmp_path, arguments, shown):
    check = failure("close", "linger_abort", harmless="deliberate_reset")
    path = recording(tmp_path / "run.jsonl", [check, failure("close", "unread_data", 1)])
    result = program.cmtrace("-r", path, *arguments)
    assert "unread_data" in result.stdout and ("linger_abort" in result.stdout) == (shown == 2)
    assert ("1 harmless failure" in result.stderr) == (shown == 1)


RDMA = {"proto": "rdma", "via": "cm", "flow": None, "device": "mlx5_0", "device_port": 1}
VERBS = RDMA | {"via": "verbs", "lport": None, "rport": None, "port": None, "qpn": 7}


def test_an_rdma_port_is_one_problem_and_explains_nothing_before_it(why):
    down, earlier = why(
        [
            failure("close", "transport_error", 0, **RDMA),
            failure("stall", "port_down", 1, state="ESTABLISHED", **RDMA),
            failure("close", "port_down", 1, **RDMA),
            failure("close", "port_down", 2, comm="nccl", **VERBS),
        ]
    )
    assert down.summary == "2 RDMA connections of nccl and psql on mlx5_0 lost their port"
    assert (earlier.cause, earlier.follows) == ("transport_error", None)


def test_a_server_that_has_replied_knows_which_way_an_rdma_message_was_lost(why):
    (problem,) = why(
        [failure("stall", "no_reply", state="REQ_SENT", detail="no answer to the REQ", **RDMA)],
        [failure("stall", "no_reply", 0, SERVER, state="REP_SENT", detail="to the REP", **RDMA)],
    )
    assert (problem.count, problem.detail) == (1, "to the REP")
    assert "the way back" in problem.advice


def test_a_queue_pair_with_no_peer_has_none_in_its_summary(why):
    (problem,) = why([failure("connect", "bad_gid", laddr=None, raddr=None, **VERBS)])
    assert problem.summary == "1 RDMA connect from psql (pid 7) failed"
