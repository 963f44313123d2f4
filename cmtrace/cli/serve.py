"""`cmtrace serve`."""

from collections.abc import Sequence
from typing import Any

import click

from cmtrace.cli.arguments import parse_request
from cmtrace.cli.options import DURATION, LIVE, POSITIVE, Option, Parsed, listed
from cmtrace.cli.parsing import Tracing
from cmtrace.host.output import say
from cmtrace.model import values
from cmtrace.model.batch import View
from cmtrace.model.options import COUNTABLE, Labelling
from cmtrace.run.feed import run_live
from cmtrace.run.sampling import Sampling
from cmtrace.version import VERSION
from cmtrace.views.metrics_labels import LABELS, parse_label
from cmtrace.views.several import Several
lazy from cmtrace.session.live import Live
lazy from cmtrace.views.metrics import Metrics
lazy from cmtrace.views.metrics_gauges import OpenNow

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
    listed("Metrics", "--by", "FIELD", "Label problems and connections by these too.", LABELS),
    Option(
        "Metrics",
        "--max-series",
        'Give each of those, and each gauge, this many series, and the rest "other".  '
        "[default: 1000]",
        type=POSITIVE,
        default=1000,
    ),
    Option(
        "Metrics",
        "--expire",
        "Drop a series of --by that has not grown for this long.  [default: 1h]",
        type=DURATION,
        default="1h",
    ),
]


@click.command(cls=Tracing, params=[*_SERVE, *LIVE])
def serve(
    listen: tuple[str, int],
    max_ports: int,
    by: Sequence[str],
    max_series: int,
    expire: int,
    **shared: Any,
) -> None:
    """Serve Prometheus metrics.

    \b
    Examples:
      sudo cmtrace serve
      sudo cmtrace serve --by unit,comm,raddr
      sudo cmtrace serve --listen 0.0.0.0:9747 --exclude-port 22,9747
    """
    request = parse_request(shared).with_options(interactive=False)
    labelling = Labelling(values.parse_list("by", parse_label, by), max_series, expire)
    request = request.counted_in_kernel(("port", "harmless"), True, max_ports, labelling)
    request = request.with_phases().with_options(counts_sockets=("port", "state"))

    def make_view(live: Live) -> View:
        about = {"version": VERSION, "engine": live.session.engine.name.lower()}
        about["hooks"] = next(iter(live.probing.values())).hooks
        metrics = Metrics(max_ports, live.health, about, labelling)
        sampling = Sampling(lambda: metrics.show(OpenNow(live.open_counts(), live.backlogs())))
        if slow := [field for field in labelling.fields if field not in COUNTABLE]:
            say(
                f"the kernel cannot count by {slow[0]}, so each event is read, which takes more CPU"
            )
        say(f"serving http://{metrics.serve(*listen)}/metrics")
        return Several(metrics, sampling)

    run_live(request, make_view)
