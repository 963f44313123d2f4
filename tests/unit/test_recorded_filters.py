"""Filters on recordings, where numbers are reused or a fold has lost what they go by."""

import time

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


NAMED = [
    event(conn=1, container=OUTER, container_name="web", pod="web-7d4b9", pod_namespace="shop"),
    event(conn=2, container=INNER, container_name="db", pod="web-7d4b9", pod_namespace="test"),
    event(conn=3, container="db" + OUTER[2:], comm="haproxy", errno="ECONNRESET", ok=False),
    event(conn=4, comm="nginx", cgroup="/system.slice/nginx.service/a", nat_addr="10.0.0.7"),
    event(conn=5, pid=None, comm=None, netns_containers=(OUTER, "web"), errno="EAGAIN"),
]


@pytest.mark.parametrize(
    ("filters", "found"),
    [
        ({"container": "web"}, [1, 5]),
        ({"container": "db"}, [2]),
        ({"container": ["/web", f"containerd://{INNER.upper()}"]}, [1, 2, 5]),
        ({"pod": "web-7d4b9"}, [1, 2]),
        ({"pod": "test/web-7d4b9"}, [2]),
        ({"unit": "nginx"}, [4]),
        ({"unit": "system.slice"}, [4]),
        ({"exclude_comm": "psql,haproxy"}, [4, 5]),
        ({"exclude_addr": "10.0.0.0/8"}, [1, 2, 3, 5]),
        ({"errno": "econnreset"}, [3]),
        ({"errno": [104, "EWOULDBLOCK"]}, [3, 5]),
    ],
    ids=str,
)
def test_names_exclusions_and_errno(tmp_path, filters, found):
    assert read(tmp_path, NAMED, **filters) == (found, [])


def test_a_name_that_was_first_taken_for_an_id_is_noted(tmp_path):
    found, (note,) = read(tmp_path, [NAMED[2], NAMED[1]], container="db")
    assert found == [3, 2] and note.startswith("--container db is a name")


@pytest.mark.parametrize(
    ("filters", "note"),
    [
        (
            {"comm": "psql,ngnix"},
            "ngnix: no event that was read has that name; did you mean nginx?",
        ),
        ({"pod": "web"}, "is of that pod; did you mean web-7d4b9?"),
        ({"container": "we"}, "is of that container; did you mean web?"),
        ({"unit": "sshd"}, "--unit sshd.service: no event that was read is of that unit"),
    ],
)
def test_a_name_that_no_event_has_is_noted(tmp_path, filters, note):
    _, (said,) = read(tmp_path, NAMED, **filters)
    assert said.endswith(note)


def test_a_name_that_only_other_filters_hide_is_not_noted(tmp_path):
    assert read(tmp_path, NAMED, comm="nginx", failed=True) == ([], [])


@pytest.fixture
def half_an_hour_east(monkeypatch):
    """The recordings here start at 14:32:11 in this zone."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "<+0030>-0:30")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("hours", "window", "found", "day"),
    [
        ([0, 1, 2], {"since": "15:32:11"}, [1, 2], None),
        ([0, 1, 2], {"since": "15:32:11.5"}, [2], None),
        ([0, 1, 2], {"until": "15:33"}, [0, 1], None),
        ([0, 1, 2], {"since": "15:30Z"}, [2], None),
        ([0, 1, 2], {"since": "9:00"}, [0, 1, 2], None),
        ([0, 1, 2], {"until": "14:00"}, [], None),
        ([0, 9, 10, 11], {"since": "00:10"}, [10, 11], "2026-03-02 00:10"),
        ([0, 9, 10, 11], {"since": "23:00", "until": "01:00"}, [9, 10], "2026-03-02 01:00"),
        ([0, 9, 10], {"until": "03:00"}, [0, 9, 10], "2026-03-02 03:00"),
        ([0, 23, 30], {"since": "13:00"}, [23, 30], "2026-03-02 13:00"),
        ([0, 23, 30], {"since": "14:32"}, [0, 23, 30], "2026-03-01 14:32"),
    ],
)
def test_a_time_of_day_is_on_the_recording_s_day(
    tmp_path, half_an_hour_east, hours, window, found, day
):
    events = [event(at=hour * 3600, conn=hour + 1) for hour in hours]
    numbers, notes = read(tmp_path, events, **window)
    assert [number - 1 for number in numbers] == found
    assert [day in note for note in notes] == [True] * bool(day)


@pytest.mark.parametrize("filters", [{"pid": 40}, {"pid": 30}, {"comm": "nvme"}])
def test_a_modules_connection_also_belongs_to_its_caller(tmp_path, filters):
    module = {"proto": "rdma", "pid": None, "comm": "nvme_rdma"}
    asked = event(conn=1, caller_pid=40, caller_comm="nvme", ancestors=(30, 1), **module)
    assert read(tmp_path, [asked, event(conn=2, **module)], **filters) == ([1], [])
