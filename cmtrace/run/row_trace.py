"""A second trace for one row of `top`, which runs only while that row's events are shown."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from cmtrace import api
from cmtrace.errors import BadValue
from cmtrace.events import Event
from cmtrace.model import values
from cmtrace.model.filters import Filters
lazy from cmtrace.session.live import Live

_SWEEP_S = 1


def _one_port(port: int) -> range:
    return range(port, port + 1)


#: The fields that have a filter of their name, which lets through every event with that value.
_FILTER_VALUES: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("port", "lport", "rport"), _one_port),
    **dict.fromkeys(("laddr", "raddr"), values.network),
    **dict.fromkeys(("uid", "netns"), int),
    "comm": values.comm,
}


def narrowed(filters: Filters, row: Mapping[str, Any]) -> Filters:
    """Spares the ring the events of other rows, as far as filters can tell them.

    A filter that the user gave stays as it is, so that nothing outside it is traced.
    """
    changes: dict[str, object] = {}
    for field, value in row.items():
        # A backslash may stand for a byte of the name that is not UTF-8.
        if field in _FILTER_VALUES and value and "\\" not in str(value):
            with suppress(BadValue):
                changes[field] = getattr(filters, field) or (_FILTER_VALUES[field](value),)
    if (pid := row.get("pid")) and not filters.pid and os.access(f"/proc/{pid}", os.F_OK):
        changes |= {"pid": (pid,), "children": False}
    return filters.but(**changes)


class RowTrace:
    def __init__(self, counting: Live, row: Mapping[str, Any]) -> None:
        """`counting` is the trace behind `top`. Its counts so far come in its next batches."""
        self._counting = counting
        options = counting.session.options.but(
            counting=None, counts_sockets=None, paused=not counting.session.state.enabled
        )
        self._events = api.open_trace(narrowed(counting.session.filters, row), options)
        self._sweep_at = time.monotonic() + _SWEEP_S
        counting.collect()
        #: What `counting` gives with a later time than this, this trace has too.
        self.began = counting.session.clock.now()

    def take(self) -> list[Event]:
        live = self._events.source
        live.switch(bool(self._counting.session.state.enabled))  # --control pauses both
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_S
            live.collect()
        return [event for batch in live.pending() for event in batch.events]

    def close(self) -> None:
        """Detaching can take a second, for which the screen should not wait."""
        threading.Thread(target=self._events.close).start()
