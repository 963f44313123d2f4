"""NAT, drops, rules and peers in the filters, the views and recordings."""

import csv
import json
import re

import pytest

from cmtrace import read
from cmtrace.drops import DROPS
from cmtrace.guide.explain import lookup
from cmtrace.model.batch import Batch, Health
from cmtrace.model.filters import Filters
from cmtrace.model.options import Options
from cmtrace.recording.files import Files
from cmtrace.recording.header import Header
from cmtrace.recording.recorder import FlightRecorder, Recorder
from cmtrace.run.request import Request
from cmtrace.views.groups import Groups
from cmtrace.views.metrics import Metrics
from cmtrace.views.top import counted_fields
from tests.program import cmtrace, rows
from tests.unit.samples import SERVER, event, recording
from tests.unit.test_pairing import BEHIND, FLOW, FROM_CLIENT, ROUTER, TO_BEHIND, reject

TEXTS = ["flow", "nat_addr", "snat_addr", "peer_comm", "peer_cause", "rule"]
TEXTS += ["drop_reason", "drop_hook", "drop_device"]
NUMBERS = ["nat_port", "snat_port", "peer_pid", "peer_netns", "drop_netns"]
BOTH_ENDS = [event(**TO_BEHIND), event("accept", 0, BEHIND, **FROM_CLIENT)]
RETRIED = event("accept", 1, SERVER, queue_ns=5000, retries=2, cause="firewall_drop")


@pytest.mark.parametrize(
    ("part", "of_client", "of_server"),
    [
        ("port", (40000, 61000), (5432, 80)),
        ("addr", ("192.0.2.1", "172.17.0.1"), ("192.0.2.2", "172.17.0.2")),
    ],
)
def test_a_filter_matches_before_or_after_nat(tmp_path, part, of_client, of_server):
    path = recording(tmp_path / "nat.jsonl", BOTH_ENDS)

    def roles(name, value):
        return [each.role for each in read(path, **{name: value})]

    for values, own, other in ((of_client, "client", "server"), (of_server, "server", "client")):
        for value in values:
            assert roles(part, value) == ["client", "server"]
            assert (roles(f"l{part}", value), roles(f"r{part}", value)) == ([own], [other])
            assert part == "addr" or roles("exclude_port", value) == []
    assert roles("port", 81) == roles("addr", "10.0.0.0/8") == []
    assert roles("exclude_port", 81) == ["client", "server"]


def test_text_shows_nat_and_a_retried_accept(tmp_path):
    events = [*BOTH_ENDS, event(nat_addr="fd00::2", nat_port=80), RETRIED]
    events += [event(at=1, ok=False, cause="no_reply", snat_addr="10.0.0.1", snat_port=9)]
    lines = cmtrace("-r", recording(tmp_path / "nat.jsonl", events)).stdout.splitlines()
    assert [line.split(maxsplit=7)[-1] for line in lines[2:]] == [
        "ok, via NAT to 172.17.0.2:80 as 172.17.0.1:61000",
        "ok, asked for 192.0.2.2:5432, really from 192.0.2.1:40000",
        "ok, via NAT to [fd00::2]:80",
        "ok queued 5.0 us, 2 retries firewall_drop",
        "no_reply, via NAT as 10.0.0.1:9",
    ]


def test_tables_group_by_the_new_fields(tmp_path):
    events = [*BOTH_ENDS, reject(rule="drop", **ROUTER), reject(rule="drop", **ROUTER)]
    path = recording(tmp_path / "run.jsonl", events)
    found = rows("summary", "-r", path, "--by", "rule,drop_hook,nat_port")
    expected = [("drop", "forward", None, 2), (None, None, 80, 1), (None, None, 5432, 1)]
    assert [tuple(row.values()) for row in found] == expected
    groups = Groups(("rule",), 0)
    groups.add(events, [], [])
    assert groups.figures(("drop",)).failed == 2


