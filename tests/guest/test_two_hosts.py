"""Two guests connect over Soft-RoCE, and the link between them loses a REQ and then a REP.

What the link saw, and what the guests know without a tracer, is what the recordings must show.
"""

import json
import re
import shutil
import subprocess
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from tests.guest import boot, systems
from tests.guest.link import Link
from tests.guest.two_hosts import ADDRESSES, CLIENT, LOSES_REP, LOSES_REQ, PERFTEST, SERVER
from tests.program import cmtrace, rows
from tests.rdma.tracing import OUTCOMES, pick

pytestmark = pytest.mark.whole_matrix

PATIENCE_S = 20 * 60
HOSTS = (CLIENT, SERVER)
LOSSES = [(LOSES_REQ, "REQ"), (LOSES_REP, "REP")]
each_loss = pytest.mark.parametrize("port", dict(LOSSES), ids=["REQ", "REP"])


class Run:
    """What two guests left in their folders, and what crossed their link."""

    def __init__(self, folder, crossings):
        results = {host: folder / host / "results" for host in HOSTS}
        self.crossings = crossings
        self.facts = {h: json.loads((results[h] / "facts.json").read_text()) for h in HOSTS}
        reads = {host: ["--read", results[host] / "recording.jsonl"] for host in HOSTS}
        self.read_both = [*reads[CLIENT], *reads[SERVER]]
        self._events = {host: rows("trace", "--events", "all", *reads[host]) for host in HOSTS}
        self.ladders = rows("timeline", *self.read_both)

    def events(self, host, **fields):
        return [e for e in self._events[host] if pick(e, *fields) == tuple(fields.values())]

    def only(self, host, **fields):
        (event,) = self.events(host, **fields)
        return event

    def wire(self, port, name=None):
        return [each for each in self.crossings if each.port == port and name in (None, each.name)]

    def program(self, host, port):
        return self.facts[host]["programs"][str(port)]

    def clock_bounds_ns(self):
        """The least and the most by which the server's clock may have been ahead."""
        pairs = [*zip(*(self.facts[host]["clocks_ns"] for host in HOSTS), strict=True)]
        least = min(server[0] - client[1] for client, server in pairs)
        return least, max(server[1] - client[0] for client, server in pairs)


@pytest.fixture(scope="module", params=["6.1", "6.12", "newest"])
def run(request, farm, tmp_path_factory):
    system, folder = systems.SYSTEMS[request.param], tmp_path_factory.mktemp("two_hosts")
    with ExitStack() as stack:
        link, guests = stack.enter_context(closing(Link(HOSTS, LOSSES))), []
        for host in HOSTS:
            shutil.copytree(farm.project(system.name), folder / host / "project")
            command = ["python3", "-m", "tests.guest.two_hosts", host]
            log = stack.enter_context((folder / host / "log").open("wb"))
            output = {"stdout": log, "stderr": subprocess.STDOUT}
            guest = boot.start(system, folder / host, command, cable=link.cables[host], **output)
            guests.append(stack.enter_context(guest))
            stack.callback(guest.kill)
        try:
            link.carry(PATIENCE_S)
            for guest in guests:
                guest.wait(120)
        finally:
            logs = [(folder / host / "log").read_text(errors="replace") for host in HOSTS]
            print(system.release, *logs, *link.crossings, sep="\n")
    assert [boot.fetch_results(folder / host) for host in HOSTS] == [0, 0]
    return Run(folder, link.crossings)


def numbered(names):
    """Each name with the number of times that it came before."""
    return sorted((name, retry) for name, count in Counter(names).items() for retry in range(count))


def test_the_link_lost_a_request_and_then_a_reply_and_the_tracers_nothing(run):
    assert [(each.port, each.name) for each in run.crossings if each.lost] == LOSSES
    assert [run.events(host, event="lost") for host in HOSTS] == [[], []]


@each_loss
@pytest.mark.parametrize("host", HOSTS)
def test_the_messages_are_those_on_the_wire(run, host, port):
    def traced(direction):
        messages = run.events(host, event="message", port=port, direction=direction)
        return sorted(pick(each, "message", "retries") for each in messages)

    wire = run.wire(port)
    assert traced("sent") == numbered(each.name for each in wire if each.sender == host)
    came = [each.name for each in wire if each.sender != host and not each.lost]
    assert traced("received") == numbered(came)


