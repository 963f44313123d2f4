"""Which events share a ladder: through NAT, across hosts, and never by mistake."""

import json
import random

import pytest

from cmtrace.model.batch import Batch
from cmtrace.views.ladders import Ladders
from cmtrace.views.pairing import CROWD
from cmtrace.views.timeline import Timeline, pairing_warning, title
from tests.program import cmtrace, rows
from tests.unit.samples import CLIENT, SERVER, START_NS, event, recording
from tests.unit.test_ladders import Drawn

ATTEMPT, FLOW, OTHER_FLOW = "a1b2c3000000", "a1b2c3d4e5f6", "ffeedd112233"
#: The server of CLIENT, behind both kinds of NAT.
BEHIND = SERVER | {"laddr": "172.17.0.2", "lport": 80, "raddr": "172.17.0.1", "rport": 61000}
TO_BEHIND = {
    "nat_addr": "172.17.0.2",
    "nat_port": 80,
    "snat_addr": "172.17.0.1",
    "snat_port": 61000,
}
FROM_CLIENT = {"nat_addr": "192.0.2.2", "nat_port": 5432}
FROM_CLIENT |= {"snat_addr": "192.0.2.1", "snat_port": 40000}
NOBODY = {"conn": None, "pid": None, "comm": None}
ROUTER = NOBODY | {"netns": 9, "drop_netns": 9, "drop_hook": "forward", "drop_device": "eth0"}
ROUTER |= {"cause": "firewall_drop"}
TITLE = "tcp 192.0.2.1:40000 -> 192.0.2.2:5432, after NAT 172.17.0.1:61000 -> 172.17.0.2:80"


def life(end, at=0.0, flow=FLOW, **fields):
    first = "connect" if end["role"] == "client" else "accept"
    return [
        event(kind, at + t, end, flow=flow, **fields) for t, kind in enumerate((first, "close"))
    ]


def reject(at=0.0, end=SERVER, **fields):
    usual = {"conn": None, "ok": False, "cause": "accept_queue_full", "flow": ATTEMPT}
    return event("reject", at, end, **usual | fields)


def failed(at=0.0, **fields):
    return event("connect", at, **{"ok": False, "cause": "refused", "flow": ATTEMPT} | fields)


def draw(events):
    drawn = Drawn()
    timeline = Timeline(drawn, [], live=False, several_clocks=len({e.host for e in events}) > 1)
    for each in sorted(events, key=lambda each: each.time):
        timeline.add(Batch([each]))
    timeline.finish()
    assert sum(ladder.size() for ladder in drawn) == len(events)
    return drawn


def sizes(ladders):
    return [{role: len(events) for role, events in each.ends.items()} for each in ladders]


@pytest.mark.parametrize("client", [{}, TO_BEHIND])
@pytest.mark.parametrize("server", [{}, FROM_CLIENT])
@pytest.mark.parametrize(("host", "skew"), [(None, 0.1), (None, -0.1), ("b", -500), ("b", 500)])
def test_ends_pair_through_nat_whoever_knows_of_it(client, server, host, skew):
    (ladder,) = draw([*life(CLIENT, **client), *life(BEHIND, skew, host=host, **server)])
    assert (title(ladder), ladder.flows_differ) == (TITLE, False)


@pytest.mark.parametrize("events", [life(CLIENT, **TO_BEHIND), life(BEHIND, **FROM_CLIENT)])
def test_one_end_alone_shows_the_translation(events):
    assert [*map(title, draw(events))] == [TITLE]


@pytest.mark.parametrize("hosts", [(None, None), ("a", "b")])
def test_equal_addresses_in_unrelated_namespaces_stay_apart(hosts):
    here, there = ({"host": host, "netns": n} for n, host in enumerate(hosts, 1))
    events = [
        *life(CLIENT, 0.0, **here),
        *life(SERVER, 0.1, OTHER_FLOW, conn=4, **there),
        *life(CLIENT, 0.2, OTHER_FLOW, conn=3, **there),
        *life(SERVER, 0.3, **here),
        event("message", 1.5, SERVER | NOBODY, role=None, message="RST", **here),
    ]
    found = [{each.netns for _, each in ladder.events()} for ladder in draw(events)]
    assert sorted(found, key=min) == [{1}, {2}]


