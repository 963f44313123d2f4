"""`cmtrace record`."""

from collections.abc import Sequence
from typing import Any

import click

from cmtrace.causes import CAUSES
from cmtrace.cli import options
from cmtrace.cli.arguments import parse_request
from cmtrace.cli.options import DURATION, LIVE, POSITIVE, SIZE, Option
from cmtrace.cli.parsing import Tracing
from cmtrace.errors import BadValue
from cmtrace.events import KINDS, NS_PER_S
from cmtrace.host.output import say
from cmtrace.model import values
from cmtrace.model.batch import View
from cmtrace.run.feed import run_live
lazy from cmtrace.recording.files import Files, expand, is_stream
lazy from cmtrace.recording.header import describe
lazy from cmtrace.recording.recorder import FlightRecorder, Recorder
lazy from cmtrace.session.live import Live

_TRIGGERS = ("problem", "failed", *CAUSES)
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
        _FLIGHT,
        "--trigger",
        "CAUSE",
        "Write only around these causes; or problem, for what `why` would list; or failed.",
        _TRIGGERS,
    ),
    Option(_FLIGHT, "--before", "How far back to keep.  [default: 30s]", type=DURATION),
    Option(_FLIGHT, "--after", "How long to go on.  [default: 5s]", type=DURATION),
    Option(_FLIGHT, "--max-memory", "The most to keep.  [default: 64M]", type=SIZE),
]


@click.command(cls=Tracing, params=[*_RECORD, *LIVE])
def record(
    max_size: int | None,
    max_files: int | None,
    trigger: Sequence[str],
    before: int | None,
    after: int | None,
    max_memory: int | None,
    **shared: Any,
) -> None:
    """Write events to a file: all, or those around a failure.

    It starts with what is open. Read it anywhere, without root, with --read. It never replaces
    a file.

    \b
    Examples:
      sudo cmtrace record --port 5432 -o db-%h-%t.jsonl.gz --max-size 100M --max-files 10
      sudo cmtrace record --trigger problem --before 30s --after 5s -o incidents.jsonl
    """
    request = parse_request(shared, KINDS).but(format="json")
    request = request.with_options(interactive=False, ancestors=True, lists_sockets=True)
    request = request.with_phases()
    triggers = values.parse_list(
        "trigger", lambda t: values.choice(t, _TRIGGERS, "a cause"), trigger
    )
    limits = {"before": before, "after": after, "max_memory": max_memory}
    flight = [name for name, limit in limits.items() if limit]
    if flight and not (triggers or request.control):
        raise BadValue("nothing would be written: add --trigger or --control", flight[0])
    if max_files and not max_size:
        raise BadValue("files are rotated by size: add --max-size", "max_files")
    path = expand(str(request.output))
    if max_size and is_stream(path):
        raise BadValue(f"{str(path)!r} cannot be rotated: give -o a new file", "max_size")

    def make_view(live: Live) -> View:
        hooks = {name: tracer.hooks for name, tracer in live.probing.items()}
        header = describe(live.session.engine.name, hooks, request.filters, live.started)
        recorder = Recorder(Files(path, header, max_size, max_files, say), live.sockets)
        say(f"recording to {path}")
        if not (triggers or flight):
            recorder.list_sockets(live.started)
            return recorder
        before_ns, after_ns = before or 30 * NS_PER_S, after or 5 * NS_PER_S
        max_bytes = max_memory or 64 << 20
        return FlightRecorder(recorder, triggers, before_ns, after_ns, max_bytes, say)

    run_live(request, make_view)