@pytest.mark.parametrize("field", TEXTS + NUMBERS)
def test_the_kernel_is_not_asked_to_count_by_what_it_does_not_know(field):
    request = Request(filters=Filters(), options=Options())
    assert request.counted_in_kernel(counted_fields(["port"])).options.counting
    assert not request.counted_in_kernel(counted_fields([field])).options.counting


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    events = []
    for text, number in [("=1+\x1b[2J\x9b\n\u202e%s", -1), ("", 0), ("@" * 3000, 10**99)]:
        fields = dict.fromkeys(TEXTS, text) | dict.fromkeys(NUMBERS, number)
        events += [event(**fields), event("accept", 0, SERVER, **fields, retries=number)]
        events += [reject(**ROUTER | fields), event("close", **fields, laddr=None, role=None)]
    return recording(tmp_path_factory.mktemp("hostile") / "run.jsonl", events)


@pytest.mark.parametrize(
    "command",
    [
        "trace",
        "trace --addr 192.0.2.1 --rport 5432 --format json",
        "trace --format csv",
        f"summary --by {','.join(TEXTS + NUMBERS)}",
        f"summary --by {','.join(TEXTS)} --format csv",
        "timeline",
        "timeline --format perfetto",
    ],
)
def test_hostile_values_stay_text(hostile, command):
    text = cmtrace(*command.split(), "-r", hostile).stdout
    assert "[2J" in text and text.replace("\n", "").isprintable()
    if "csv" in command:
        cells = [cell for row in csv.reader(text.splitlines()) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "@"))]


def test_a_value_of_the_wrong_type_costs_only_its_line(tmp_path):
    path = recording(tmp_path / "run.jsonl", [event(rule="x"), event(nat_port=5), event()])
    path.write_text(path.read_text().replace('"x"', "[1]").replace('port":5,', 'port":{},'))
    result = cmtrace("-r", path, "--format", "json")
    assert len(result.stdout.splitlines()) == 1 and "rule" in result.stderr


def record(path, events, triggers=None):
    view = Recorder(Files(path, Header(format="cmtrace", version=1), None, None))
    view = FlightRecorder(view, triggers, 1, 1, 1 << 20, print) if triggers else view
    view.add(Batch(events))
    view.finish()
    return list(read(path))


def test_a_recording_leaves_out_the_usual_nulls_and_json_has_them(tmp_path):
    nulls = ',"nat_addr":null,"nat_port":null,"snat_addr":null,"snat_port":null'
    events = [event(flow=FLOW), *BOTH_ENDS, reject(rule=nulls, **ROUTER)]
    path = tmp_path / "run.jsonl"
    assert record(path, events) == events
    healthy = json.loads(path.read_text().splitlines()[1])
    assert healthy.keys() & {*TEXTS, *NUMBERS} == {"flow"}
    assert all(row.keys() >= {*TEXTS, *NUMBERS} for row in rows("trace", "-r", path))


def test_a_retried_accept_is_a_problem_and_no_failure(tmp_path):
    assert record(tmp_path / "failed", [RETRIED], ["failed"]) == []
    assert record(tmp_path / "cause", [RETRIED], ["firewall_drop"]) == [RETRIED]
    assert list(read(tmp_path / "cause", problems=True)) == [RETRIED]
    metrics = Metrics(10, Health, {})
    metrics.add(Batch([RETRIED, event("accept", 2, SERVER)]))
    (sample,) = metrics.collect()[0].samples
    assert (sample.labels["outcome"], sample.labels["cause"], sample.value) == ("ok", "", 2)


def test_every_drop_reason_is_explained_in_clauses():
    for name, drop in DROPS.items():
        for spelling in (name, name.lower(), f"skb_drop_reason_{name}"):
            assert drop in [entry[1:] for entry in lookup(spelling)]
        assert all(re.fullmatch(r"([^A-Z]|[A-Z]{2}).*[^.]", clause) for clause in drop)
    assert "TTL" in cmtrace("explain", "ip_inhdr").stdout
    assert "did you mean IP_INHDR?" in cmtrace("explain", "IP_INHD", status=2).stderr
