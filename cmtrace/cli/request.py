"""One command line, checked and turned into the API's filters and options."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import click
from click.core import ParameterSource

from cmtrace.errors import BadValue
from cmtrace.events import DEFAULT_KINDS
from cmtrace.filters import FilterOptions, parse_filters
from cmtrace.options import COUNTABLE, Counting, Options

_LIVE_ONLY = ["control", "paused", "ready_file"]
_LIVE_ONLY += ["engine", "hooks", "buffer_size", "max_connections"]


class Request:
    def __init__(self, given: dict[str, Any], default_kinds: Iterable[str] = DEFAULT_KINDS) -> None:
        self.given = given
        chosen = {name: given[name] for name in FilterOptions.__annotations__ if name in given}
        self.filters = parse_filters(cast(FilterOptions, chosen), default_kinds)
        self.paths: tuple[Path, ...] = given.get("read", ())
        self.command: list[str] = given.get("command", [])
        self.output: Path | None = given.get("output")
        self.format: str = given.get("format", "text")
        self.interval_ns: int | None = given.get("interval")
        names = ("engine", "hooks", "buffer_size", "max_connections", "phases", "private_data")
        self.options = Options(**{n: given[n] for n in (*names, "paused") if n in given})
        self._check()

    def count_in_kernel(self, fields: Iterable[str], timing: bool = False) -> None:
        """Unless --count or one of the fields needs the events one by one."""
        fields = tuple(fields)
        if COUNTABLE.issuperset(fields) and not self.given.get("count"):
            self.options = self.options.but(counting=Counting(fields, timing))

    def want_phases(self) -> None:
        """Where the hooks allow."""
        self.options = self.options.but(phases=self.options.phases or None)

    @property
    def data_on_stdout(self) -> bool:
        return self.format != "text" and str(self.output or "-") == "-"

    def _check(self) -> None:
        source_of = click.get_current_context().get_parameter_source
        for name in _LIVE_ONLY if self.paths else ():
            if source_of(name) == ParameterSource.COMMANDLINE:
                raise BadValue("it applies to a live trace: leave it out, or --read", name)
        if self.command and (self.paths or self.filters.pid):
            option = "read" if self.paths else "pid"
            raise BadValue(f"the command {self.command[0]!r} is what is traced: give one", option)
        if self.options.paused and not self.given["control"]:
            raise BadValue("nothing could resume the trace: add --control SOCKET", "paused")
        for path in self.paths:
            source = Path(os.path.realpath(path))
            if self.output and str(path) != "-" and self.output.exists():
                target = Path(os.path.realpath(self.output))
                if source in target.parents or (source.exists() and target.samefile(source)):
                    raise BadValue(f"{str(self.output)!r} is being read: write elsewhere", "output")
