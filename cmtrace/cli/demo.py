"""`cmtrace demo`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from cmtrace.cli import options
from cmtrace.cli.arguments import parse_request
from cmtrace.cli.parsing import Command
from cmtrace.host.output import Output
from cmtrace.model.batch import View
from cmtrace.run.feed import run_live
from cmtrace.views.tables import Layout, Tables
from cmtrace.views.times import Times

if TYPE_CHECKING:
    from cmtrace.session.live import Live


@click.command(cls=Command, params=[*options.output("text", "json"), *options.KERNEL[:2]])
def demo(**shared: Any) -> None:
    """Provoke real failures, and trace them.

    They happen in a throwaway network namespace, and nothing is left behind.

    \b
    Example:
      sudo cmtrace demo
    """
    from cmtrace.views.several import Filtered, Several
    from cmtrace.views.stream import JsonStream, TextStream
    from cmtrace.views.summary import Summary

    request = parse_request(shared).but(command=(sys.executable, "-m", "cmtrace.guide.demo"))

    def make_view(_: "Live") -> View:
        output = Output(request.output)
        if request.format == "json":
            return JsonStream(output, phases=False)
        table = Tables(output, Layout(("cause",)), Summary, preface="\n")
        return Several(TextStream(output, Times("clock")), Filtered(table, [lambda e: e.cause]))

    run_live(request, make_view, as_caller=False)
