"""Damage costs only the damaged part, and makes up nothing."""

import gzip
import itertools
import random
from typing import NamedTuple

import msgspec
import pytest

from cmtrace.model.encoding import event_lines, json_lines
from cmtrace.recording.header import Header
from tests.program import cmtrace as run
from tests.unit.samples import event
from tests.unit.test_reading import read


class Part(NamedTuple):
    """A gzip member, or a line of a plain file."""

    data: bytes
    events: list


def parts(host, packed, members=6, each=20):
    """A recording in which an event's `uid` is its own, and its `comm` is the host."""
    first = 10**6 * ord(host)
    events = [
        event(at=n / 7 + ord(host) * 1000, conn=n + 1, uid=first + n, comm=host, lport=n * 37 + 1)
        for n in range(members * each)
    ]
    header = Header(format="cmtrace", version=1, host=host, run=host, events=len(events))
    if not packed:
        return [Part(json_lines([header]), []), *(Part(event_lines([e]), [e]) for e in events)]
    groups = [events[at : at + each] for at in range(0, len(events), each)]
    return [
        Part(gzip.compress(json_lines([header]), 0, mtime=0), []),
        *(Part(gzip.compress(event_lines(group), 3, mtime=0), group) for group in groups),
    ]


def joined(some):
    return b"".join(part.data for part in some)


def uids(some):
    return [each.uid for part in some for each in part.events]


def bare(each):
    """Without what reading adds or renumbers."""
    return msgspec.structs.replace(each, host=None, conn=each.conn % 10**12)


@pytest.fixture
def read_bytes(tmp_path):
    def reading(data):
        (tmp_path / "file").write_bytes(data)
        return read(tmp_path / "file")

    return reading


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def harm(kind, data, join, chance):
    """A range of the data, and what takes its place. The second recording starts at `join`."""
    start = chance.randrange(len(data))
    if chance.random() < 0.3:  # where a header can be lost
        start = join + chance.randrange(-200, 100)
    end = min(start + chance.choice([1, 7, 60, 512, 1500]), len(data))
    return {
        "flip": (start, start + 1, flipped(data[start : start + 1], chance.randrange(8))),
        "cut": (start, len(data), b""),
        "join": (start % join, join, b""),
        "zero": (start, end, bytes(end - start)),
        "overwrite": (start, end, chance.randbytes(end - start)),
        "delete": (start, end, b""),
        "insert": (start, start, chance.randbytes(end - start)),
    }[kind]


@pytest.mark.parametrize("packed", [True, False], ids=["gzip", "plain"])
@pytest.mark.parametrize("kind", ["flip", "cut", "join", "zero", "overwrite", "delete", "insert"])
def test_whatever_the_damage_the_rest_is_read(read_bytes, kind, packed):
    first = parts("a", packed, members=4)
    both = first + parts("b", packed, members=4)
    data, edges = joined(both), [0, *itertools.accumulate(len(part.data) for part in both)]
    written = {each.uid: each for part in both for each in part.events}
    for seed in range(150):
        start, end, new = harm(kind, data, len(joined(first)), random.Random(seed))
        events, said = read_bytes(data[:start] + new + data[end:])
        spared = [part for n, part in enumerate(both) if edges[n + 1] <= start or edges[n] >= end]
        found = [each.uid for each in events]
        assert set(found) >= set(uids(spared)), seed
        assert said or len(found) == len(written) or not packed or start in edges, seed
        if packed:
            assert [bare(each) for each in events] == [written[n] for n in sorted(set(found))], seed
            if not (kind == "delete" and start in edges and end in edges):
                assert all(each.host in (each.comm, None) for each in events), seed


def test_a_flipped_bit_costs_one_member_of_33(read_bytes):
    whole = parts("a", packed=True, members=33, each=8)
    before, hit, after = whole[:2], whole[2], whole[3:]
    hosts_kept = 0
    bits = range(0, 8 * len(hit.data), 11)
    for bit in bits:
        events, said = read_bytes(joined(before) + flipped(hit.data, bit) + joined(after))
        if said:  # gzip's time and system fields are not checked, and not used
            assert [each.uid for each in events] == uids(before + after), bit
            assert "is damaged" in said[0] and "cut short" not in str(said), bit
        else:
            assert [each.uid for each in events] == uids(whole), bit
        hosts_kept += events[-1].host == "a"
    assert hosts_kept > len(bits) / 2


