"""`cmtrace summary`."""

from collections.abc import Sequence
from typing import Any

import click

from cmtrace.cli import options
from cmtrace.cli.arguments import parse_by, parse_request, parse_sort
from cmtrace.cli.options import INTERVAL, LIVE_OR_RECORDED, grouping
from cmtrace.cli.parsing import Tracing
from cmtrace.host.output import Output
from cmtrace.run.feed import run
from cmtrace.views.tables import Layout, Tables

_SUMMARY = grouping(".  [default: comm,event,port,ok,cause]", "count, or a field of --by")


@click.command(
    cls=Tracing,
    params=[*_SUMMARY, INTERVAL, *options.output("text", "json", "csv"), *LIVE_OR_RECORDED],
)
def summary(by: Sequence[str], sort: str | None, limit: int | None, **shared: Any) -> None:
    """Count events by any fields.

    The table comes at the end, or at each --interval. What --limit or a full table leaves out
    goes to the row "(other)", so the total is exact.

    \b
    Examples:
      sudo cmtrace summary --failed --by cause,comm,port --duration 1m
      sudo cmtrace summary --port 443 --by raddr --limit 10 --interval 5s
    """
    from cmtrace.views.summary import DEFAULT_BY, Summary

    request, by = parse_request(shared), parse_by(by) or DEFAULT_BY
    columns = {field.removesuffix("_ns"): field for field in ("count", *by)}
    layout = Layout(by, request.format, columns[parse_sort(sort, [*columns])], limit)
    request, intervals = request.counted_in_kernel(by), bool(request.interval_ns)
    run(request, lambda _: Tables(Output(request.output), layout, Summary, intervals))