@pytest.mark.parametrize(
    ("host", "at", "flow", "paired"),
    [
        ("b", 0.1, OTHER_FLOW, True),  # a middlebox
        ("a", 0.1, "a1b2c3999999", True),  # a SYN proxy
        ("a", 0.1, OTHER_FLOW, False),  # unrelated namespaces
        ("b", 600, OTHER_FLOW, False),  # the port was used again
    ],
)
def test_lone_ends_whose_flows_differ(host, at, flow, paired):
    ladders = draw([*life(CLIENT, host="a"), *life(SERVER, at, flow, host=host, netns=2)])
    assert [each.flows_differ for each in ladders] == ([True] if paired else [False, False])


def test_through_a_middlebox_each_use_of_a_port_finds_its_own_server():
    events = []
    for n in range(3):
        events += life(CLIENT, n * 1.5, f"{n}" * 12, conn=10 + n, host="a")
        events += life(SERVER, n * 1.5 + 0.1, f"{n + 5}" * 12, conn=20 + n, host="b")
    assert [each.conns for each in draw(events)] == [
        {"client": 10 + n, "server": 20 + n} for n in range(3)
    ]


@pytest.mark.parametrize("server", [SERVER, BEHIND])
@pytest.mark.parametrize("with_states", [False, True])
@pytest.mark.parametrize("times", [(0, 1, 3, 7, 15, 31, 66), (0, 1, 2, 3, 4, 5, 7, 11, 19)])
def test_a_late_success_has_the_rejects_of_its_earlier_syns(server, with_states, times):
    *dropped, last = times
    events = [reject(at, server) for at in dropped]
    events += [*life(CLIENT, last), *life(server, last + 0.1)]
    events += [event("state", -0.001, flow=ATTEMPT, new_state="SYN_SENT")] * with_states
    clock = [event("listen", at, {}, conn=1000 + at, ok=False) for at in range(last)]
    ladders = [each for each in draw(events + clock) if each.identity.flows]
    assert sizes(ladders) == [{"client": 2 + with_states, "server": len(dropped) + 2}]


def test_a_server_s_end_stays_open_after_a_reject():
    accept, close = event("accept", 1, SERVER, flow=FLOW), event("close", 60, SERVER, flow=FLOW)
    clock = event("listen", 30, {}, conn=99, ok=False)
    assert {"server": 3} in sizes(draw([reject(), accept, clock, close]))


@pytest.mark.parametrize("at", [-0.1, 0.1])
def test_a_refusal_pairs_across_a_nat_that_neither_host_knows_of(at):
    (ladder,) = draw([failed(host="a"), reject(at, BEHIND, host="b")])
    assert title(ladder) == TITLE


def test_attempts_with_one_flow_each_find_their_own_reject():
    events = [
        event("state", 0, flow=ATTEMPT),
        reject(0.1, rport=7),
        failed(0.2, conn=3, lport=7),
        reject(0.3),
        failed(0.4),
    ]
    for ladder in draw(events):
        assert ladder.ends["client"][0].lport == ladder.ends["server"][0].rport


def test_in_a_flood_an_attempt_s_flow_is_not_enough():
    flood = [failed(0.5, conn=10 + n, lport=1 + n, flow=f"{n:06x}" * 2) for n in range(CROWD + 9)]
    assert all(len(each.ends) == 1 for each in draw([failed(), reject(0.1, BEHIND), *flood]))


def test_a_stem_alone_is_not_enough():
    assert len(draw([*life(CLIENT), reject(0.1, BEHIND)])) == 2


def test_the_probes_of_a_scan_share_a_sequence_number_and_no_ladder():
    events = [reject(port / 100, lport=port, netns=port % 3) for port in range(1, 50)]
    assert len(draw(events)) == len(events)


@pytest.mark.parametrize("at", [-1, 1])
def test_a_router_s_reject_joins_the_server_s(at):
    before_snat = BEHIND | {"raddr": "192.0.2.1", "rport": 40000}
    ladders = draw([reject(at, before_snat, **ROUTER), reject(0, BEHIND, cause="no_listener")])
    assert sizes(ladders) == [{"path": 1, "server": 1}]


