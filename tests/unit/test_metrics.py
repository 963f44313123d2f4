"""The labels of `serve --by`, the cap on series, and the gauges."""

import random
from collections import Counter

import pytest

from cmtrace.events import NS_PER_S
from cmtrace.model.batch import Backlog, Batch, Health
from cmtrace.model.options import Labelling
from cmtrace.views.metrics import Metrics
from cmtrace.views.metrics_gauges import Gauges, OpenNow
from cmtrace.views.metrics_labels import LABELS, label
from cmtrace.views.metrics_series import CappedCounter
from tests.program import cmtrace
from tests.unit.samples import SERVER, event

CAP = 100
REFUSED = {"ok": False, "cause": "no_listener"}
FLOODS = {
    "clients": lambda n: event("reject", 0, SERVER, raddr=f"10.0.0.{n}", port=n % 7 + 1, **REFUSED),
    "addresses": lambda n: event(pod="scanner", raddr=f"10.0.0.{n}", port=n % 3 + 1, **REFUSED),
    "ports": lambda n: event("reject", 0, SERVER, port=n + 1, **REFUSED),
    "owners": lambda n: event(pod=f"job-{n}", port=80, **REFUSED),
}


def counter():
    return CappedCounter(("event", "cause"), Labelling(("pod", "raddr"), CAP, 60 * NS_PER_S))


def add(series, events, now=0):
    for each in events:
        series.add(each, str(each.port), now)
    return dict(series.samples())


@pytest.mark.parametrize("floods", [*([name] for name in FLOODS), list(FLOODS)], ids="+".join)
def test_a_flood_leaves_room_and_keeps_the_total(floods):
    series = counter()
    add(series, [event(pod="early", **REFUSED)])
    for name in floods:
        add(series, map(FLOODS[name], range(1000)))
    found = add(series, [event(pod=pod, **REFUSED) for pod in ("early", "late")])
    assert found["connect", "no_listener", "5432", "early", "192.0.2.2"] == 2
    assert found["connect", "no_listener", "5432", "late", "192.0.2.2"] == 1
    assert len(found) <= CAP and sum(found.values()) == 3 + 1000 * len(floods)


def test_an_owner_outlasts_its_addresses():
    found = add(counter(), map(FLOODS["addresses"], range(1000)))
    assert {labels[3] for labels in found} == {"scanner"}
    assert found["connect", "no_listener", "1", "scanner", "other"] > 300


@pytest.mark.parametrize("cap", [1, 2, 10, 500])
def test_any_mixture_passes_the_cap_by_at_most_one_series_of_each_kind(cap):
    dice, series = random.Random(cap), CappedCounter(("event",), Labelling(("pod", "raddr"), cap))
    events = [dice.choice([*FLOODS.values()])(dice.randrange(900)) for _ in range(3000)]
    found, by_kind = add(series, events), Counter()
    for labels, count in found.items():
        by_kind[labels[0]] += count
    assert by_kind == Counter(each.event for each in events)
    assert len(found) <= cap + len(by_kind)


def test_dead_pods_free_their_room():
    series = counter()
    before = add(series, map(FLOODS["owners"], range(1000)))
    add(series, [FLOODS["owners"](0)], now=30)
    series.expire(61)
    assert [*series.samples()] == [(("connect", "no_listener", "80", "job-0", "192.0.2.2"), 2)]
    assert len(add(series, map(FLOODS["owners"], range(1000, 2000)), now=61)) == len(before)


def test_without_by_nothing_expires():
    series = CappedCounter(("event",), Labelling())
    before = add(series, [event(**REFUSED)])
    series.expire(1e9)
    assert dict(series.samples()) == before == {("connect", "5432"): 1}


def test_a_value_can_neither_break_the_page_nor_pass_for_other():
    given = [None, True, 0, "other", "a\nb\udcff", "café"]
    assert [*map(label, given)] == ["", "true", "0", "'other'", "a\\nb\\udcff", "café"]
    assert len(label("x" * 10_000)) == 400


def test_every_field_is_a_label_once_and_only_of_problems_and_connections():
    def names(by):
        metrics = Metrics(10, Health, {}, Labelling(by))
        metrics.add(Batch([event(handshake_ns=9), event("close", **REFUSED)]))
        return {s.name: [*s.labels] for family in metrics.collect() for s in family.samples}

    plain, labelled = names(()), names(LABELS)
    assert plain.pop("cmtrace_problems_total") == ["proto", "event", "cause", "port"]
    assert plain.pop("cmtrace_connections_total") == ["proto", "role", "port"]
    for name in ("cmtrace_problems_total", "cmtrace_connections_total"):
        assert sorted(labelled.pop(name)) == sorted(LABELS)
    assert labelled == plain


def test_harmless_failures_are_no_problem_and_what_the_kernel_lumped_is_other():
    metrics = Metrics(10, Health, {}, Labelling(("comm",)))
    metrics.add(Batch([event(harmless="fallback", **REFUSED)], [event(count=5, **REFUSED)]))
    (problem,) = metrics.collect()[1].samples
    assert (problem.labels["port"], problem.labels["comm"], problem.value) == ("other", "other", 5)


def gauges(now, max_ports=100, max_series=100, dialled=()):
    families = Gauges(max_ports, max_series, dialled).of(now)
    return [{tuple(s.labels.values()): s.value for s in family.samples} for family in families]


@pytest.mark.parametrize("limit", ["max_ports", "max_series"])
def test_the_gauges_give_their_room_to_ports_that_are_dialled(limit):
    rows = [event("socket", port=port, state="ESTABLISHED", count=2) for port in range(1, 501)]
    opened, *_ = gauges(OpenNow(rows), dialled={443}, **{limit: 2})
    by_port = {port: count for (_, _, port), count in opened.items()}
    assert by_port == {"443": 2, "1": 2, "other": 996}


def test_a_port_has_its_fullest_queue_and_a_random_port_no_series():
    figures = [(80, 1, 4), (80, 3, 4), (81, 5, 4), (82, 1, 0), (41234, 1, 2), (50051, 0, 4)]
    queues = [Backlog("::", port, "app", 1, depth, limit, 0) for port, depth, limit in figures]
    *_, ratios = gauges(OpenNow(backlogs=queues), dialled={50051})
    assert ratios == {("80",): 0.75, ("81",): 1, ("82",): 1, ("other",): 0.5, ("50051",): 0}


@pytest.mark.parametrize(
    ("option", "value", "remedy"),
    [
        ("--by", "pods", "did you mean pod?"),
        ("--by", "handshake_ns", "summary --by handshake_ns"),
        ("--max-series", "0", "above zero"),
        ("--expire", "soon", "give"),
    ],
)
def test_a_bad_value_is_named_with_its_remedy(option, value, remedy):
    said = cmtrace("serve", option, value, "--netns", "1", status=2).stderr.splitlines()[-1]
    assert option in said and value in said and remedy in said