@each_loss
def test_each_end_has_its_story_and_its_owner(run, port):
    stories = {CLIENT: ["connect", "close"], SERVER: ["listen", "accept", "close", "close"]}
    for host, role in zip(HOSTS, ("client", "server"), strict=True):
        events = run.events(host, port=port)
        outcomes = [each for each in events if each["event"] in OUTCOMES]
        assert [each["event"] for each in outcomes] == stories[host]
        assert all(each["ok"] for each in outcomes)
        owners = {pick(each, "role", "comm", "pid") for each in events}
        assert owners == {(role, "rping", run.program(host, port)["pid"])}


@each_loss
def test_the_outcomes_agree_with_the_wire(run, port):
    connect = run.only(CLIENT, event="connect", port=port)
    accept = run.only(SERVER, event="accept", port=port)
    requests, replies = run.wire(port, "REQ"), run.wire(port, "REP")
    local, remote = ("laddr", "comm_id", "qpn"), ("raddr", "remote_comm_id", "remote_qpn")
    for message, sender, receiver in (
        (requests[0], connect, accept),
        (replies[0], accept, connect),
    ):
        said = (ADDRESSES[message.sender], message.comm_id, message.qpn)
        assert pick(sender, *local) == pick(receiver, *remote) == said
    assert connect["lport"] == accept["rport"]
    assert connect["retries"] == len(requests) - 1
    assert connect["handshake_ns"] > 4e9  # no resend comes sooner

    for host, opened in ((CLIENT, connect), (SERVER, accept)):
        close = run.only(host, event="close", conn=opened["conn"])
        asked = host in {each.sender for each in run.wire(port, "DREQ")}
        assert close["closed_by"] == ("local" if asked else "remote")


@each_loss
def test_timeline_has_one_ladder_with_all_of_both_ends(run, port):
    (ladder,) = [each for each in run.ladders if each["events"][0]["port"] == port]
    for host, opening in ((CLIENT, "connect"), (SERVER, "accept")):
        drawn = [each for each in ladder["events"] if each["host"] == host]
        own = run.events(host, conn=run.only(host, event=opening, port=port)["conn"])
        assert [pick(e, "time", "event") for e in drawn] == [pick(e, "time", "event") for e in own]
    assert ladder["ok"]


@each_loss
def test_the_text_names_both_hosts_and_has_the_messages_in_order(run, port):
    text = cmtrace("timeline", *run.read_both, "--port", port).stdout
    print(text)
    (verdict,) = re.findall(r"^verdict: connect ok (.*)", text, re.M)
    assert {LOSES_REQ: "the request was resent", LOSES_REP: "the REP was resent"}[port] in verdict
    for host, role in zip(HOSTS, ("client", "server"), strict=True):
        assert f"{role}: rping, pid {run.program(host, port)['pid']} on {host}" in text
    steps = re.findall(r"\b[A-Z]+ (?:sent|received)", text)
    handshake = [f"{name} {way}" for name in ("REQ", "REP", "RTU") for way in ("sent", "received")]
    assert [step for step in dict.fromkeys(steps) if step in handshake] == handshake


def test_no_ladder_overstates_how_far_the_clocks_differ(run):
    least_ns, most_ns = run.clock_bounds_ns()
    for ladder in run.ladders:
        assert min(least_ns, 0) <= (ladder["clock_error_ns"] or 0) <= max(most_ns, 0)


def test_why_blames_each_loss_once_and_nothing_else(run):
    # As it exits, perftest may reset its TCP connection.
    problems = rows("why", *run.read_both, "--proto", "rdma", status=3)
    assert sorted(pick(each, "port", "count") for each in problems) == [(LOSES_REQ, 1)]


def test_perftest_swaps_its_numbers_over_tcp(run):
    assert {each.port for each in run.crossings} == {LOSES_REQ, LOSES_REP}
    (ladder,) = [each for each in run.ladders if each["events"][0]["port"] == PERFTEST]
    owners = {pick(e, "proto", "host", "pid") for e in ladder["events"] if e["event"] == "close"}
    assert owners == {("tcp", host, run.program(host, PERFTEST)["pid"]) for host in HOSTS}
