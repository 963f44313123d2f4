"""Each listener's queue, for `top` and `serve`. Only those that may have changed are read again."""

from collections import defaultdict
from typing import Any

from cmtrace.events import Listen
from cmtrace.loader.maps import Map
from cmtrace.model.batch import Backlog
from cmtrace.tcp.listeners import Listener
from cmtrace.tcp.overflows import Overflows
from cmtrace.tcp.watched import Rota, Watched

#: A listener can drop requests, or get another backlog, without getting a connection. So a few
#: more are read in turn; only one where there are many, as the kernel walks them all for each.
_IN_TURN, _MANY = 4, 1000


class Backlogs:
    def __init__(self, watched: Watched, busy: Map) -> None:
        self._watched, self._busy = watched, busy
        self._listeners: dict[int, Listener] = {}
        self._backlogs: dict[int, Backlog] = {}
        #: Those whose queue was not empty: nothing tells of an accept.
        self._waited_on: set[int] = set()
        self._rota = Rota(self._listeners)
        self._overflows = Overflows(watched)
        self._subscribed = False

    def now(self) -> list[Backlog]:
        if not self._subscribed:
            self._subscribed = True
            self._watched.subscribe(self._follow)
        self._watched.refresh()
        due = defaultdict(list)
        in_turn = self._rota.take(_IN_TURN if len(self._listeners) < _MANY else 1)
        for inode in {*self._busy.take_keys(), *self._waited_on, *in_turn}:
            if listener := self._listeners.get(inode):
                due[listener.netns].append(listener)
        self._waited_on.clear()
        for netns, group in due.items():
            queues = self._watched.read(netns, group)
            overflows = self._overflows.among(netns, queues)
            for listener in group:
                known = self._backlogs[listener.inode]
                self._backlogs[listener.inode] = known._replace(readable=False)
            for listener, figures in queues:
                self._note(listener, figures, overflows.get(listener.inode, 0))
        return list(self._backlogs.values())

    def _follow(self, listener: Listener) -> None:
        self._overflows.follow(listener)
        if listener.closed_ns:
            self._listeners.pop(listener.inode, None)
            self._backlogs.pop(listener.inode, None)
        else:
            self._listeners[listener.inode] = listener
            self._note(listener, listener.entry, 0)

    def _note(self, at: Listener, figures: Any, new_overflows: int) -> None:
        known = self._backlogs.get(at.inode)
        event = known.listener if known else None
        if not event or event.pid != at.owner.pid:
            event = self._watched.event(Listen, at, ok=True)
        queue = (figures.queue_depth, figures.queue_limit)
        overflows = new_overflows + (known.drops if known else 0)
        self._backlogs[at.inode] = Backlog(
            at.address, at.port, at.owner.comm, at.owner.pid, *queue, overflows, event
        )
        if figures.queue_depth:
            self._waited_on.add(at.inode)
