"""What one command line asks for. It is never changed: a command derives another from it."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from cmtrace.errors import BadValue
from cmtrace.host.output import STDOUT
from cmtrace.model.filters import Filters
from cmtrace.model.options import COUNTABLE, NO_LABELS, Counting, Labelling, Options


def _regular_file(path: Path, standard_fd: int) -> os.stat_result | None:
    """`-` is that descriptor. A terminal or a socket can be read and written at once."""
    with suppress(OSError):
        status = os.fstat(standard_fd) if str(path) == "-" else path.stat()
        return status if stat.S_ISREG(status.st_mode) else None
    return None


class Request(msgspec.Struct, frozen=True, kw_only=True):
    filters: Filters
    options: Options
    #: Recordings. Without any, the kernel is traced.
    read: tuple[Path, ...] = ()
    #: What follows `--`.
    command: tuple[str, ...] = ()

    #: If the view only counts the healthy events of recordings, the fields that it counts them by.
    counted_by: tuple[str, ...] | None = None

    duration_ns: int | None = None
    count: int | None = None
    interval_ns: int | None = None
    control: Path | None = None
    ready_file: Path | None = None

    output: Path | None = None
    format: str = "text"
    #: Whether a live run ends with its counts of events.
    totals: bool = True

    @property
    def data_on_stdout(self) -> bool:
        return self.format != "text" and str(self.output or "-") == "-"

    def but(self, **changes: object) -> Request:
        return msgspec.structs.replace(self, **changes)

    def with_options(self, **changes: object) -> Request:
        return self.but(options=self.options.but(**changes))

    def counted_in_kernel(
        self,
        fields: Iterable[str],
        timing: bool = False,
        max_ports: int = 0,
        labelling: Labelling = NO_LABELS,
    ) -> Request:
        """Unless --count or one of the fields needs the events one by one."""
        counting = Counting(tuple(fields), timing, max_ports=max_ports, labelling=labelling)
        if COUNTABLE.issuperset(counting.fields + labelling.fields) and not self.count:
            counted_by = None if timing else counting.fields
            return self.with_options(counting=counting).but(counted_by=counted_by)
        return self

    def for_people(self) -> Request:
        """Text that is asked for failures leaves the harmless ones out. Programs still get them."""
        filters = self.filters
        if (
            self.format == "text"
            and filters.harmless is None
            and (filters.failed or filters.problems)
        ):
            return self.but(filters=filters.but(harmless=False))
        return self

    def with_phases(self) -> Request:
        """Where the hooks allow."""
        return self.with_options(phases=self.options.phases or None)

    def check(self) -> None:
        if self.command and (self.read or self.filters.pid):
            option = "read" if self.read else "pid"
            raise BadValue(f"the command {self.command[0]!r} is what is traced: give one", option)
        if self.options.paused and not self.control:
            raise BadValue("nothing could resume the trace: add --control SOCKET", "paused")
        if self.read and self.output and str(self.output) != "-" and self.output.exists():
            folders = Path(os.path.realpath(self.output)).parents
            if any(Path(os.path.realpath(path)) in folders for path in self.read):
                raise BadValue(f"{str(self.output)!r} is being read: write elsewhere", "output")
        self.check_output_is_none_of(self.read)

    def check_output_is_none_of(self, inputs: Iterable[Path]) -> None:
        """`inputs` are the files of `read`, with those in its folders."""
        output = self.output or Path("-")
        if not (self.read and (target := _regular_file(output, STDOUT))):
            return
        # The shell has just made the file of `-r . > new.json`, and an empty one does no harm.
        for path in inputs if target.st_size else self.read:
            if (source := _regular_file(path, 0)) and os.path.samestat(source, target):
                if str(output) == "-":
                    name = "standard input" if str(path) == "-" else repr(str(path))
                    raise BadValue(f"standard output is the same file as {name}: write elsewhere")
                raise BadValue(f"{str(output)!r} is being read: write elsewhere", "output")
