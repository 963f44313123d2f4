"""`cmtrace latency`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from cmtrace.cli import options
from cmtrace.cli.arguments import parse_by, parse_request, parse_sort
from cmtrace.cli.options import INTERVAL, LIVE_OR_RECORDED, grouping
from cmtrace.cli.parsing import Tracing
from cmtrace.host.output import Output
from cmtrace.model.batch import View
from cmtrace.run.feed import run
from cmtrace.run.status import Remark
from cmtrace.views.several import Several
from cmtrace.views.tables import Layout, Tables
lazy from cmtrace.views.latency import SORTS, Latency

_NOT_TIMED = "name lookups (DNS) and TLS are not traced, so their time is not here"
_LATENCY = grouping(" too.", "count, p50, p90, p99, max, or a field of --by")


@click.command(
    cls=Tracing,
    params=[*_LATENCY, INTERVAL, *options.output("text", "json", "csv"), *LIVE_OR_RECORDED],
)
def latency(by: Sequence[str], sort: str | None, limit: int | None, **shared: Any) -> None:
    """Show where set-up time goes.

    Each phase gets percentiles and a histogram. It times successes, unless --failed, --problems
    or --cause asks for failures.

    \b
    Examples:
      sudo cmtrace latency --rport 5432 --duration 30s
      sudo cmtrace latency --by raddr --sort p99 --limit 5 -- ./benchmark
    """
    # A recording has the time of RDMA's disconnect in its close. Live, TCP's closes would cost.
    kinds = ("connect", "accept", "close") if shared["read"] else ("connect", "accept")
    request, by = parse_request(shared, kinds), parse_by(by)
    layout = Layout(by, request.format, parse_sort(sort, (*SORTS, *by)), limit)
    request = request.counted_in_kernel(by, timing=True).with_phases()
    filters = request.filters
    aggregate = partial(Latency, failures=filters.failed or filters.problems or bool(filters.cause))
    intervals = bool(request.interval_ns)

    def make_view(_: object) -> View:
        tables = Tables(Output(request.output), layout, aggregate, intervals)
        return Several(tables, Remark(_NOT_TIMED)) if request.format == "text" else tables

    run(request, make_view)
