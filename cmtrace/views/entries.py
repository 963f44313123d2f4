"""Events as lines that fit a terminal, for `trace` and for a row of `top`."""

from collections import Counter
from collections.abc import Iterable

from cmtrace.events import Event, Lost
from cmtrace.host.widths import width_of
from cmtrace.model.matching import is_problem
from cmtrace.model.text import duration, endpoint, printable, shortened
from cmtrace.views import words
from cmtrace.views.columns import RESULT_WIDTH, Column, Grid, Line, plan
from cmtrace.views.repeats import Run

#: An event's text for each column, whether it is shown or not.
Cells = dict[str, str]

_COLUMNS = {
    "time": Column("time"),
    "seconds": Column("time"),
    "host": Column("host", cut_to=8),
    "pid": Column("pid"),
    "comm": Column("comm", cut_to=10),
    "where": Column("where", cut_to=12),
    "proto": Column("proto"),
    "event": Column("event"),
    "local": Column("local", loose=True),
    "remote": Column("   remote", loose=True),
    "ports": Column("connection", loose=True),
    "service": Column("connection", loose=True),
    "result": Column("result"),
}
#: From the fullest to the narrowest. `ports` leaves out this end's address, and `service` also
#: the client's port.
_LAYOUTS = [
    "time host pid comm where proto event local remote result",
    "time host pid comm where proto event ports result",
    "time host pid comm where proto event service result",
    "seconds host pid comm where proto event service result",
    "seconds host comm where proto event service result",
]
#: These get a column only once an event has had something to put in it.
_IF_NEEDED = ("host", "where", "proto")
#: Room for what usually comes next, so that the columns seldom move.
_AT_FIRST = {"pid": 5, "comm": 8, "event": 7, "local": 15, "remote": 18, "ports": 24}
_AT_FIRST |= {"service": 18, "result": RESULT_WIDTH}
#: After so many events, the columns may narrow again to what those needed.
_PAGE = 200
#: So few long addresses on a page push their neighbours on, and do not widen the column.
_FEW, _IPV4_CELL = 2, len(":65535 -> 255.255.255.255:65535")


def _name(text: str | None) -> str:
    return shortened(printable(text or "-"))


def _addresses(event: Event, any_port: bool) -> Cells:
    """With `any_port`, the client's port is shown as *."""
    local, remote = endpoint(event.laddr, event.lport), endpoint(event.raddr, event.rport)
    if remote == "-":
        if local == "-" and event.port:  # the kernel counted it, and kept only its service's port
            local = f"port {event.port}"
        return {"local": local, "remote": "   -", "ports": local, "service": local}
    arrow, own_port = words.arrow(event.role), f":{event.lport or '*'}"
    if event.role == "client":
        service = f"{arrow} {remote}"
        if any_port:
            local, own_port = f"{endpoint(event.laddr or '*', None)}:*", ":*"
    elif event.role == "server":
        service = f"{own_port} {arrow} {event.raddr or '*'}"
        if any_port:
            remote = f"{endpoint(event.raddr or '*', None)}:*"
    else:
        service = f"{own_port} {arrow} {remote}"
    remote = f"{arrow} {remote}"
    return {"local": local, "remote": remote, "ports": f"{own_port} {remote}", "service": service}


