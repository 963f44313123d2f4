"""top, record and serve: the views that stay on a live host."""

import os
from typing import TYPE_CHECKING, Any

import click

from cmtrace import values
from cmtrace.batch import View
from cmtrace.causes import CAUSES
from cmtrace.cli import options
from cmtrace.cli.commands import Tracing
from cmtrace.cli.options import DURATION, LIVE, POSITIVE, SIZE, Option, Parsed
from cmtrace.cli.request import Request
from cmtrace.cli.run import run_live
from cmtrace.cli.showing import grouping, parse_by, parse_sort
from cmtrace.errors import BadValue
from cmtrace.events import KINDS, NS_PER_S
from cmtrace.filters import parse_list
from cmtrace.output import say
from cmtrace.version import VERSION

if TYPE_CHECKING:
    from cmtrace.live import Live

_TOP = [
    *grouping(".  [default: comm,port]", "rate, count, failed or p99"),
    Option("Table", "--interval", "Redraw this often.  [default: 1s]", type=DURATION, default="1s"),
]


@click.command(cls=Tracing, params=[*_TOP, *LIVE])
def top(**given: Any) -> None:
    """Watch rates, failures, latency and queues on one screen.

    Keys: s sorts, g regroups, p pauses the screen, r resets the counts, q quits.

    \b
    Examples:
      sudo cmtrace top
      sudo cmtrace top --port 443 --by raddr --sort failed
    """
    from cmtrace.views import screen
    from cmtrace.views import top as view

    request, by = Request(given), parse_by(given) or view.DEFAULT_BY
    sort = parse_sort(given, view.SORTS)
    if not (os.isatty(0) and os.isatty(1)):
        raise click.UsageError("top needs a terminal: for a pipe, use `summary --interval 1s`")
    request.count_in_kernel(view.counted_fields(by), timing=True)

    def make_view(live: "Live") -> View:
        shown = view.Top(screen.Screen(), by, sort, given["limit"], live.backlogs, live.stop)
        live.watch(screen.KEYBOARD, shown.press)
        return shown

    run_live(request, make_view)


_TRIGGERS = ("failed", *CAUSES)
_FLIGHT = "Flight recorder"
_RECORD = [
    Option(
        "Output",
        "-o --output",
        "The file; .gz compresses it, %h is the host and %t the start time.",
        type=options.PATH,
        required=True,
    ),
    Option("Output", "--max-size", "Start a new file at this size, such as 100M.", type=SIZE),
    Option("Output", "--max-files", "Keep only this many of the run's files.", type=POSITIVE),
    options.listed(
        _FLIGHT, "--trigger", "CAUSE", "Write only around these causes, or failed.", _TRIGGERS
    ),
    Option(_FLIGHT, "--before", "How far back to keep.  [default: 30s]", type=DURATION),
    Option(_FLIGHT, "--after", "How long to go on.  [default: 5s]", type=DURATION),
    Option(_FLIGHT, "--max-memory", "The most to keep.  [default: 64M]", type=SIZE),
]


@click.command(cls=Tracing, params=[*_RECORD, *LIVE])
def record(**given: Any) -> None:
    """Write events to a file: all, or those around a failure.

    Read it anywhere, without root, with --read. It never replaces a file.

    \b
    Examples:
      sudo cmtrace record --port 5432 -o db-%h-%t.jsonl.gz --max-size 100M --max-files 10
      sudo cmtrace record --trigger failed --before 30s --after 5s -o incidents.jsonl
    """
    from cmtrace.recording.files import Files, expand
    from cmtrace.recording.header import describe
    from cmtrace.recording.recorder import FlightRecorder, Recorder

    request = Request(given | {"format": "json"}, KINDS)
    request.options = request.options.but(interactive=False, ancestors=True)
    request.want_phases()
    triggers = parse_list(
        "trigger", lambda t: values.choice(t, _TRIGGERS, "a cause"), given["trigger"]
    )
    flight = [name for name in ("before", "after", "max_memory") if given[name]]
    if flight and not (triggers or given["control"]):
        raise BadValue("nothing would be written: add --trigger or --control", flight[0])
    if given["max_files"] and not given["max_size"]:
        raise BadValue("files are rotated by size: add --max-size", "max_files")
    if given["max_size"] and str(request.output) == "-":
        raise BadValue("'-' cannot be rotated: give -o a file", "max_size")
    path = expand(str(request.output))

    def make_view(live: "Live") -> View:
        hooks = {tracer.name.lower(): tracer.hooks for tracer in live.tracers}
        header = describe(live.session.engine.name, hooks, request.filters, live.started)
        recorder = Recorder(Files(path, header, given["max_size"], given["max_files"]))
        say(f"recording to {path}")
        if not (triggers or flight):
            return recorder
        before_ns, after_ns = given["before"] or 30 * NS_PER_S, given["after"] or 5 * NS_PER_S
        max_bytes = given["max_memory"] or 64 << 20
        return FlightRecorder(recorder, triggers, before_ns, after_ns, max_bytes, say)

    run_live(request, make_view)


_SERVE = [
    Option(
        "Metrics",
        "--listen",
        "Where to serve them.  [default: 127.0.0.1:9747]",
        type=Parsed("addr:port", values.listen_address),
        default="127.0.0.1:9747",
    ),
    Option(
        "Metrics",
        "--max-ports",
        'Label this many ports, and the rest "other".  [default: 100]',
        type=POSITIVE,
        default=100,
    ),
]


@click.command(cls=Tracing, params=[*_SERVE, *LIVE])
def serve(**given: Any) -> None:
    """Serve Prometheus metrics.

    \b
    Examples:
      sudo cmtrace serve
      sudo cmtrace serve --listen 0.0.0.0:9747 --exclude-port 22,9747
    """
    from cmtrace.views.metrics import Metrics

    request = Request(given)
    request.options = request.options.but(interactive=False)
    request.count_in_kernel(["port"], timing=True)
    request.want_phases()

    def make_view(live: "Live") -> View:
        about = {"version": VERSION, "engine": live.session.engine.name.lower()}
        about["hooks"] = live.tracers[0].hooks
        metrics = Metrics(given["max_ports"], live.health, about)
        say(f"serving http://{metrics.serve(*given['listen'])}/metrics")
        return metrics

    run_live(request, make_view)
