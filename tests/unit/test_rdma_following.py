"""Records in orders that no well-behaved peer causes. tests/rdma has the real conversations."""

import re
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from cmtrace.rdma import mad
from cmtrace.rdma.decode import HookRecord, Peer, Qp
from cmtrace.rdma.ends import LINGER_NS
from cmtrace.rdma.follower import Follower
from cmtrace.rdma.stopwatch import Stopwatch
from tests.rdma import mads

SMALL = st.integers(0, 2)
STATUSES = st.sampled_from([{}, {4: b"\1"}, {10: b"\0\4"}, {10: b"\0\x1c"}])
MESSAGES = st.builds(mads.build, st.sampled_from([*mads.ATTRIBUTES]), SMALL, SMALL, SMALL, STATUSES)
SITES = st.sampled_from(["mad_sent", "mad_received", "cm_send_handler", "cm_recv_handler"])


def follow(steps, capacity=1000):
    """Gives the follower, and how many events of each kind each end had."""
    counts = Counter()
    follower = Follower(
        SimpleNamespace(tcp_listener=lambda port: None),
        lambda kind, end, seen, fields: counts.update([(kind.event, end.conn)]),
        capacity,
        stall_ns=10**9,
        sees_ids=False,
        sees_mad_layer=True,
    )
    for number, (site, raw, status) in enumerate(steps, 1):
        follower.follow(HookRecord(site, number, number, status=status, message=mad.decode(raw)))
    return follower, counts


@seed(5)
@settings(max_examples=400, deadline=None, database=None)
@given(st.lists(st.tuples(SITES, MESSAGES, st.sampled_from([0, 5, 20])), max_size=30))
def test_each_message_shows_once_and_no_end_has_two_outcomes(steps):
    _, counts = follow(steps)

    shown = sum(count for (kind, _), count in counts.items() if kind == "message")
    assert shown == sum(site.startswith("mad_") for site, _, _ in steps)
    for conn in {conn for _, conn in counts}:
        assert counts["connect", conn] + counts["accept", conn] + counts["reject", conn] <= 1
        assert counts["close", conn] <= 1


@pytest.mark.parametrize("site", ["ib_send_cm_sidr_rep", "ib_send_cm_rej"])
def test_a_call_on_an_id_that_has_no_handler_makes_no_end(site):
    """So the kernel refuses a request itself. Where that call is inlined, no hook sees it."""
    follower, counts = follow([])
    follower.follow(HookRecord(site, 1, 1))
    follower.follow(HookRecord(site, 2, 2, returned=True))

    assert not counts and not follower.all()


QP_STEPS = st.tuples(
    st.sampled_from(
        ["qp_created", "ib_destroy_qp_user", "ib_dispatch_event", *["qp_modified"] * 5]
    ),
    st.sampled_from(["RESET", "INIT", "RTR", "RTR", "RTS", "RTS", "ERR"]),
    st.sampled_from([0, 0, -22]),
    st.sampled_from([1, 10**8, 10**10]),
)


@seed(5)
@settings(max_examples=400, deadline=None, database=None)
@given(st.lists(QP_STEPS, max_size=25))
def test_a_queue_pairs_events_make_sense_whichever_records_are_lost(steps):
    stories, now = defaultdict(str), 1
    host = SimpleNamespace(identify=lambda owner: (7, None), way_to=None, gids=lambda *port: [])
    host.netdev_of = lambda *port: None

    def emit(kind, end, record, fields):
        stories[end.conn] += f"{kind.event}{'' if fields.get('ok', True) else '!'} "

    follower = Follower(host, emit, 10, 10**9, sees_ids=True, sees_mad_layer=True)
    for number, (site, state, status, pause) in enumerate(steps, 1):
        qp = Qp(b"", 1, 17, "RC", state, 1, None, Peer(18, 0, "::1", 0) if state == "RTR" else None)
        record = HookRecord(site, now := now + pause, number, device="rxe0", port_number=1)
        follower.follow(record._replace(status=status, qp=None if "event" in site else qp))
        follower.stalls.look(now)
    follower.outcomes.release(None)

    for story in stories.values():
        assert re.fullmatch(r"connect! |connect (stall! stall )*(stall! )?(close!? )?", story)


def test_a_flood_of_requests_is_bounded_counted_and_forgotten():
    requests = [("mad_received", mads.build("REQ", n, n), 0) for n in range(1, 102)]
    follower, _ = follow(requests, capacity=10)

    assert (len(follower.ends), follower.ends.evicted) == (10, 91)
    follower.ends.expire(LINGER_NS + len(requests))
    assert len(follower.ends) == 0


@given(st.lists(st.tuples(st.sampled_from(["bind", "handshake", None]), st.integers(0, 10**9))))
def test_phases_add_up_in_any_order(steps):
    now, stopwatch = 7, Stopwatch(7)
    for phase, elapsed in steps:
        stopwatch.start(phase, now) if phase else stopwatch.stop(now)
        now += elapsed
    fields = stopwatch.finish(now, None)

    assert fields["setup_ns"] == sum(fields["phases_ns"].values()) == now - 7
    assert fields["phases_ns"]["app"] == sum(elapsed for phase, elapsed in steps if not phase)
