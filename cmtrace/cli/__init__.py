"""The command line: wiring only. A command imports its view lazily, to keep the start quick."""

import click

from cmtrace.cli.demo import demo
from cmtrace.cli.doctor import doctor
from cmtrace.cli.explain import explain
from cmtrace.cli.latency import latency
from cmtrace.cli.parsing import SETTINGS, Group
from cmtrace.cli.record import record
from cmtrace.cli.serve import serve
from cmtrace.cli.sockets import sockets
from cmtrace.cli.summary import summary
from cmtrace.cli.timeline import timeline
from cmtrace.cli.top import top
from cmtrace.cli.trace import trace
from cmtrace.cli.why import why
from cmtrace.version import VERSION

_COMMANDS = [why, trace, sockets, summary, latency, top, timeline, record, serve]
_COMMANDS += [explain, doctor, demo]


@click.group("cmtrace", cls=Group, commands=_COMMANDS, context_settings=SETTINGS)
@click.version_option(VERSION, message="cmtrace %(version)s")
def main() -> None:
    """Trace TCP and RDMA connections: who made them, where the time went, and why they failed.

    With no command it runs `trace`. `cmtrace trace --help` lists the filters, which every view
    shares.

    \b
    Examples:
      sudo cmtrace demo                      see it work
      sudo cmtrace why                       what is wrong, and what to do
      sudo cmtrace --port 5432               each connection to or from a port
      sudo cmtrace --pid 812 --failed        what fails in a process and its children
      sudo cmtrace -- curl http://db:8080/   one command's connections
      sudo cmtrace sockets --problems        what is open now, and in trouble
      sudo cmtrace summary --by cause,comm   counts, when you press Ctrl-C
      cmtrace explain no_listener            what a cause means, and what to check
    """
