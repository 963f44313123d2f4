"""The options that the commands share, in the sections that --help shows."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from cmtrace import values
from cmtrace.causes import CAUSES
from cmtrace.errors import BadValue
from cmtrace.events import KINDS, PROTOCOLS
from cmtrace.options import ENGINES, HOOKS, Options, ring_size
from cmtrace.views.times import TIME_FORMATS


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only since click 8.4
    """One of the parsers of cmtrace.values."""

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


FILTERS = [
    listed("Owner", "-p --pid", "PID", "These processes, with their threads and descendants."),
    flag("Owner", "--no-children", "Leave out the descendants of --pid or the command."),
    listed("Owner", "--comm", "NAME", "Processes of this name, or a kernel module."),
    listed("Owner", "--uid", "USER", "Processes of this user."),
    listed("Owner", "--cgroup", "PATH", "This cgroup and those below it."),
    listed("Owner", "--container", "ID", "This container; the start of its id is enough."),
    listed("Owner", "--netns", "NAME|PATH|INODE", "This network namespace."),
    listed("Address", "-P --port", "PORT", "At either end, such as 80,https,9000-9010."),
    listed("Address", "--lport", "PORT", "The local port."),
    listed("Address", "--rport", "PORT", "The remote port."),
    listed("Address", "--exclude-port", "PORT", "Not this port, at either end."),
    listed("Address", "--addr", "CIDR", "An address or network, at either end."),
    listed("Address", "--laddr", "CIDR", "The local address."),
    listed("Address", "--raddr", "CIDR", "The remote address."),
    flag("Address", "-4 ipv4", "IPv4 only."),
    flag("Address", "-6 ipv6", "IPv6 only."),
    listed("Address", "--proto", "tcp|rdma", "This protocol only.", PROTOCOLS),
    listed("Address", "--device", "NAME", "An RDMA device, or its interface."),
    listed("Outcome", "--events", "KIND", f"Of {', '.join(KINDS)}; or all.", (*KINDS, "all")),
    flag("Outcome", "--failed", "Failures only."),
    flag("Outcome", "--problems", "What failed, was retried or has a cause."),
    listed("Outcome", "--cause", "CAUSE", "This cause; `cmtrace explain` lists them.", CAUSES),
    listed("Outcome", "--exclude-cause", "CAUSE", "Not this cause.", CAUSES),
    Option("Outcome", "--slow", "Handshakes of at least this, such as 500ms.", metavar="TIME"),
]
SOURCE = [
    Option(
        "Source",
        "-r --read",
        "Read a recording, a folder of them or -, instead of the kernel. Repeatable.",
        type=PATH,
        multiple=True,
    ),
    Option("Source", "--since", "From '2026-03-01 14:02', or 10m ago.", metavar="WHEN"),
    Option("Source", "--until", "Up to this time.", metavar="WHEN"),
]
WINDOW = [
    Option("Window", "--duration", "Stop after this long, such as 10s.", type=DURATION),
    Option("Window", "--count", "Stop after this many events.", type=POSITIVE),
    Option("Window", "--control", "Take enable, disable and dump on this socket.", type=PATH),
    flag("Window", "--paused", "Trace nothing until the control socket says enable."),
    Option("Window", "--ready-file", "Create this once no event can be missed.", type=PATH),
]
KERNEL = [
    choice("Kernel", "--engine", ENGINES, "What loads the probes."),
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
        f"The most ends to keep track of.  [default: {Options().max_connections}]",
        type=POSITIVE,
        default=Options().max_connections,
    ),
    flag("Kernel", "--phases", "Split each connect's set-up time into phases."),
    flag("Kernel", "--private-data", "Show RDMA private data, which may hold keys."),
]
LIVE = [*FILTERS, *WINDOW, *KERNEL]
LIVE_OR_RECORDED = [*FILTERS, *SOURCE, *WINDOW, *KERNEL]
TIME_FORMAT = choice("Output", "--time-format", TIME_FORMATS, "How text shows the time.")


def output(*formats: str) -> list[Option]:
    return [
        choice("Output", "--format", formats, "json is one object per line."),
        Option("Output", "-o --output", "Write to this file.", type=PATH),
    ]