class Entries:
    """Call `measure` with the events' cells, and then `lay_out`, before asking for their lines."""

    def __init__(self, phases: bool = False, hosts: bool = False, clock: bool = True) -> None:
        """`clock` says that the stamps are times of day, which can do without their fraction."""
        self._phases, self._hosts, self._clock = phases, hosts, clock
        self._widest, self._on_page = dict(_AT_FIRST), dict(_AT_FIRST)
        self._measured = 0
        self._long: Counter[str] = Counter()
        self._names: list[str] = []
        self._grid = Grid((), (), 0, 0, 0, False)

    def cells(self, event: Event, stamp: str, run: Run | None = None) -> Cells:
        """With `run`, they stand for all its events."""
        addresses = _addresses(event, any_port=bool(run and len(run.ports) > 1))
        return {
            "time": stamp,
            "seconds": stamp.partition(".")[0] if self._clock else stamp,
            "host": _name(event.host),
            "pid": "*" if run and len(run.pids) > 1 else str(event.pid or "-"),
            "comm": _name(event.comm),
            "where": words.place(event) or "-",
            "proto": _name(event.proto),
            "event": event.event,
            **{name: _name(text) for name, text in addresses.items()},
        }

    def measure(self, rows: Iterable[Cells], all_at_once: bool = False) -> None:
        for cells in rows:
            self._measured += 1
            if self._measured % _PAGE == 0 and not all_at_once:
                self._widest, self._on_page = self._on_page, dict(_AT_FIRST)
                self._long.clear()
            for name, text in cells.items():
                if name in _IF_NEEDED and not self._needs_column(name, text):
                    continue
                width = width_of(text)
                if _COLUMNS[name].loose and width > _IPV4_CELL:
                    self._long[name] += 1
                    if self._long[name] <= _FEW:
                        continue
                if width > self._on_page.get(name, 0):
                    self._on_page[name] = width
                    self._widest[name] = max(width, self._widest.get(name, 0))

    def lay_out(self, room: int) -> bool:
        """Whether the columns have moved."""
        before = self.heading() if self._names else None
        for layout in _LAYOUTS:
            names = [n for n in layout.split() if n in self._widest or n not in _IF_NEEDED]
            widest = [self._widest.get(name, 0) for name in names]
            grid = plan([_COLUMNS[name] for name in names], widest, room)
            if grid.fits:
                break
        indent = min(grid.widths[0] + grid.gap, room // 5)
        self._names, self._grid = names, grid._replace(indent=indent)
        return self.heading() != before

    def heading(self) -> list[str]:
        return self._grid.heading()

    def lines(self, event: Event, cells: Cells) -> list[Line]:
        result = words.loss(event) if type(event) is Lost else printable(words.result(event))
        if event.nat_addr or event.snat_addr:
            result = f"{result}, {printable(words.translation(event))}"
        lines = self._row(cells, result, words.colour(event))
        for note in words.notes(event, self._phases):
            lines += map(Line, self._grid.below(note))
        if is_problem(event) and not event.harmless and (rest := self._left_out(event, cells)):
            last = lines[-1]
            if not last.end and width_of(f"{last.start}  {rest}") <= self._grid.room:
                lines[-1] = Line(f"{last.start}  ", rest, "dim")
            else:
                lines += [Line("", text, "dim") for text in self._grid.below(rest)]
        return lines

    def count_line(self, run: Run, cells: Cells) -> list[Line]:
        """The fullest wording that takes no line more than the shortest."""
        event, more = run.last, f"x{run.count:,} more"
        if event.ok:
            full = short = event.cause or ("retried" if is_problem(event) else "ok")
        else:
            full, short = words.failure(event), event.cause or words.failure(event)
        if event.harmless:
            full, short = f"{full} (harmless)", "harmless"
        lasted_ns = event.time_ns - run.began_ns
        span = f" in {duration(lasted_ns)}" if lasted_ns > 0 else ""
        slowest = f", slowest {duration(run.slowest_ns)}" if event.ok and run.slowest_ns else ""
        wordings = [f"{full} {more}{span}{slowest}", f"{full} {more}{slowest}", f"{full} {more}"]
        wordings.append(f"{short} {more}")
        return min((self._row(cells, printable(w), words.colour(event)) for w in wordings), key=len)

    def _needs_column(self, name: str, text: str) -> bool:
        return self._hosts if name == "host" else text != "-" and (name, text) != ("proto", "tcp")

    def _row(self, cells: Cells, result: str, style: str) -> list[Line]:
        return self._grid.row([*(cells[name] for name in self._names[:-1]), result], style)

    def _left_out(self, event: Event, cells: Cells) -> str:
        """What the row had no room for."""
        widths = dict(zip(self._names, self._grid.widths, strict=True))

        def is_lacking(name: str) -> bool:
            return cells[name] != "-" and widths.get(name, 0) < width_of(cells[name])

        parts = [cells["comm"]] * is_lacking("comm") + [f"pid {event.pid}"] * is_lacking("pid")
        parts += [f"in {cells['where']}"] * is_lacking("where")
        parts += [f"on {cells['host']}"] * (self._hosts and is_lacking("host"))
        if "local" not in widths and event.laddr and event.raddr:
            if event.role == "client":
                parts.append(f"from {endpoint(event.laddr, event.lport)}")
            else:
                parts.append(f"at {event.laddr}")
            if event.role == "server" and event.rport and "service" in widths:
                parts.append(f"from port {event.rport}")
        return printable(f"({', '.join(parts)})") if parts else ""
