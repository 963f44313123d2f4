"""`cmtrace summary`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from cmtrace.cli import options
from cmtrace.cli.arguments import parse_by, parse_request, parse_sort
from cmtrace.cli.options import INTERVAL, LIVE_OR_RECORDED, grouping
from cmtrace.cli.parsing import Tracing
from cmtrace.errors import BadValue
from cmtrace.host.output import Output
from cmtrace.model import values
from cmtrace.run.feed import run
from cmtrace.views.tables import SUMMABLE, Layout, Tables
lazy from cmtrace.views.summary import DEFAULT_BY, Summary

_SUMMARY = [
    *grouping(".  [default: comm,event,port,ok,cause]", "count, or a field of --by or --sum"),
    options.listed("Table", "--sum sums", "FIELD", "Add up these fields too.", SUMMABLE),
]


@click.command(
    cls=Tracing,
    params=[*_SUMMARY, INTERVAL, *options.output("text", "json", "csv"), *LIVE_OR_RECORDED],
)
def summary(
    by: Sequence[str], sums: Sequence[str], sort: str | None, limit: int | None, **shared: Any
) -> None:
    """Count events by any fields.

    The table comes at the end, or at each --interval. What --limit or a full table leaves out
    goes to the row "(other)", so the total is exact.

    \b
    Examples:
      sudo cmtrace summary --failed --by cause,comm,port --duration 1m
      sudo cmtrace summary --port 443 --by raddr --limit 10 --interval 5s
      sudo cmtrace summary --events close --by comm,raddr --sum bytes_sent,retransmits
    """
    request, by = parse_request(shared), parse_by(by) or DEFAULT_BY
    parse = partial(values.choice, choices=SUMMABLE, noun="a field that adds up")
    sums = values.parse_list("sum", parse, sums)
    if both := [field for field in sums if field in by]:
        raise BadValue(f"{both[0]!r} is in --by too: leave it out of one", "sum")
    column, has_closes = parse_sort(sort, ("count", *by, *sums)), "close" in request.filters.events
    layout = Layout(by, request.format, column, limit, sums=sums, has_closes=has_closes)
    request, intervals = request.counted_in_kernel((*by, *sums)), bool(request.interval_ns)
    run(request, lambda _: Tables(Output(request.output), layout, Summary, intervals))
