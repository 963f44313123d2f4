"""`cmtrace serve`."""

from typing import TYPE_CHECKING, Any

import click

from cmtrace.cli.arguments import parse_request
from cmtrace.cli.options import LIVE, POSITIVE, Option, Parsed
from cmtrace.cli.parsing import Tracing
from cmtrace.host.output import say
from cmtrace.model import values
from cmtrace.model.batch import View
from cmtrace.run.feed import run_live
from cmtrace.version import VERSION

if TYPE_CHECKING:
    from cmtrace.session.live import Live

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
def serve(listen: tuple[str, int], max_ports: int, **shared: Any) -> None:
    """Serve Prometheus metrics.

    \b
    Examples:
      sudo cmtrace serve
      sudo cmtrace serve --listen 0.0.0.0:9747 --exclude-port 22,9747
    """
    from cmtrace.views.metrics import Metrics

    request = parse_request(shared).with_options(interactive=False)
    fields = ["port", "harmless"]
    request = request.counted_in_kernel(fields, timing=True, max_ports=max_ports).with_phases()

    def make_view(live: "Live") -> View:
        about = {"version": VERSION, "engine": live.session.engine.name.lower()}
        about["hooks"] = next(iter(live.probing.values())).hooks
        metrics = Metrics(max_ports, live.health, about)
        say(f"serving http://{metrics.serve(*listen)}/metrics")
        return metrics

    run_live(request, make_view)
