"""When a ladder is drawn, and what bounds those that wait."""

import json

import pytest

from cmtrace.model.batch import Batch
from cmtrace.views import ladders
from cmtrace.views.ladder import MAX_EVENTS_AT_END
from cmtrace.views.ladders import Ladders
from cmtrace.views.timeline import Timeline
from tests.program import cmtrace, rows
from tests.unit.samples import SERVER, START_NS, event, recording

EMFILE = {"ok": False, "errno": "EMFILE", "cause": "fd_limit", "raddr": None, "rport": None}
REFUSED = {"ok": False, "errno": "ECONNREFUSED", "cause": "no_listener"}
RESET = {"ok": False, "errno": "ECONNRESET", "cause": "peer_reset"}


class Drawn(list):
    draw = list.append

    def finish(self):
        pass


def due_each_second(script, seconds):
    """`script` gives each second's events. Gives the second at which each ladder is drawn."""
    waiting, drawn = Ladders([], several_clocks=False), []
    for second in range(seconds):
        waiting.add(script(second))
        drawn += [(second, each.conns) for each in waiting.due(START_NS + second * 10**9 + 1)]
    return drawn


def test_a_ladder_that_never_goes_quiet_holds_up_no_other_and_is_drawn_in_parts():
    def script(second):
        refusal = [event(at=1, **REFUSED)] * (second == 1)
        return [event("accept", second, SERVER, **EMFILE), *refusal]

    looping, other = {"server": SERVER["conn"]}, {"client": 1}
    assert due_each_second(script, 20) == [(3, other), (8, looping), (17, looping)]


def test_an_end_that_closes_long_after_the_other_still_waits_for_late_events():
    script = {
        0: [event(), event("accept", 0, SERVER), event("close")],
        30: [event("close", 30, SERVER)],
        31: [event("message", 31, SERVER, message="RST", direction="sent")],
    }
    drawn = due_each_second(lambda second: script.get(second, []), 40)
    assert drawn == [(33, {"client": 1, "server": 2})]


@pytest.fixture
def repetitive(tmp_path):
    repeats = [event()] * 3000 + [event(count=7)] * 1000 + [event(handshake_ns=10**9)]
    return recording(tmp_path / "repeats.jsonl", [*repeats, event("close", 1, **RESET)])


#: One more connect is kept, as the first of its sort past the limit.
LEFT_OUT = 3000 + 7 * 1000 + 1 - (MAX_EVENTS_AT_END + 1)


def test_a_repeated_event_is_counted_and_spoils_neither_verdict_nor_filter(repetitive):
    (row,) = rows("timeline", "-r", repetitive, "--slow", "500ms")
    assert len(row["events"]) == MAX_EVENTS_AT_END + 2
    assert (row["left_out"], row["cause"]) == (LEFT_OUT, "peer_reset")


@pytest.mark.parametrize("form", ["text", "json", "perfetto"])
def test_each_format_says_what_it_leaves_out(repetitive, form):
    result = cmtrace("timeline", "-r", repetitive, "--format", form)
    assert f"leave out {LEFT_OUT:,} events" in result.stderr
    if form == "text":
        assert f"left out: {LEFT_OUT:,} more events" in result.stdout
    else:
        assert json.loads(result.stdout)


def test_an_end_that_learns_its_addresses_late_brings_its_count():
    nameless = [event("call", lport=None)] * (MAX_EVENTS_AT_END + 10)
    waiting = Ladders([], several_clocks=False)
    waiting.add([event("accept", 0, SERVER), *nameless, event()])
    (ladder,) = waiting.rest()
    assert ladder.size() + ladder.left_out == len(nameless) + 2
    assert waiting.held_events == 0


@pytest.mark.parametrize(("limit", "value"), [("MAX_LADDERS", 10), ("MAX_HELD_EVENTS", 50)])
def test_past_a_limit_the_oldest_are_drawn_early_and_counted(monkeypatch, capsys, limit, value):
    monkeypatch.setattr(ladders, limit, value)
    drawn = Drawn()
    timeline = Timeline(drawn, [], live=False, several_clocks=False)
    for conn in range(1, 101):
        timeline.add(Batch([event(conn=conn, lport=conn)] * 5))
    assert [each.conns["client"] for each in drawn] == [*range(1, 91)]
    timeline.finish()
    assert sum(each.size() for each in drawn) == 500
    assert "90 ladders ended early" in capsys.readouterr().err


def test_nothing_grows_while_time_stands_still(monkeypatch):
    monkeypatch.setattr(ladders, "MAX_LADDERS", 10)
    waiting, drawn = Ladders([], several_clocks=False), 0
    for conn in range(1, 1001):
        waiting.add([event(conn=conn, lport=conn, **REFUSED)] * 3)
        drawn += len([*waiting.due(START_NS)])
    assert max(len(each) for each in vars(waiting).values() if hasattr(each, "__len__")) <= 20
    assert (drawn, len([*waiting.due(START_NS + 3 * 10**9)]), waiting.cut_short) == (990, 10, 0)
