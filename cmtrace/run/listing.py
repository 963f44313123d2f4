"""The run of `sockets`, which takes one look and ends."""

from collections.abc import Callable, Collection

from cmtrace import api
from cmtrace.events import Socket
from cmtrace.host.output import say
from cmtrace.model.states import in_states
from cmtrace.model.text import plural
from cmtrace.run.request import Request
lazy from cmtrace.recording.replay import find_files


def list_sockets(
    request: Request, states: Collection[str], show: Callable[[list[Socket]], None]
) -> None:
    if request.read:
        request.check_output_is_none_of(find_files(request.read))
        found = api.recorded_sockets(request.read, request.filters, say)
    else:
        found = api.live_sockets(request.filters, request.options, say)
    rows = in_states(found, states)
    show(rows)

    totals = f"{plural(len(rows), 'socket')}, {sum(bool(row.cause) for row in rows):,} in trouble"
    if not states and len(found) > len(rows):
        totals += f"; --state TIME_WAIT shows {len(found) - len(rows):,} more"
    if request.read and not found:
        totals += "; only `cmtrace record` lists what is open, and its first release did not"
    say(totals)
