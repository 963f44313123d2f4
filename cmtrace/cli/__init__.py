"""The command line: wiring only."""

import click

from cmtrace.cli import helping, showing, watching
from cmtrace.cli.commands import SETTINGS, Group
from cmtrace.version import VERSION

_COMMANDS = [
    showing.trace,
    showing.summary,
    showing.latency,
    watching.top,
    showing.timeline,
    watching.record,
    watching.serve,
    helping.explain,
    helping.doctor,
    helping.demo,
]


@click.group("cmtrace", cls=Group, commands=_COMMANDS, context_settings=SETTINGS)
@click.version_option(VERSION, message="cmtrace %(version)s")
def main() -> None:
    """Trace TCP and RDMA connections: who made them, where the time went, and why they failed.

    With no command it runs `trace`. `cmtrace trace --help` lists the filters, which every view
    shares.

    \b
    Examples:
      sudo cmtrace demo                      see it work
      sudo cmtrace --port 5432               each connection to or from a port
      sudo cmtrace --pid 812 --failed        what fails in a process and its children
      sudo cmtrace -- curl http://db:8080/   one command's connections
      sudo cmtrace summary --by cause,comm   counts, when you press Ctrl-C
      cmtrace explain no_listener            what a cause means, and what to check
    """
