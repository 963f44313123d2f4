"""`cmtrace why`."""

from typing import Any

import click

from cmtrace.cli import options
from cmtrace.cli.arguments import parse_request
from cmtrace.cli.options import LIVE_OR_RECORDED, POSITIVE, Option
from cmtrace.cli.parsing import Tracing
from cmtrace.host.output import Output
from cmtrace.model.batch import View
from cmtrace.model.filters import Filters
from cmtrace.run.feed import run
lazy from cmtrace.diagnosis import report, sources
lazy from cmtrace.diagnosis.diagnosis import Report
lazy from cmtrace.recording.replay import Replay
lazy from cmtrace.session.live import Live

SOMETHING_IS_WRONG = 3
_LISTED_IN_TEXT = 20
_LIMIT = Option(
    "Output",
    "--limit",
    f"List this many at most.  [default: {_LISTED_IN_TEXT} in text]",
    type=POSITIVE,
)


def _no_connection(is_filtered: bool) -> str:
    if is_filtered:
        return "The command made no connection that the filters let through."
    return "The command made no connection at all: if it failed, suspect its name lookup."


@click.command(
    cls=Tracing, params=[*options.output("text", "json", "csv"), _LIMIT, *LIVE_OR_RECORDED]
)
def why(limit: int | None, **shared: Any) -> None:
    """Say what is wrong, most serious first, and what to do.

    It looks at the open sockets, and at all that happens for --duration (5 s), during a command, or
    in recordings. It exits 0 if nothing is wrong and 3 if something is; or as the command does.

    \b
    Examples:
      sudo cmtrace why
      sudo cmtrace why --port 5432 --duration 30s
      sudo cmtrace why -- curl http://db:8080/
      cmtrace why --read web.jsonl --read db.jsonl
    """
    request = parse_request(shared, sources.KINDS)
    asked, live = request.filters, not request.read
    limit = limit or (_LISTED_IN_TEXT if request.format == "text" else None)
    request = request.but(filters=sources.source_filters(asked, live, bool(request.command)))
    request = request.with_options(lists_sockets=live).but(totals=False, counted_by=())
    if live and not (request.duration_ns or request.command or request.count):
        request = request.but(duration_ns=sources.DEFAULT_NS)
    if_idle = _no_connection(asked != Filters(events=sources.KINDS)) if request.command else None
    reports: list[Report] = []

    def make_view(source: Live | Replay) -> View:
        output = Output(request.output)

        def conclude(found: Report) -> None:
            reports.append(found)
            report.write(found, output, request.format, limit, if_idle)

        return sources.diagnosis_of(source, live, asked, conclude)

    run(request, make_view, lambda: SOMETHING_IS_WRONG if reports and reports[0].problems else 0)
