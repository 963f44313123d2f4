"""Each listener's queue, for `top`. Only those that may have changed are read again."""

from collections import defaultdict
from typing import Any

from cmtrace.loader.maps import Map
from cmtrace.model.batch import Backlog
from cmtrace.tcp.listeners import Listener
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
            for listener, figures in self._watched.read(netns, group):
                self._note(listener, figures)
        return list(self._backlogs.values())

    def _follow(self, listener: Listener) -> None:
        if listener.closed_ns:
            self._listeners.pop(listener.inode, None)
            self._backlogs.pop(listener.inode, None)
        else:
            self._listeners[listener.inode] = listener
            self._note(listener, listener.entry)

    def _note(self, at: Listener, figures: Any) -> None:
        queue = (figures.queue_depth, figures.queue_limit, figures.drops)
        self._backlogs[at.inode] = Backlog(at.address, at.port, at.owner.comm, at.owner.pid, *queue)
        if figures.queue_depth:
            self._waited_on.add(at.inode)
