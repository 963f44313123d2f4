"""A field, a protocol and a view can each be added without a change to the others."""

import gzip
import json
from typing import Annotated

import msgspec
import pytest

import cmtrace
from cmtrace import events
from cmtrace.events import NULL, Added, Reject, make
from cmtrace.model.batch import Batch, View
from cmtrace.model.encoding import event_lines
from cmtrace.model.filters import FILTERS, FilterOptions, Filters
from cmtrace.model.options import Options
from cmtrace.session import protocols
from cmtrace.session.live import Live
from cmtrace.session.tracer import Tracer
from cmtrace.views.several import Several
from tests.unit.released.describe import RECORDINGS
from tests.unit.samples import event


class LaterListen(cmtrace.Listen, tag="listen"):
    newest: Annotated[int | None, Added(1001)] = NULL


class LaterClose(cmtrace.Close, tag="close"):
    newer: Annotated[int | None, Added(1000)] = NULL


def test_an_added_field_is_null_in_an_old_recording_and_is_written():
    lines = gzip.decompress((RECORDINGS / "53e8c64-tcp.jsonl.gz").read_bytes()).splitlines()
    line = next(line for line in lines if line.startswith(b'{"event":"close"'))
    written = json.loads(event_lines([msgspec.json.decode(line, type=LaterClose)]))
    assert written.items() >= (json.loads(line) | {"newer": None}).items()


def test_added_columns_go_last_in_the_order_of_their_releases():
    later = {"listen": LaterListen, "close": LaterClose}
    assert events.columns((events.TYPES | later).values()) == (*events.FIELDS, "newer", "newest")


def test_the_api_and_the_header_know_each_filter_of_the_table():
    assert FilterOptions.__annotations__.keys() == {row.name for row in FILTERS}
    assert set(Filters.__struct_fields__) == {row.field for row in FILTERS}


class Poller(Tracer):
    def __init__(self, session):
        self.clock, self.closed = session.clock, False

    def sweep(self, batch, enabled):
        for cause in ("no_route", "no_reply") * enabled:
            batch.events.append(make(Reject, time=self.clock.now(), ok=False, cause=cause))

    def close(self):
        self.closed = True


def test_a_protocol_that_only_polls_loads_no_program(monkeypatch):
    monkeypatch.setattr(protocols, "REGISTRY", protocols.registered())
    protocols.register(protocols.Protocol("polled", lambda session: [Poller(session)]))
    with Live(Filters(proto=("polled",), cause=("no_reply",)), Options()) as live:
        causes = [each.cause for batch in live.batches(duration_ns=1) for each in batch.events]
        assert (causes, live.traced, live.probing) == (["no_reply"], ["polled"], {})
        assert not live.session.maps and not any(live.health())
    assert live.tracers[0].closed


class Log(View):
    def __init__(self, fails=False):
        self.seen, self._fails = [], fails

    def add(self, batch):
        self.seen += [each.event for each in batch.events]

    def dump(self):
        self.seen.append("dump")

    def finish(self):
        if self._fails:
            raise cmtrace.CmtraceError("the disk is full")
        self.seen.append("finish")

    def abandon(self):
        self.seen.append("abandon")


def test_several_views_share_a_run():
    first, second = Log(), Log()
    views = Several(first, second)
    views.add(Batch([event("connect"), event("reject", ok=False)]))
    views.dump()
    views.finish()
    assert first.seen == second.seen == ["connect", "reject", "dump", "finish"]


def test_a_view_that_fails_to_finish_has_the_later_ones_abandoned():
    first, last = Log(), Log()
    with pytest.raises(cmtrace.CmtraceError):
        Several(first, Log(fails=True), last).finish()
    assert (first.seen, last.seen) == (["finish"], ["abandon"])
