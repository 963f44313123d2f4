"""explain, doctor and demo."""

import shutil
import sys
import textwrap
from typing import TYPE_CHECKING, Any

import click

from cmtrace.batch import View
from cmtrace.causes import CAUSES
from cmtrace.cli import options
from cmtrace.cli.commands import Command
from cmtrace.cli.request import Request
from cmtrace.cli.run import run_live
from cmtrace.errors import BadValue
from cmtrace.output import Output

if TYPE_CHECKING:
    from cmtrace.live import Live


def _wrapped(text: str, first: str, rest: str | None = None) -> str:
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 60), 100)
    indent = " " * len(first) if rest is None else rest
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=indent)


@click.command(cls=Command, context_settings={"ignore_unknown_options": True})
@click.argument("what", nargs=-1, shell_complete=options.completing(CAUSES))
def explain(what: tuple[str, ...]) -> None:
    """Explain a cause, errno, state or reject reason.

    It says what the word means, and what to check. Alone, it lists the causes.

    \b
    Examples:
      cmtrace explain no_listener
      cmtrace explain ECONNREFUSED
      cmtrace explain rej 28
    """
    from difflib import get_close_matches

    from cmtrace import glossary

    output, asked = Output(), " ".join(what)
    if not what:
        for cause in CAUSES.values():
            output.print(_wrapped(cause.meaning, f"{cause.name:20}"))
        return
    if not (entries := glossary.lookup(asked)):
        close = get_close_matches(asked.lower(), CAUSES, n=1)
        hint = f"did you mean {close[0]}?" if close else "`cmtrace explain` lists the causes"
        raise BadValue(f"{asked!r} is not a cause, errno, state or reject reason: {hint}")
    for index, entry in enumerate(entries):
        output.print("\n" * bool(index) + output.paint(entry.title, "bold"))
        output.print(_wrapped(entry.meaning, "  Means: "))
        if entry.check:
            output.print(_wrapped(entry.check, "  Check: "))


@click.command(cls=Command, params=options.output("text", "json"))
def doctor(**given: Any) -> None:
    """Say what this host can and cannot show, why, and the remedy.

    It tries each thing for real, and exits 1 if nothing can be traced.

    \b
    Example:
      sudo cmtrace doctor
    """
    from cmtrace.doctor import TRACING, examine
    from cmtrace.encoding import json_lines

    output, works = Output(given["output"]), False
    for finding in examine():
        works |= finding.check == TRACING and finding.available
        if given["format"] == "json":
            output.write(json_lines([finding._asdict()]))
            continue
        word = "available" if finding.available else "unavailable"
        text = (
            _wrapped(finding.reason, f"{finding.check:22}{word:13}") or f"{finding.check:22}{word}"
        )
        output.print(text if finding.available else output.paint(text, "yellow"))
        if finding.remedy:
            output.print(_wrapped(finding.remedy, f"{'':22}{'remedy':13}"))
    sys.exit(0 if works else 1)


@click.command(cls=Command, params=[*options.output("text", "json"), *options.KERNEL[:2]])
def demo(**given: Any) -> None:
    """Provoke real failures, and trace them.

    They happen in a throwaway network namespace, and nothing is left behind.

    \b
    Example:
      sudo cmtrace demo
    """
    from cmtrace.views.stream import JsonStream, TextStream
    from cmtrace.views.summary import Summary
    from cmtrace.views.tables import Layout, StreamThenTable, Tables
    from cmtrace.views.times import Times

    request = Request(given | {"command": [sys.executable, "-m", "cmtrace.demo"]})

    def make_view(_: "Live") -> View:
        output = Output(request.output)
        if request.format == "json":
            return JsonStream(output, phases=False)
        table = Tables(output, Layout(("cause",)), Summary, intervals=False)
        return StreamThenTable(output, TextStream(output, Times("clock")), table)

    run_live(request, make_view, as_caller=False)