@pytest.mark.parametrize(
    ("fields", "side"),
    [
        ({"drop_hook": "prerouting"}, "path"),
        ({"drop_reason": "IP_INNOROUTES"}, "path"),
        ({"drop_hook": "input"}, "server"),
        ({"drop_hook": "prerouting", "pid": 812}, "server"),
        ({"drop_reason": "NO_SOCKET", "cause": "no_listener"}, "server"),
        ({}, "server"),
    ],
)
def test_whose_a_drop_is(fields, side):
    assert sizes(draw([reject(**NOBODY | {"cause": "kernel_drop"} | fields)])) == [{side: 1}]


@pytest.mark.parametrize("seed", range(5))
def test_no_ladder_mixes_connections_whose_addresses_and_stems_repeat(seed):
    chance, events = random.Random(seed), []
    for n in range(1, 400):
        stem, at = f"{chance.randrange(300):06x}", chance.uniform(0, 20)
        port, mark = 1000 + n if n % 2 else 999, {"uid": n, "netns": n}
        stem = stem if n % 2 else f"f{n:05x}"
        client, server = CLIENT | {"lport": port}, SERVER | {"rport": port}
        events += [reject(at, server, flow=f"{stem}a{n:05x}", **mark)]
        events += life(client, at + 1, f"{stem}b{n:05x}", conn=2 * n, **mark)
        events += life(server, at + 1.01, f"{stem}b{n:05x}", conn=2 * n + 1, **mark)
    ladders = draw(events)
    assert [len({each.uid for _, each in ladder.events()}) for ladder in ladders] == [1] * 399


