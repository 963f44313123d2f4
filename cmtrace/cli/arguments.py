"""From the values that click gives for the shared options, to a request."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import click
from click.core import ParameterSource

from cmtrace.errors import BadValue
from cmtrace.events import DEFAULT_KINDS
from cmtrace.model import values
from cmtrace.model.filters import FILTERS, FilterOptions, parse_filters
from cmtrace.model.options import Options
from cmtrace.run.request import Request
from cmtrace.views.tables import GROUPABLE

_LIVE_ONLY = ["control", "paused", "ready_file"]
_LIVE_ONLY += ["engine", "hooks", "buffer_size", "max_connections", "stall"]


def parse_request(shared: Mapping[str, Any], kinds: Iterable[str] = DEFAULT_KINDS) -> Request:
    """`kinds` are the events that the command shows without --events."""

    def given(names: Iterable[str]) -> dict[str, Any]:
        return {name: shared[name] for name in names if name in shared}

    stall_ns = shared.get("stall", Options().stall_ns)
    request = Request(
        filters=parse_filters(cast(FilterOptions, given(row.name for row in FILTERS)), kinds),
        options=Options(**given(Options.__struct_fields__), stall_ns=stall_ns),
        duration_ns=shared.get("duration"),
        interval_ns=shared.get("interval"),
        **given(Request.__struct_fields__),
    )
    source_of = click.get_current_context().get_parameter_source
    if source_of("max_connections") == ParameterSource.DEFAULT:
        request = request.with_options(max_connections=None)
    for name in _LIVE_ONLY if request.read else ():
        if source_of(name) == ParameterSource.COMMANDLINE:
            raise BadValue("it applies to a live trace: leave it out, or --read", name)
    request.check()
    return request


def parse_by(by: Sequence[str], fields: Collection[str] = GROUPABLE) -> tuple[str, ...]:
    return values.parse_list("by", partial(values.choice, choices=fields, noun="a field"), by)


def parse_sort(sort: str | None, columns: Sequence[str]) -> str:
    """The first column is the default. A column's `_ns` may be left out."""
    by_stem = {column.removesuffix("_ns"): column for column in columns}
    parse = partial(values.choice, choices=by_stem, noun="a column")
    return by_stem[values.parse_option("sort", parse, (sort or columns[0]).removesuffix("_ns"))]
