"""The options that the commands share, in the sections that --help shows."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from cmtrace.errors import BadValue
from cmtrace.model import values
from cmtrace.model.filters import FILTERS, FOR_EVENTS_ONLY, Filter
from cmtrace.model.options import ENGINES, HOOKS, USUAL_CONNECTIONS, Options, ring_size, stall_time
from cmtrace.views.tables import GROUPABLE
from cmtrace.views.times import TIME_FORMATS


class Parsed(click.ParamType[Any]):
    """One of the parsers of cmtrace.model.values."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except BadValue as error:
            self.fail(str(error), param, ctx)


DURATION = Parsed("time", values.duration_ns)
SIZE = Parsed("size", values.size)
PATH = click.Path(path_type=Path, allow_dash=True, readable=False)
POSITIVE = Parsed("n", values.positive)


class Option(click.Option):
    def __init__(self, section: str, names: str, help: str, **more: Any) -> None:
        super().__init__(names.split(), help=help, **more)
        self.section = section


def completing(words: Iterable[str]) -> Callable[..., list[CompletionItem]]:
    """Completes the last word of a comma list."""

    def complete(_context: object, _parameter: object, typed: str) -> list[CompletionItem]:
        start = typed[: typed.rfind(",") + 1]
        return [CompletionItem(start + word) for word in words if (start + word).startswith(typed)]

    return complete


def listed(section: str, names: str, metavar: str, help: str, words: Iterable[str] = ()) -> Option:
    complete = completing(words)
    return Option(section, names, help, metavar=metavar, multiple=True, shell_complete=complete)


def flag(section: str, names: str, help: str) -> Option:
    return Option(section, names, help, is_flag=True)


def choice(section: str, names: str, choices: Collection[str], help: str) -> Option:
    """The first choice is the default."""
    return Option(section, names, help, type=click.Choice([*choices]), default=next(iter(choices)))


_SECTIONS = {"owner": "Owner", "address": "Address", "time": "Source"}


def _option_of(row: Filter) -> Option:
    section = _SECTIONS.get(row.group, "Outcome")
    if "/" in row.options:
        return Option(section, row.options, row.help, default=None)
    if not row.metavar:
        return flag(section, row.options, row.help)
    if row.stored_as:
        return Option(section, row.options, row.help, metavar=row.metavar)
    return listed(section, row.options, row.metavar, row.help, row.words)


def grouping(default: str, sorts: str) -> list[Option]:
    return [
        listed("Table", "--by", "FIELD", f"Group by these event fields{default}", GROUPABLE),
        Option("Table", "--sort", f"Order by {sorts}.", metavar="COLUMN"),
        Option("Table", "--limit", "Show this many rows at most.", type=POSITIVE),
    ]


SOURCE = [
    Option(
        "Source",
        "-r --read",
        "Read a recording, a folder of them or -, instead of the kernel. Repeatable.",
        type=PATH,
        multiple=True,
    ),
    *(_option_of(row) for row in FILTERS if row.group == "time"),
]
WINDOW = [
    Option("Window", "--duration", "Stop after this long, such as 10s.", type=DURATION),
    Option("Window", "-c --count", "Stop after this many events.", type=POSITIVE),
    Option("Window", "--control", "Take enable, disable and dump on this socket.", type=PATH),
    flag("Window", "--paused", "Trace nothing until the control socket says enable."),
    Option("Window", "--ready-file", "Create this once no event can be missed.", type=PATH),
]
_ENGINE = choice("Kernel", "--engine", ENGINES, "What loads the probes.")
_STALL = Option(
    "Outcome",
    "--stall",
    "A connection is stalled after this long without progress.  [default: 3s]",
    type=Parsed("time", stall_time),
    default=Options().stall_ns,
)
KERNEL = [
    _ENGINE,
    choice("Kernel", "--hooks", HOOKS, "How the socket calls are seen."),
    Option(
        "Kernel",
        "--buffer-size",
        "Room for events that are not yet read.  [default: 8M]",
        type=Parsed("size", ring_size),
        default=Options().buffer_size,
    ),
    Option(
        "Kernel",
        "--max-connections",
        f"The most ends to keep track of.  [default: {USUAL_CONNECTIONS}; fewer before Linux 6.1]",
        type=POSITIVE,
        default=USUAL_CONNECTIONS,
    ),
    flag("Kernel", "--phases", "Split each connect's set-up time into phases."),
    flag("Kernel", "--private-data", "Show RDMA private data, which may hold keys."),
]
_FILTERS = [_option_of(row) for row in FILTERS if row.group != "time"]
LIVE = [*_FILTERS, _STALL, *WINDOW, *KERNEL]
LIVE_OR_RECORDED = [*_FILTERS, _STALL, *SOURCE, *WINDOW, *KERNEL]
_OF_SOCKETS = [option for option in _FILTERS if option.name not in FOR_EVENTS_ONLY]
NOW_OR_RECORDED = [*_OF_SOCKETS, _STALL, *SOURCE, _ENGINE]
INTERVAL = Option("Table", "--interval", "Print a fresh table this often.", type=DURATION)
TIME_FORMAT = choice("Output", "--time-format", TIME_FORMATS, "How text shows the time.")
NO_FOLD = flag("Output", "--no-fold", "On a terminal, show each repeat and not their count.")


def output(*formats: str) -> list[Option]:
    """`Command` in cmtrace.cli.parsing turns --json into the format, so no command sees it."""
    return [
        choice("Output", "--format", formats, "json is one object per line."),
        *[flag("Output", "--json", "The same as --format json.")] * ("json" in formats),
        Option("Output", "-o --output", "Write to this file.", type=PATH),
    ]
