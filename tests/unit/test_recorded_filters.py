"""Filters on recordings, where numbers are reused or a fold has lost what they go by."""

import pytest

import cmtrace
from tests.unit.samples import SERVER, event, recording

OUTER, INNER = "ab12" * 16, "cd34" * 16


def read(tmp_path, recorded, **filters):
    """The `conn` of each event that passes, and the notes."""
    with cmtrace.read(recording(tmp_path / "run.jsonl", recorded), **filters) as events:
        return [each.conn for each in events], events.notes


@pytest.mark.parametrize("more", [{}, {"events": "connect"}, {"failed": True}])
def test_the_first_life_is_chosen_whatever_the_other_filters_hide(tmp_path, more):
    events = [
        event("close", at=0, conn=1, pid=7, pid_lives=(1,)),
        event(at=1, conn=2, pid=7, pid_lives=(2,), ok=False),
        event(at=2, conn=3, pid=8, ancestors=(7, 1), pid_lives=(1, 2), ok=False),
        event(at=3, conn=4, pid=9, ancestors=(7, 1), pid_lives=(1, 1), ok=False),
    ]
    found, (note,) = read(tmp_path, events, pid=7, **more)
    assert found == [1, 4][bool(more) :] and f"--since {events[1].time}" in note


def test_a_process_that_outlives_one_run_is_found_in_the_next(tmp_path):
    events = [event(conn=1, pid=7, pid_lives=(3,)), event(at=1, conn=2, pid=7)]
    assert read(tmp_path, events, pid=7) == ([1, 2], [])


def test_container_covers_those_inside_it_and_not_the_host_s_namespace(tmp_path):
    nobody = {"pid": None, "comm": None, "netns": 5}
    events = [
        event(conn=1, netns=5, container=INNER, cgroup=f"/docker/{OUTER}/docker/{INNER}"),
        event(conn=2, **nobody, netns_containers=()),
        event(conn=3, **nobody, netns_containers=(OUTER,)),
        event(conn=4, **nobody),  # as an older release wrote it
    ]
    assert read(tmp_path, events, container=OUTER[:12]) == ([1, 3, 4], [])


def test_a_fold_that_a_filter_cannot_judge_is_counted(tmp_path):
    events = [
        event("reject", end=SERVER, conn=1, count=90, lport=None, port=None, rport=None),
        event("reject", end=SERVER, conn=2, count=7, rport=None),
        event("reject", end=SERVER, conn=3, count=5, lport=80, port=80, rport=None),
    ]
    found, (note,) = read(tmp_path, events, port=5432)
    assert found == [2] and note.startswith("90 events of a flood")
