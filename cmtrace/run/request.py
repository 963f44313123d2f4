"""What one command line asks for. It is never changed: a command derives another from it."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from cmtrace.errors import BadValue
from cmtrace.model.filters import Filters
from cmtrace.model.options import COUNTABLE, Counting, Options


class Request(msgspec.Struct, frozen=True, kw_only=True):
    filters: Filters
    options: Options
    #: Recordings. Without any, the kernel is traced.
    read: tuple[Path, ...] = ()
    #: What follows `--`.
    command: tuple[str, ...] = ()

    duration_ns: int | None = None
    count: int | None = None
    interval_ns: int | None = None
    control: Path | None = None
    ready_file: Path | None = None

    output: Path | None = None
    format: str = "text"

    @property
    def data_on_stdout(self) -> bool:
        return self.format != "text" and str(self.output or "-") == "-"

    def but(self, **changes: object) -> "Request":
        return msgspec.structs.replace(self, **changes)

    def with_options(self, **changes: object) -> "Request":
        return self.but(options=self.options.but(**changes))

    def counted_in_kernel(self, fields: Iterable[str], timing: bool = False) -> "Request":
        """Unless --count or one of the fields needs the events one by one."""
        fields = tuple(fields)
        if COUNTABLE.issuperset(fields) and not self.count:
            return self.with_options(counting=Counting(fields, timing))
        return self

    def with_phases(self) -> "Request":
        """Where the hooks allow."""
        return self.with_options(phases=self.options.phases or None)

    def check(self) -> None:
        if self.command and (self.read or self.filters.pid):
            option = "read" if self.read else "pid"
            raise BadValue(f"the command {self.command[0]!r} is what is traced: give one", option)
        if self.options.paused and not self.control:
            raise BadValue("nothing could resume the trace: add --control SOCKET", "paused")
        for path in self.read:
            source = Path(os.path.realpath(path))
            if self.output and str(path) != "-" and self.output.exists():
                target = Path(os.path.realpath(self.output))
                if source in target.parents or (source.exists() and target.samefile(source)):
                    raise BadValue(f"{str(self.output)!r} is being read: write elsewhere", "output")
