"""trace, summary, latency and timeline: the views that take the kernel or a recording.

Here and in the other commands, a view is imported when it is used, to keep the start quick.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from cmtrace import matching, values
from cmtrace.batch import View
from cmtrace.cli import options
from cmtrace.cli.commands import Tracing
from cmtrace.cli.options import DURATION, LIVE_OR_RECORDED, POSITIVE, Option
from cmtrace.cli.request import Request
from cmtrace.cli.run import run
from cmtrace.events import KINDS
from cmtrace.filters import parse_list, parse_option
from cmtrace.output import Output
from cmtrace.views.tables import GROUPABLE, Layout, Tables
from cmtrace.views.times import Times

if TYPE_CHECKING:
    from cmtrace.live import Live
    from cmtrace.recording.replay import Replay

FORMATS = options.output("text", "json", "csv")


def grouping(default: str, sorts: str) -> list[Option]:
    return [
        options.listed(
            "Table", "--by", "FIELD", f"Group by these event fields{default}", GROUPABLE
        ),
        Option("Table", "--sort", f"Order by {sorts}.", metavar="COLUMN"),
        Option("Table", "--limit", "Show this many rows at most.", type=POSITIVE),
    ]


INTERVAL = Option("Table", "--interval", "Print a fresh table this often.", type=DURATION)


def parse_by(given: dict[str, Any]) -> tuple[str, ...]:
    return parse_list("by", partial(values.choice, choices=GROUPABLE, noun="a field"), given["by"])


def parse_sort(given: dict[str, Any], columns: Sequence[str]) -> str:
    """The first column is the default."""
    parse = partial(values.choice, choices=columns, noun="a column")
    return parse_option("sort", parse, (given["sort"] or columns[0]).removesuffix("_ns"))


@click.command(cls=Tracing, params=[*LIVE_OR_RECORDED, *FORMATS, options.TIME_FORMAT])
def trace(**given: Any) -> None:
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

    request = Request(given)

    def make_view(source: "Live | Replay") -> View:
        output, phases = Output(request.output), given["phases"]
        if request.format == "json":
            return JsonStream(output, phases)
        if request.format == "csv":
            return CsvStream(output)
        return TextStream(output, Times(given["time_format"]), phases, source.runs > 1)

    run(request, make_view)


_SUMMARY = grouping(".  [default: comm,event,port,ok,cause]", "count, or a field of --by")


@click.command(cls=Tracing, params=[*_SUMMARY, INTERVAL, *FORMATS, *LIVE_OR_RECORDED])
def summary(**given: Any) -> None:
    """Count events by any fields.

    The table comes at the end, or at each --interval. What --limit or a full table leaves out
    goes to the row "(other)", so the total is exact.

    \b
    Examples:
      sudo cmtrace summary --failed --by cause,comm,port --duration 1m
      sudo cmtrace summary --port 443 --by raddr --limit 10 --interval 5s
    """
    from cmtrace.views.summary import DEFAULT_BY, Summary

    request, by = Request(given), parse_by(given) or DEFAULT_BY
    columns = {field.removesuffix("_ns"): field for field in ("count", *by)}
    layout = Layout(by, request.format, columns[parse_sort(given, [*columns])], given["limit"])
    request.count_in_kernel(by)
    run(request, lambda _: Tables(Output(request.output), layout, Summary, bool(given["interval"])))


_LATENCY = grouping(" too.", "count, p50, p90, p99, max, or a field of --by")


@click.command(cls=Tracing, params=[*_LATENCY, INTERVAL, *FORMATS, *LIVE_OR_RECORDED])
def latency(**given: Any) -> None:
    """Show where set-up time goes.

    Each phase gets percentiles and a histogram. It times successes, unless --failed, --problems
    or --cause asks for failures.

    \b
    Examples:
      sudo cmtrace latency --rport 5432 --duration 30s
      sudo cmtrace latency --by raddr --sort p99 --limit 5 -- ./benchmark
    """
    from cmtrace.views.latency import SORTS, Latency

    request, by = Request(given, ("connect", "accept")), parse_by(given)
    layout = Layout(by, request.format, parse_sort(given, (*SORTS, *by)), given["limit"])
    request.count_in_kernel(by, timing=True)
    request.want_phases()
    filters = request.filters
    aggregate = partial(Latency, failures=filters.failed or filters.problems or bool(filters.cause))
    intervals = bool(given["interval"])
    run(request, lambda _: Tables(Output(request.output), layout, aggregate, intervals))


@click.command(cls=Tracing, params=[*LIVE_OR_RECORDED, *options.output("text", "json", "perfetto")])
def timeline(**given: Any) -> None:
    """Draw each connection as a ladder, with both its ends.

    The outcome filters pick connections, and all the events of those are shown.

    \b
    Examples:
      sudo cmtrace timeline --port 5432 --problems
      cmtrace timeline -r client.jsonl -r server.jsonl --failed
      cmtrace timeline -r run.jsonl --format perfetto -o run.trace.json
    """
    from cmtrace.views.perfetto import Perfetto
    from cmtrace.views.timeline import Drawing, JsonLadders, TextLadders, Timeline

    request = Request(given, KINDS)
    groups = (matching.kind_tests, matching.outcome_tests, matching.cause_tests)
    picks = [test for group in groups for test in group(request.filters)]
    request.filters = request.filters.but(
        events=KINDS, failed=False, problems=False, cause=(), exclude_cause=(), slow_ns=None
    )
    request.want_phases()

    def make_view(source: "Live | Replay") -> View:
        output = Output(request.output)
        drawing: Drawing = TextLadders(output, given["phases"])
        if request.format != "text":
            drawing = JsonLadders(output) if request.format == "json" else Perfetto(output)
        return Timeline(drawing, picks, live=not request.paths, several_clocks=source.runs > 1)

    run(request, make_view)
