"""Fuzzes the reading of recordings, and each view of what is read. Any error but a refusal is a
finding, as is a slow input.

    pip install atheris
    python -m tests.fuzz.recordings -max_total_time=600
"""

import gzip
import os
import random
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["cmtrace"]):
    from cmtrace.diagnosis import report
    from cmtrace.diagnosis.diagnosis import Diagnosis
    from cmtrace.errors import CmtraceError
    from cmtrace.events import KINDS
    from cmtrace.host.output import Output
    from cmtrace.model.filters import parse_filters
    from cmtrace.recording.replay import Replay
    from cmtrace.views.ladder_text import TextLadders
    from cmtrace.views.latency import Latency
    from cmtrace.views.perfetto import Perfetto
    from cmtrace.views.stream import CsvStream, JsonStream, TextStream
    from cmtrace.views.summary import Summary
    from cmtrace.views.tables import GROUPABLE, Layout, Tables
    from cmtrace.views.timeline import JsonLadders, Timeline
    from cmtrace.views.times import TIME_FORMATS, Times

from tests.fuzz.running import fuzz
from tests.unit.released.describe import RECORDINGS

OUTPUT = Output(Path(os.devnull))
FOLDER = tempfile.TemporaryDirectory()
VIEWS = [
    *(lambda style=style: TextStream(OUTPUT, Times(style), True, True) for style in TIME_FORMATS),
    lambda: JsonStream(OUTPUT, True),
    lambda: CsvStream(OUTPUT),
    lambda: Tables(OUTPUT, Layout(("comm", "port", "ok", "container")), Summary, True),
    lambda: Tables(OUTPUT, Layout(GROUPABLE, "csv", limit=2), Summary),
    lambda: Tables(OUTPUT, Layout(("comm",), sort="p99", limit=1), Latency),
    lambda: Tables(OUTPUT, Layout(("port",), "json"), Latency, True),
    lambda: Timeline(TextLadders(OUTPUT, True), [], live=False, several_clocks=False),
    lambda: Timeline(JsonLadders(OUTPUT), [], live=False, several_clocks=True),
    lambda: Timeline(Perfetto(OUTPUT), [], live=False, several_clocks=False),
    lambda: Diagnosis(lambda found: report.write(found, OUTPUT, "text", None, None)),
]
FILTERS = [{}, {}, {"pid": 187}, {"addr": "192.0.2.0/24", "problems": True}]
WORDS = [b"\x1f\x8b\x08\0", b'{"event":"', b'{"format":"cmtrace","version":1', b"\0" * 32, b"null"]
WORDS += [b'"count":2,', b'"host":"b",', b"\xff\xfe", b'"lost"', b"+23:59"]
VALUE = re.compile(rb'(?<=":)(-?\d+|null|"[^"]*")')
NUMBERS = [b"null", b"0", b"1", b"-1", b"-5000", b"9" * 19, b"9" * 100, b"-" + b"9" * 100]
TEXTS = [b"null", b'""', b'"%s%"', b'"\\u0000\\u001b\\n"', b'"::"', b'"client"', b'"server"']
TEXTS += [b'"9999-12-31T23:59:59.999999999Z"', b'"0001-01-01T00:00:00.000000000Z"']


def files(data, shape):
    """A changed byte spoils a checksum, so some inputs are packed here to get past it."""
    halves = data[: len(data) // 2], data[len(data) // 2 :]
    packed = [gzip.compress(half, 1, mtime=0) for half in halves]
    contents = [[data], [b"".join(packed)], [packed[0][:-9] + packed[1]], [data, packed[1]]][shape]
    for number, content in enumerate(contents):
        (path := Path(FOLDER.name, str(number))).write_bytes(content)
        yield path


def read(data):
    """The first byte chooses the files' shape, the filters and the limits; the second, the view."""
    (choice, view_number), data = data[:2].ljust(2), data[2:]
    filters = parse_filters(FILTERS[choice >> 2 & 3], KINDS)
    interval_ns, duration_ns = (10**9 if choice & bit else None for bit in (16, 32))
    with suppress(CmtraceError):
        replay = Replay([*files(data, choice & 3)], filters, str.encode, True)
        view = VIEWS[view_number % len(VIEWS)]()
        for batch in replay.batches(interval_ns, duration_ns):
            view.add(batch)
        view.finish()


def mutate(data, max_size, seed):
    """Changed bytes seldom leave an event for the views, so half the changes are whole values."""
    chance = random.Random(seed)
    if chance.random() < 0.5:
        return atheris.Mutate(data, max_size)
    text = data[2:]
    for _ in range(chance.randrange(1, 6)):
        if values := list(VALUE.finditer(text)):
            old = chance.choice(values)
            new = chance.choice(TEXTS if old[0].startswith(b'"') else NUMBERS)
            text = text[: old.start()] + new + text[old.end() :]
    return (chance.randbytes(2) + text)[:max_size]


def seeds():
    for path in sorted(RECORDINGS.iterdir()):
        header, *lines = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
        for number, at in enumerate(range(0, len(lines), 11)):
            some = lines[at : at + 4]
            yield bytes([number * 7 % 64, number]) + b"".join([header, *some])
            members = [gzip.compress(header, 0), *map(gzip.compress, some)]
            yield bytes([16, number]) + b"".join(members)


if __name__ == "__main__":
    fuzz(read, seeds(), WORDS, mutate)
