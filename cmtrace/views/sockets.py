"""`sockets`: a row for each, with what ails it in words."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from cmtrace.events import FILTERS_FIELDS, NS_PER_S, Socket, columns
from cmtrace.host.output import Output
from cmtrace.model.encoding import csv_lines, event_lines
from cmtrace.model.memo import Memo
from cmtrace.model.text import amount, duration, endpoint, printable, process, shortened
from cmtrace.views import words
from cmtrace.views.columns import Column, grid_for
from cmtrace.views.stream import wrap_note
from cmtrace.views.tables import draw, groupable

#: What --by adds up.
SUMS = ("bytes_sent", "bytes_received", "unacked_bytes", "unsent_bytes", "unread_bytes")
_CSV_FIELDS = tuple(name for name in columns([Socket]) if name not in FILTERS_FIELDS)
FIELDS = groupable(_CSV_FIELDS)
#: By these, the largest comes first.
_AMOUNTS = ("retransmits", "queued", "cwnd", *SUMS)
_COLUMNS = [
    Column("pid", spare=1),
    Column("comm", cut_to=10),
    Column("state"),
    Column("local", loose=True),
    Column("remote", loose=True),
    Column("peer", cut_to=20, spare=3),
    Column("tx", spare=2),
    Column("rx", spare=2),
    Column("rtt", spare=4),
    Column("status", loose=True),
]
_HEADINGS = [column.heading for column in _COLUMNS]
_INDENT = " " * 8
#: How many rows go into one write.
_PIECE = 4096
_SIZES: Memo[int | None, str] = Memo(lambda size: "-" if size is None else amount(size))
_NOTES: Memo[str, list[str]] = Memo(
    lambda note: [_INDENT + each for each in wrap_note(note, _INDENT)]
)


def _usual_order(row: Socket) -> tuple[object, ...]:
    """Trouble, then listeners, then the rest, each by owner and service."""
    rank = 0 if row.cause else 1 if row.raddr is None else 2
    return rank, row.comm or "~", row.pid or 0, row.port or 0, row.raddr or "", row.rport or 0


def sorted_rows(rows: list[Socket], sort: str | None) -> list[Socket]:
    rows = sorted(rows, key=_usual_order)
    if not sort:
        return rows
    value = attrgetter(sort)
    known = [row for row in rows if value(row) is not None]
    known.sort(key=value, reverse=sort in _AMOUNTS or sort.endswith("_ns"))
    return known + [row for row in rows if value(row) is None]


def _status(row: Socket) -> str:
    parts = [row.cause] if row.cause else []
    if row.queued is not None:
        parts.append(f"queue {row.queued}/{row.backlog}")
    parts += words.queues(row)
    if row.retransmits:
        parts.append(f"{row.retransmits:,} resent")
    if row.stalled_ns is not None:
        parts.append(f"stalled {duration(row.stalled_ns)}")
    elif row.idle_ns is not None and row.idle_ns >= NS_PER_S:
        parts.append(f"idle {duration(row.idle_ns)}")
    if row.nat_addr or row.snat_addr:
        parts.append(words.translation(row))
    if row.device:
        parts.append(f"RDMA on {row.device}" + (f", qp {row.qpn}" if row.qpn else ""))
    if row.via == "verbs":
        parts[-1] += f" to {row.remote_qpn}"
    return printable(", ".join(parts))


def _name(text: str | None) -> str:
    return shortened(printable(text or "-"))


def _cells(rows: Sequence[Socket]) -> list[list[str]]:
    """Those under _HEADINGS."""
    names = Memo(_name)
    peers: Memo[tuple[str | None, int | None], str]
    peers = Memo(lambda peer: _name(peer[0] and process(*peer)))
    return [
        [
            str(row.pid or "-"),
            names[row.comm],
            names[row.state],
            _name(endpoint(row.laddr, row.lport)),
            _name(endpoint(row.raddr, row.rport)),
            peers[row.peer_comm, row.peer_pid],
            _SIZES[row.bytes_sent],
            _SIZES[row.bytes_received],
            duration(row.rtt_ns) if row.rtt_ns else "-",
            _status(row),
        ]
        for row in rows
    ]


def _differ(rows: Iterable[Socket], field: str) -> bool:
    return len(set(map(attrgetter(field), rows))) > 1


def _for_a_pipe(rows: Sequence[Socket]) -> list[str]:
    # Where they are is shown only if that differs.
    places = [name for name in ("host", "netns") if _differ(rows, name)]
    table = _cells(rows)
    for row, cells in zip(rows, table, strict=True):
        cells[:0] = [_name(str(getattr(row, place) or "")) for place in places]
        if name := words.place(row):  # after the status, so that no column moves
            cells[-1] = f"{cells[-1]} [in {name}]".lstrip()
    heading, rule, *drawn = draw([*places, *_HEADINGS], table, numbers=0).split("\n")
    lines = [heading, rule]
    for row, line in zip(rows, drawn, strict=True):
        lines.append(line)
        if row.detail:
            lines += _NOTES[row.detail]
    return lines


def _context(rows: Sequence[Socket]) -> dict[Column, list[str]]:
    """The columns that say where each socket is, as far as they tell anything."""
    context = {}
    if _differ(rows, "host"):
        context[Column("host", cut_to=8)] = [_name(row.host) for row in rows]
    names = [words.place(row) for row in rows]
    numbered = _differ((row for row, name in zip(rows, names, strict=True) if not name), "netns")
    if numbered or any(names):
        context[Column("where", cut_to=12)] = [
            name or str((numbered and row.netns) or "-")
            for row, name in zip(rows, names, strict=True)
        ]
    if any(row.proto != "tcp" for row in rows):
        context[Column("proto")] = [_name(row.proto) for row in rows]
    return context


def _for_a_terminal(rows: Sequence[Socket], output: Output, room: int) -> list[str]:
    context, table = _context(rows), _cells(rows)
    for cells, *first in zip(table, *context.values(), strict=True):
        cells[2] = cells[2].replace("ESTABLISHED", "ESTAB")  # as `ss` has it
        cells[:0] = first
    grid = grid_for([*context, *_COLUMNS], table, room)
    lines = [output.paint(line, "bold") for line in grid.heading()]
    for row, cells in zip(rows, table, strict=True):
        colour = words.colour(row) if row.cause else ""
        lines += [output.paint(line.text, colour) for line in grid.row(cells)]
        if row.detail:
            lines += grid.below(printable(row.detail))
    return lines


def show(rows: list[Socket], output: Output, format: str) -> None:
    if format == "text":
        room = output.width()
        output.print("\n".join(_for_a_terminal(rows, output, room) if room else _for_a_pipe(rows)))
        return
    if format == "csv":
        output.write(csv_lines([_CSV_FIELDS]))
    for start in range(0, len(rows), _PIECE):
        piece = rows[start : start + _PIECE]
        if format == "json":
            output.write(event_lines(piece))
        else:
            output.write(csv_lines(map(attrgetter(*_CSV_FIELDS), piece)))
