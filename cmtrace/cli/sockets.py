"""`cmtrace sockets`."""

from collections.abc import Sequence
from typing import Any

import click

from cmtrace.cli import options
from cmtrace.cli.arguments import parse_by, parse_request, parse_sort
from cmtrace.cli.options import NOW_OR_RECORDED, grouping
from cmtrace.cli.parsing import Command
from cmtrace.events import Socket
from cmtrace.host.output import Output
from cmtrace.model.batch import Batch
from cmtrace.model.states import STATES, parse_states
from cmtrace.run.listing import list_sockets
from cmtrace.views.tables import Layout, Tables
lazy from cmtrace.views import sockets as view
lazy from cmtrace.views.summary import Summary

_SOCKETS = [
    *grouping(", and add up their bytes.", "a field; or with --by, count or a sum"),
    options.listed(
        "Outcome", "--state", "STATE", "These, or all.  [default: not TIME_WAIT]", STATES
    ),
]


@click.command(
    cls=Command, params=[*_SOCKETS, *options.output("text", "json", "csv"), *NOW_OR_RECORDED]
)
def sockets(
    by: Sequence[str], sort: str | None, limit: int | None, state: Sequence[str], **shared: Any
) -> None:
    """List what is open now, and what ails it.

    Each connection and listener of every namespace, with its owner and its other end. With --read,
    what was open as the recording began.

    \b
    Examples:
      sudo cmtrace sockets --problems
      sudo cmtrace sockets --port 5432 --sort bytes_sent --limit 10
      sudo cmtrace sockets --by comm,raddr,state
    """
    request, states = parse_request(shared), parse_states(state)
    by = parse_by(by, view.FIELDS)
    columns = ("count", *view.SUMS, *by) if by else view.FIELDS
    column = parse_sort(sort, columns) if sort or by else None

    def show(rows: list[Socket]) -> None:
        output = Output(request.output)
        if not by:
            view.show(view.sorted_rows(rows, column)[:limit], output, request.format)
            return
        table = Tables(output, Layout(by, request.format, column, limit, sums=view.SUMS), Summary)
        table.add(Batch([*rows]))
        table.finish()

    list_sockets(request, states, show)
