"""`cmtrace doctor`."""

import sys
from pathlib import Path

import click

from cmtrace.cli import options
from cmtrace.cli.parsing import Command
from cmtrace.host.output import Output
from cmtrace.model.text import wrapped
lazy from cmtrace.guide.doctor import TRACING, examine
lazy from cmtrace.model.encoding import json_lines


@click.command(cls=Command, params=options.output("text", "json"))
def doctor(format: str, output: Path | None) -> None:
    """Say what this host can and cannot show, why, and the remedy.

    It tries each thing for real, and exits 1 if nothing can be traced.

    \b
    Example:
      sudo cmtrace doctor
    """
    out, works = Output(output), False
    for finding in examine():
        works |= finding.check == TRACING and finding.available
        if format == "json":
            out.write(json_lines([finding._asdict()]))
            continue
        word = "available" if finding.available else "unavailable"
        text = (
            wrapped(finding.reason, f"{finding.check:22}{word:13}") or f"{finding.check:22}{word}"
        )
        out.print(text if finding.available else out.paint(text, "yellow"))
        if finding.remedy:
            out.print(wrapped(finding.remedy, f"{'':22}{'remedy':13}"))
    sys.exit(0 if works else 1)
