"""`cmtrace timeline`."""

from functools import partial
from typing import Any

import click

from cmtrace.cli import options
from cmtrace.cli.arguments import parse_request
from cmtrace.cli.options import LIVE_OR_RECORDED
from cmtrace.cli.parsing import Tracing
from cmtrace.events import KINDS
from cmtrace.host.output import Output
from cmtrace.model.batch import View
from cmtrace.run.feed import run
lazy from cmtrace.recording.replay import Replay
lazy from cmtrace.session.live import Live
lazy from cmtrace.views.ladder_text import TextLadders
lazy from cmtrace.views.perfetto import Perfetto
lazy from cmtrace.views.timeline import JsonLadders, Timeline, split_filters


@click.command(
    cls=Tracing,
    params=[*LIVE_OR_RECORDED, *options.output("text", "json", "perfetto"), options.NO_FOLD],
)
def timeline(no_fold: bool, **shared: Any) -> None:
    """Draw each connection as a ladder, with both its ends.

    The outcome filters pick connections, and all the events of those are shown.

    \b
    Examples:
      sudo cmtrace timeline --port 5432 --problems
      cmtrace timeline -r client.jsonl -r server.jsonl --failed
      cmtrace timeline -r run.jsonl --format perfetto -o run.trace.json
    """
    request = parse_request(shared, KINDS)
    shows_phases = bool(request.options.phases)
    # The source must keep the harmless events, as they belong to ladders that are drawn too.
    asked = request.filters
    for_people = request.format == "text" and (asked.failed or asked.problems)
    hides = for_people if asked.harmless is None else not asked.harmless
    filters, picks = split_filters(request.filters)
    request = request.but(filters=filters).with_phases()

    def make_view(source: Live | Replay) -> View:
        output = Output(request.output)
        timeline_of = partial(
            Timeline,
            picks=picks,
            live=not request.read,
            several_clocks=source.runs > 1,
            hides_harmless=hides,
        )
        if request.format == "text":
            text = TextLadders(output, shows_phases, fold=not no_fold)
            return timeline_of(text, reach=text.reach)
        return timeline_of(JsonLadders(output) if request.format == "json" else Perfetto(output))

    run(request, make_view)
