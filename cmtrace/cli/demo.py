"""`cmtrace demo`."""

import sys
from typing import Any

import click

from cmtrace.cli import options
from cmtrace.cli.arguments import parse_request
from cmtrace.cli.parsing import Command
from cmtrace.host.output import Output
from cmtrace.model.batch import View
from cmtrace.run.feed import run_live
from cmtrace.views.times import Times
lazy from cmtrace.diagnosis import report, sources
lazy from cmtrace.diagnosis.diagnosis import Report
lazy from cmtrace.session.live import Live
lazy from cmtrace.views.several import Several
lazy from cmtrace.views.stream import JsonStream, TextStream


@click.command(cls=Command, params=[*options.output("text", "json"), *options.KERNEL[:2]])
def demo(**shared: Any) -> None:
    """Provoke real failures, trace them, and say why they failed.

    They happen in a throwaway network namespace, and nothing is left behind.

    \b
    Example:
      sudo cmtrace demo
    """
    request = parse_request(shared).but(command=(sys.executable, "-m", "cmtrace.guide.demo"))
    in_text = request.format == "text"
    request = request.with_options(lists_sockets=in_text).but(totals=not in_text)

    def make_view(live: Live) -> View:
        output = Output(request.output)
        if not in_text:
            return JsonStream(output, phases=False)

        def conclude(found: Report) -> None:
            output.print("\n" + output.paint("`cmtrace why` says of the same:", "dim"))
            report.write(found, output, "text", None, None)

        why = sources.diagnosis_of(live, True, request.filters, conclude)
        return Several(TextStream(output, Times("clock")), why)

    run_live(request, make_view, as_caller=False)
