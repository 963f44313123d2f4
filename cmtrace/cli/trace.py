"""`cmtrace trace`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from cmtrace.cli import options
from cmtrace.cli.arguments import parse_request
from cmtrace.cli.options import LIVE_OR_RECORDED
from cmtrace.cli.parsing import Tracing
from cmtrace.events import FIELDS, FILTERS_FIELDS, PHASE_FIELDS
from cmtrace.host.output import Output
from cmtrace.model import values
from cmtrace.model.batch import View
from cmtrace.run.feed import run
from cmtrace.views.times import Times
lazy from cmtrace.recording.replay import Replay
lazy from cmtrace.session.live import Live
lazy from cmtrace.views.fields import FieldStream
lazy from cmtrace.views.stream import CsvStream, JsonStream, TextStream
lazy from cmtrace.views.terminal import Folding

_FIELDS = [field for field in FIELDS if field not in FILTERS_FIELDS]
_OUTPUT = [
    *options.output("text", "json", "csv"),
    options.listed("Output", "--fields", "FIELD", "Show only these fields of events.", _FIELDS),
    options.TIME_FORMAT,
    options.NO_FOLD,
]


@click.command(cls=Tracing, params=[*LIVE_OR_RECORDED, *_OUTPUT])
def trace(time_format: str, fields: Sequence[str], no_fold: bool, **shared: Any) -> None:
    """Print each event as it happens. This is the default.

    Different filters combine with AND. One filter repeated, or given a comma list, is an OR.

    \b
    Examples:
      sudo cmtrace --port 5432
      sudo cmtrace --pid 812 --problems
      sudo cmtrace --phases -- curl -s http://127.0.0.1:8080/
      cmtrace --read incident.jsonl --failed --json
      sudo cmtrace --failed -c 5 --fields time,container_name,raddr,cause
    """
    request = parse_request(shared)
    parse = partial(values.choice, choices=_FIELDS, noun="a field")
    fields = values.parse_list("fields", parse, fields)
    if not set(fields).isdisjoint(PHASE_FIELDS):
        request = request.with_phases()
    live = not request.read
    folding = Folding(not no_fold, live, footer=live and not request.command)

    def make_view(source: Live | Replay) -> View:
        output, phases = Output(request.output), bool(request.options.phases)
        if fields:
            return FieldStream(output, fields, request.format, Times(time_format))
        if request.format == "json":
            return JsonStream(output, phases)
        if request.format == "csv":
            return CsvStream(output)
        return TextStream(output, Times(time_format), phases, source.runs > 1, folding)

    run(request, make_view)