@pytest.mark.parametrize("seed", range(10))
def test_events_that_contradict_each_other_are_each_drawn_once_and_leave_nothing(seed):
    pick, waiting, drawn = random.Random(seed).choice, Ladders([], bool(seed % 2)), 0
    for n in range(1000):
        fields = pick([{}, {}, TO_BEHIND, FROM_CLIENT, ROUTER, {"role": None}, {"lport": None}])
        fields = fields | {"conn": pick([None, pick(range(99))]), "ok": pick([True, False])}
        fields |= {"flow": pick([None, ATTEMPT, FLOW, OTHER_FLOW, f"a1b2c3{n:06}"])}
        kind, end = pick(["connect", "accept", "reject", "close"]), pick([CLIENT, SERVER, BEHIND])
        waiting.add([event(kind, n / 5, end, host=pick("ab"), **fields)])
        drawn += sum(each.size() for each in waiting.due(START_NS + n * 10**9 // 5))
    assert drawn + sum(each.size() for each in waiting.rest()) == 1000
    assert not (waiting.held_events or waiting._alike or waiting._by_conn or waiting._attempts)


@pytest.fixture
def across_a_router(tmp_path):
    late = {"retries": 1, "cause": "firewall_drop", "detail": "one SYN was dropped", **TO_BEHIND}
    events = [reject(0, **ROUTER), event("connect", 1, flow=FLOW, **late), *life(BEHIND, 1.5)[:1]]
    return recording(tmp_path / "routed.jsonl", events)


def test_a_drop_on_the_way_is_drawn_between_the_ends(across_a_router):
    drawn = cmtrace("timeline", "-r", across_a_router).stdout
    lines = [" ".join(line.split()) for line in drawn.split("\n")]
    assert lines[0].endswith(TITLE)
    assert lines[1:-2] == [
        "client: psql, pid 7 on here | | server: postgres, pid 812 on here",
        "+0.0 us |--------x on the way: reject firewall_drop",
        "| in netns 9 on here, forward, eth0",
        "+1.00 s connect ok firewall_drop | |",
        "+1.50 s | | accept ok",
        "verdict: connect ok firewall_drop: one SYN was dropped; still open",
    ]
    (row,) = rows("timeline", "-r", across_a_router, "--failed")
    assert (row["ok"], row["flows_differ"], len(row["events"])) == (True, False, 3)


def test_perfetto_gives_a_router_its_own_track(across_a_router):
    text = cmtrace("timeline", "-r", across_a_router, "--format", "perfetto").stdout
    entries = json.loads(text)["traceEvents"]
    (drop,) = (each for each in entries if each["name"] == "reject firewall_drop")
    names = [
        each["args"]["name"] for each in entries if each["ph"] == "M" and each["pid"] == drop["pid"]
    ]
    assert names == ["netns 9 on here", f"on the way {TITLE}"]


def queue_pair(own, peer, host, conn, at=0.0, gids=("lgid", "rgid")):
    """The life of one that was connected without the CM. Each end is a GID and a number."""
    end = {"proto": "rdma", "via": "verbs", "role": "client", "port": None, "device": "mlx5_0"}
    end |= {"host": host, "conn": conn, "comm": "train", "pid": conn}
    end |= {"qpn": own[1], "remote_qpn": peer[1]}
    end |= {name: gid for name, gid in (("lgid", own[0]), ("rgid", peer[0])) if name in gids}
    return [event("connect", at, end), event("close", at + 1, end)]


def conns(ladders):
    return sorted(sorted(each.conns.values()) for each in ladders)


A17, A18 = ("fe80::a", 17), ("fe80::a", 18)
B17, B18, C18 = ("fe80::b", 17), ("fe80::b", 18), ("fe80::c", 18)


@pytest.mark.parametrize("skew", [-0.5, 0.5])
@pytest.mark.parametrize(("peer", "host"), [(B17, "b"), (B18, "b"), (A18, "a")])
def test_queue_pairs_join_and_keep_their_sides_whichever_comes_first(peer, host, skew):
    ends = [*queue_pair(A17, peer, "a", 1), *queue_pair(peer, A17, host, 2, skew)]
    (ladder,) = draw(ends)
    assert ladder.conns == {"client": 1, "server": 2}
    assert title(ladder) == f"rdma fe80::a qp 17 <-> {peer[0]} qp {peer[1]}, without the CM"
    assert (ladder.clock_error_ns(), pairing_warning(ladder)) == (0, None)


def test_queue_pairs_with_the_same_numbers_on_other_hosts_stay_apart():
    events = [*queue_pair(A17, B18, "a", 1), *queue_pair(C18, A17, "c", 2, 0.1)]
    events += [*queue_pair(B17, A18, "b", 3, 0.2), *queue_pair(B18, A17, "b", 4, 500)]
    assert conns(draw(events)) == [[1, 4], [2], [3]]


@pytest.mark.parametrize("gids", [(), ("lgid",), ("lgid", "rgid")])
@pytest.mark.parametrize("peer", [B17, B18])
def test_numbers_that_are_used_again_make_another_ladder(peer, gids):
    events = [*queue_pair(A17, peer, "a", 1, 0, gids), *queue_pair(peer, A17, "b", 2, 0.1, gids)]
    events += [*queue_pair(peer, A17, "b", 3, 2, gids), *queue_pair(A17, peer, "a", 4, 2.1, gids)]
    ladders = draw(events)
    assert conns(ladders) == [[1, 2], [3, 4]]
    assert [bool(pairing_warning(each)) for each in ladders] == ["rgid" not in gids] * 2


def test_one_device_that_uses_a_number_again_is_not_its_own_peer():
    events = [*queue_pair(A17, B17, "a", 1, 0, ()), *queue_pair(A17, B17, "a", 2, 1.5, ())]
    assert conns(draw(events)) == [[1], [2]]


def test_queue_pairs_that_have_no_peer_yet_stay_apart():
    nobody = (None, None)
    ladders = draw([*queue_pair(A17, nobody, "a", 1), *queue_pair(B17, nobody, "b", 2)])
    assert conns(ladders) == [[1], [2]]
    assert title(ladders[0]) == "rdma qp ? <-> fe80::a qp 17, without the CM"


@pytest.mark.parametrize("form", ["text", "perfetto"])
def test_neither_queue_pair_is_called_client_or_server(tmp_path, form):
    recording(tmp_path / "a.jsonl", queue_pair(A17, B18, None, 1), "a")
    recording(tmp_path / "b.jsonl", queue_pair(B18, A17, None, 1), "b")
    shown = cmtrace("timeline", "-r", tmp_path, "--format", form).stdout
    if form == "text":
        owners = " ".join(shown.splitlines()[1].split())
        assert owners == "qp 17: train, pid 1 on a | | qp 18: train, pid 1 on b"
        assert "client" not in shown and "server" not in shown
    else:
        tracks = [e for e in json.loads(shown)["traceEvents"] if e["name"] == "thread_name"]
        assert sorted(each["args"]["name"][:5] for each in tracks) == ["qp 17", "qp 18"]