def test_a_flip_in_the_last_member_is_not_called_a_cut(read_bytes):
    *before, last = parts("a", packed=True, members=2)
    for bit in range(0, 8 * len(last.data), 7):
        assert "cut short" not in str(read_bytes(joined(before) + flipped(last.data, bit))[1]), bit


def test_the_warning_says_what_was_lost(read_bytes):
    whole = parts("a", packed=True)
    start, size = len(joined(whole[:2])), len(whole[2].data)
    events, (where, count) = read_bytes(flipped(joined(whole), 8 * (start + size - 6)))
    last = whole[1].events[-1].time
    assert f"{size} bytes from offset {start:,}, after the event at {last}; `zcat FILE" in where
    assert "leaves 100 of its 120 events" in count and {each.host for each in events} == {"a"}


@pytest.mark.parametrize("bit", range(32))
def test_a_flip_in_the_magic_number_costs_only_the_header(read_bytes, bit):
    whole = parts("a", packed=True)
    assert [each.uid for each in read_bytes(flipped(joined(whole), bit))[0]] == uids(whole)


@pytest.mark.parametrize(("packed", "words"), [(True, "cut short"), (False, "line 121 is damaged")])
def test_a_cut_file_joined_to_a_whole_one(read_bytes, packed, words):
    cut, whole = parts("a", packed), parts("b", packed)
    events, (said,) = read_bytes(joined(cut)[:-50] + joined(whole))
    assert [each.uid for each in events] == uids(cut[:-1] + whole) and words in said
    assert all(each.host == each.comm for each in events)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    "ruin", [lambda data: flipped(data, 8 * 17), lambda data: bytes(len(data))]
)
def test_events_whose_header_is_lost_do_not_get_the_one_before(read_bytes, packed, ruin):
    first, (header, *rest) = parts("a", packed), parts("b", packed)
    events, (said,) = read_bytes(joined(first) + ruin(header.data) + joined(rest))
    assert {(each.comm, each.host) for each in events} == {("a", "a"), ("b", None)}
    assert len({each.conn for each in events}) == 240 and "no host" in said


def test_halves_of_lines_do_not_join_across_a_gap(read_bytes):
    one, two = (event_lines([event(uid=n, lport=n)]) for n in (1, 2))
    middle = one.index(b'"laddr"')
    texts = [one + one[:middle], one[middle:] + two[:middle], two[middle:] + two]
    head, lost, tail = map(gzip.compress, texts)
    events, _ = read_bytes(head + flipped(lost, 8 * len(lost) - 40) + tail)
    assert [(each.uid, each.lport) for each in events] == [(1, 1), (2, 2)]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("at", [0, 3])
def test_a_hole_of_megabytes_is_only_damage(tmp_path, packed, at):
    whole, path = parts("a", packed), tmp_path / ("file.gz" if packed else "file")
    path.write_bytes(joined(whole[:at]) + bytes(3 << 20) + joined(whole[at:]))
    events, (said,) = read(path)
    assert [each.uid for each in events] == uids(whole) and "damaged" in said


@pytest.mark.parametrize("through_pipe", [False, True])
def test_one_huge_member_is_checked_before_it_is_used(tmp_path, through_pipe):
    chance, path = random.Random(0), tmp_path / "file"
    events = [event(detail=chance.randbytes(1000).hex()) for _ in range(5000)]
    packed = gzip.compress(event_lines(events), 1)
    assert len(packed) > 5 << 20  # more than a pipe's spool keeps in memory
    path.write_bytes(flipped(packed, 8 * len(packed) - 40) + packed + joined(parts("a", True)))
    with path.open("rb") as file:
        source = "-" if through_pipe else path
        result = run("summary", "-r", source, "--by", "comm", "--format", "csv", stdin=file)
    assert result.stdout.split() == ["comm,count", "psql,5000", "a,120"]
    assert "is damaged" in result.stderr
