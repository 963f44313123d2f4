"""`summary` and `why` skim the healthy lines of a recording, and must say the same as without."""

import random

import pytest

from cmtrace import api
from cmtrace.model.encoding import event_lines
from cmtrace.model.filters import parse_filters
from tests.program import cmtrace as run
from tests.unit.samples import CLIENT, SERVER, event, recording

EVENTS = 6000
#: A limit on the events has each of them read whole.
WHOLE = ("--count", "1000000")


def made_up(number, dice):
    at, end = number / 100, dice.choice([CLIENT, SERVER])
    if dice.random() < 0.01:
        return event(at=at, ok=False, errno="ECONNREFUSED", cause="no_listener", detail="shut")
    others = [
        event("connect", at, retries=int(dice.random() < 0.01), count=dice.choice([1, 1, 5])),
        event("close", at, end, closed_by=dice.choice(["local", "remote"])),
        event("state", at, end, old_state="SYN_SENT", new_state="ESTABLISHED"),
        event("accept", at, SERVER, host=dice.choice([None, "there"])),
    ]
    return dice.choice(others)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    dice = random.Random(1)
    events = [made_up(number, dice) for number in range(EVENTS)]
    events[3000:3000] = [event("socket", 30, state="ESTABLISHED"), event("lost", 30, count=2)]
    return recording(tmp_path_factory.mktemp("skimming") / "run.jsonl", events)


def outputs(*arguments):
    status = 3 if arguments[0] == "why" else 0
    results = (run(*arguments, *more, status=status) for more in ((), WHOLE))
    return [(result.stdout, result.stderr) for result in results]


def given_events(path, **filters):
    with api.open_recordings([path], parse_filters(filters), pytest.fail, counted_by=()) as events:
        return list(events)


def test_healthy_lines_are_counted_unless_a_filter_needs_more_of_them(sound):
    skimmed, whole = given_events(sound), given_events(sound, port=5432)
    assert len(skimmed) < len(whole) / 4
    assert sum(each.count for each in skimmed) == sum(each.count for each in whole)
    assert [each for each in skimmed if not each.ok] == [each for each in whole if not each.ok]


@pytest.mark.parametrize(
    "command",
    [
        "summary",
        "summary --events all --by event,host,closed_by,new_state,role",
        "summary --problems --by cause,errno,ok",
        "summary --comm psql --by lport",
        "summary --interval 7s --by event",
        "summary --by event --since 2026-03-01T14:02:40Z",
        "why",
    ],
)
def test_a_view_says_the_same_as_from_whole_events(sound, command):
    skimmed, whole = outputs(*command.split(), "--read", sound, "--format", "json")
    assert skimmed == whole and skimmed[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:-20] + b"\n",
        lambda line: b"\n" + line,
        lambda line: line[:-1],
        lambda line: line.replace(b'"comm"', b'"komm"'),
        lambda line: line.replace(b"psql", b"x" * 40_000),
        lambda line: line.replace(b'"ok":', b'"count":0,"ok":'),
        lambda line: line.replace(b'"connect"', b'"migrate"'),
    ],
)
def test_damage_in_the_middle_is_told_in_the_same_way(sound, tmp_path, damage):
    lines = sound.read_bytes().splitlines(keepends=True)
    lines[2000] = damage(event_lines([event(at=20)]))
    (path := tmp_path / "damaged.jsonl").write_bytes(b"".join(lines))
    status = 1 if len(lines[2000]) > 40_000 else 0
    skimmed, whole = (run("summary", "--read", path, *more, status=status) for more in ((), WHOLE))
    assert (skimmed.stdout, skimmed.stderr) == (whole.stdout, whole.stderr)
