"""A program that was written against a release keeps working. Anything may be added."""

import pytest

import cmtrace
from tests.unit.released import describe, each_release

#: The keywords that trace() and read() took as **filters in 53e8c64.
FILTER_KEYWORDS = {
    **{"pid": 1, "no_children": True, "comm": "nginx", "uid": 0, "cgroup": "/", "container": "ab"},
    **{"netns": 1, "port": "80,443", "lport": [80], "rport": "1-9", "exclude_port": 22},
    **{"addr": "192.0.2.0/24", "laddr": "::1", "raddr": "::1", "ipv4": True, "ipv6": True},
    **{"proto": "tcp", "device": "rxe9", "events": "all", "failed": True, "problems": True},
    **{"cause": "no_reply", "exclude_cause": "refused", "slow": 0.5},
    **{"since": "2026-01-01 00:00", "until": "1m"},
}


@each_release
def test_flags(release):
    now = describe.flags()
    for name, then in release["flags"].items():
        assert now[name] | {"choices": then["choices"]} == then, name
        assert set(now[name]["choices"]) >= set(then["choices"]), name


@each_release
def test_json_fields(release):
    now = describe.json_fields(release["recordings"])
    missing = {sort: set(then) - set(now[sort]) for sort, then in release["json_fields"].items()}
    assert {sort: names for sort, names in missing.items() if names} == {}


@each_release
def test_new_csv_columns_go_last(release):
    now = describe.csv_columns(release["recordings"])
    for view, then in release["csv_columns"].items():
        assert now[view][: len(then)] == then, view


@each_release
def test_causes(release):
    assert set(describe.causes()) >= set(release["causes"])


@each_release
def test_python_api(release):
    now = describe.python_api()
    for name, then in release["python_api"].items():
        for part, promised in then.items():
            assert set(now[name][part]) >= set(promised), (name, part)
        positional = then.get("positional", [])
        assert now[name].get("positional", [])[: len(positional)] == positional, name


@pytest.mark.parametrize("keyword", FILTER_KEYWORDS)
def test_the_apis_filters(keyword):
    path = describe.RECORDINGS / "53e8c64-tcp.jsonl.gz"
    chosen = list(cmtrace.read(path, **{keyword: FILTER_KEYWORDS[keyword]}))
    assert "lost" in {event.event for event in chosen}  # which no filter hides
