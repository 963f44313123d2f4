"""`cmtrace trace`."""

from typing import TYPE_CHECKING, Any

import click

from cmtrace.cli import options
from cmtrace.cli.arguments import parse_request
from cmtrace.cli.options import LIVE_OR_RECORDED
from cmtrace.cli.parsing import Tracing
from cmtrace.host.output import Output
from cmtrace.model.batch import View
from cmtrace.run.feed import run
from cmtrace.views.times import Times

if TYPE_CHECKING:
    from cmtrace.recording.replay import Replay
    from cmtrace.session.live import Live


@click.command(
    cls=Tracing,
    params=[*LIVE_OR_RECORDED, *options.output("text", "json", "csv"), options.TIME_FORMAT],
)
def trace(time_format: str, **shared: Any) -> None:
    """Print each event as it happens. This is the default.

    Different filters combine with AND. One filter repeated, or given a comma list, is an OR.

    \b
    Examples:
      sudo cmtrace --port 5432
      sudo cmtrace --pid 812 --problems
      sudo cmtrace --phases -- curl -s http://127.0.0.1:8080/
      cmtrace --read incident.jsonl --failed --format json
    """
    from cmtrace.views.stream import CsvStream, JsonStream, TextStream

    request = parse_request(shared)

    def make_view(source: "Live | Replay") -> View:
        output, phases = Output(request.output), bool(request.options.phases)
        if request.format == "json":
            return JsonStream(output, phases)
        if request.format == "csv":
            return CsvStream(output)
        return TextStream(output, Times(time_format), phases, source.runs > 1)

    run(request, make_view)
