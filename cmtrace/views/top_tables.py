"""The tables on the screen of `top`."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from cmtrace.events import Event
from cmtrace.model.batch import Backlog
from cmtrace.model.text import duration, endpoint, printable, process
from cmtrace.views import words
from cmtrace.views.columns import Column
from cmtrace.views.groups import Figures, Groups, Whereabouts
from cmtrace.views.sections import Section
from cmtrace.views.tables import WHERE, Key, cell, in_order, key_getter, named

#: The fields that may be shortened, and how far. The others are numbers, addresses or our words.
_NAMES = {"comm": 12, "peer_comm": 12, "cgroup": 24, "pod_uid": 13, "rule": 24, "detail": 24}
_NAMES |= dict.fromkeys((WHERE, "container_name", "pod", "pod_namespace", "unit", "netns_name"), 16)
_FIGURES = [
    Column("rate/s", right=True),
    Column("connects", right=True, spare=1),
    Column("accepts", right=True, spare=1),
    Column("failed", right=True),
    Column("p50", right=True, spare=3),
    Column("p99", right=True, spare=2),
    Column("top cause"),
]


def _commonest(causes: Mapping[str, int]) -> str:
    return printable(max(causes, key=causes.__getitem__, default=""))


def figure_cells(figures: Figures, rate: float) -> list[str]:
    counts = (figures.connects, figures.accepts, figures.failed)
    times = (duration(ns) if ns else "-" for ns in map(figures.percentile, (50, 99)))
    return [f"{rate:,.1f}", *(f"{count:,}" for count in counts), *times, _commonest(figures.causes)]


def _labels(
    by: Sequence[str], keys: Sequence[Key], wheres: Sequence[Whereabouts]
) -> tuple[list[Column], list[list[str]]]:
    """The groups' keys; and their places and protocols, unless those would tell nothing."""
    columns = [Column(f, cut_to=_NAMES.get(f, 0), loose=f.endswith("addr")) for f in by]
    rows = [[cell(named(by, key), field) for field in by] for key in keys]
    extras = {}
    if {WHERE, *words.PLACE_FIELDS}.isdisjoint(by) and any(each.place() for each in wheres):
        extras[Column(WHERE, cut_to=10)] = [each.place() or "-" for each in wheres]
    if "proto" not in by and any(each.protocols() not in ("tcp", "") for each in wheres):
        extras[Column("proto")] = [each.protocols() or "-" for each in wheres]
    for row, *more in zip(rows, *extras.values(), strict=True):
        row += more
    return [*columns, *extras], rows


def of_groups(
    groups: Groups, by: Sequence[str], keys: Sequence[Key], length: int, selected: int
) -> Section:
    figures = [groups.figures(key) for key in keys]
    columns, rows = _labels(by, keys, [each.whereabouts for each in figures])
    for row, key, each in zip(rows, keys, figures, strict=True):
        row += figure_cells(each, groups.rate(key))
    return Section([*columns, *_FIGURES], rows, length, selected)


def of_causes(total: Figures) -> Section:
    commonest = sorted(total.causes.items(), key=lambda pair: -pair[1])
    rows = [[printable(cause), f"{count:,}"] for cause, count in commonest]
    return Section([Column("failures by cause"), Column("count", right=True)], rows, len(rows))


def of_open(sockets: Sequence[Event], by: Sequence[str], height: int) -> Section:
    """The groups with the most stalled connections, and then with the most open."""
    key_of: Callable[[Event], Key] = key_getter(by)
    counts: Counter[Key] = Counter()
    stalls: defaultdict[Key, Counter[str]] = defaultdict(Counter)
    for socket in sockets:
        counts[key := key_of(socket)] += socket.count
        if not socket.ok:
            stalls[key][socket.cause or "unknown"] += socket.count
    stalled = Counter({key: causes.total() for key, causes in stalls.items()})
    first = heapq.nsmallest(
        height, counts, key=lambda key: (-stalled[key], -counts[key], in_order(key or ()))
    )
    wheres = {key: Whereabouts() for key in first}
    for socket in sockets:
        if where := wheres.get(key_of(socket)):
            where.add(socket.proto, words.place(socket))
    columns, rows = _labels(by, first, [*wheres.values()])
    for row, key in zip(rows, first, strict=True):
        row += [f"{counts[key]:,}", f"{stalled[key]:,}", _commonest(stalls.get(key, {}))]
    columns += [Column("open", right=True), Column("stalled", right=True), Column("top cause")]
    return Section(columns, rows, len(counts))


def of_queues(backlogs: Sequence[Backlog], height: int) -> Section:
    used = [q for q in backlogs if q.depth or q.drops]
    fullest = heapq.nsmallest(height, used, key=lambda q: (-q.depth / (q.limit + 1), -q.drops))
    fullest += islice((q for q in backlogs if not (q.depth or q.drops)), height - len(fullest))
    places = [words.place(q.listener) if q.listener else None for q in fullest]
    columns = [Column("listener", loose=True), Column("owner", cut_to=20)]
    columns += [Column(WHERE, cut_to=10)] * any(places)
    rows = [
        [
            endpoint(q.address, q.port),
            printable(process(q.comm, q.pid)),
            *[place or "-"] * any(places),
            f"{q.depth}/{q.limit}",
            f"{q.drops:,}",
        ]
        for q, place in zip(fullest, places, strict=True)
    ]
    columns += [Column("queue", right=True), Column("overflows", right=True)]
    return Section(columns, rows, len(backlogs))
