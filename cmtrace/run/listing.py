"""The run of `sockets`, which takes one look and ends."""

from collections.abc import Callable, Collection

from cmtrace import api
from cmtrace.events import Socket
from cmtrace.host.output import say
from cmtrace.model.states import NOT_BY_DEFAULT
from cmtrace.model.text import plural
from cmtrace.run.request import Request


def list_sockets(
    request: Request, hidden_states: Collection[str], show: Callable[[list[Socket]], None]
) -> None:
    if request.read:
        from cmtrace.recording.replay import find_files

        request.check_output_is_none_of(find_files(request.read))
        found = api.recorded_sockets(request.read, request.filters, say)
    else:
        found = api.live_sockets(request.filters, request.options, say)
    rows = [row for row in found if row.state not in hidden_states]
    show(rows)

    totals = f"{plural(len(rows), 'socket')}, {sum(bool(row.cause) for row in rows):,} in trouble"
    if hidden_states == NOT_BY_DEFAULT and len(found) > len(rows):
        totals += f"; --state TIME_WAIT shows {len(found) - len(rows):,} more"
    if request.read and not found:
        totals += "; only `cmtrace record` lists what is open, and its first release did not"
    say(totals)
