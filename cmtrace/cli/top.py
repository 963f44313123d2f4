"""`cmtrace top`."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from cmtrace.cli.arguments import parse_by, parse_request, parse_sort
from cmtrace.cli.options import (
    DURATION,
    LIVE,
    Option,
    grouping,
)
from cmtrace.cli.parsing import Tracing
from cmtrace.model.batch import View
from cmtrace.run.feed import run_live
lazy from cmtrace.run.row_trace import RowTrace
lazy from cmtrace.session.live import Live
lazy from cmtrace.views import screen
lazy from cmtrace.views import top as view

_TOP = [
    *grouping(".  [default: comm,port]", "rate, count, failed or p99"),
    Option("Table", "--interval", "Redraw this often.  [default: 1s]", type=DURATION, default="1s"),
]


@click.command(cls=Tracing, params=[*_TOP, *LIVE])
def top(by: Sequence[str], sort: str | None, limit: int | None, **shared: Any) -> None:
    """Watch rates, failures, stalls, latency and queues on one screen.

    Keys: s sorts, g regroups, p pauses the screen, r resets the counts, q quits. The arrow keys
    select a row, Enter opens its events, and Esc goes back.

    \b
    Examples:
      sudo cmtrace top
      sudo cmtrace top --port 443 --by raddr --sort failed
    """
    request, by = parse_request(shared), parse_by(by) or view.DEFAULT_BY
    column = parse_sort(sort, view.SORTS)
    if not (os.isatty(0) and os.isatty(1)):
        raise click.UsageError("top needs a terminal: for a pipe, use `summary --interval 1s`")
    fields = view.counted_fields(by)
    request = request.counted_in_kernel(fields, timing=True).with_options(counts_sockets=fields)

    def make_view(live: Live) -> View:
        shown = view.Top(
            screen.Screen(),
            by,
            column,
            limit,
            live.backlogs,
            live.stop,
            live.open_counts,
            trace_row=partial(RowTrace, live),
            with_harmless=bool(request.filters.harmless),
        )
        live.watch(screen.KEYBOARD, shown.press)
        return shown

    run_live(request, make_view)
