"""A counter with the labels of `serve --by`, and a cap on its series that no flood can fill.

Each series is charged to an account: the one that a flood of such series would have in common. An
account gets another only while it has fewer than are free. So one flood takes at most half of the
room, a second half of the rest, and there is still some for whoever has had little.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec

from cmtrace.events import NS_PER_S, Event
from cmtrace.model.batch import OTHER_CLIENT
from cmtrace.model.memo import Memo
from cmtrace.model.options import Labelling
from cmtrace.views.metrics_labels import OTHER, Labels, label
from cmtrace.views.tables import key_getter

#: The fields that say where a connection goes. The rest are taken to say whose it is.
_ENDS = frozenset(
    {"laddr", "lport", "raddr", "rport", "nat_addr", "nat_port", "snat_addr", "snat_port"}
    | {"lgid", "rgid"}
)
_CLIENTS = "all the clients of this host"


class _Key(NamedTuple):
    #: The metric's own labels but the port, such as the event and its cause.
    kind: Labels
    port: str
    owner: Labels
    ends: Labels


class _Series(msgspec.Struct):
    account: Hashable
    count: int = 0
    grown_at: float = 0


class CappedCounter:
    def __init__(self, kind: Sequence[str], labelling: Labelling) -> None:
        """`kind` has the fields that the metric has without --by, apart from the port."""
        added = [field for field in labelling.fields if field not in (*kind, "port")]
        self._kind, self._limits = kind, labelling
        self._owner = [field for field in added if field not in _ENDS]
        self._ends = [field for field in added if field in _ENDS]
        self.names = [*kind, "port", *self._owner, *self._ends]
        self._values_of = key_getter([*kind, *self._owner, *self._ends])
        self._keys = Memo(self._key)
        self._series: dict[_Key, _Series] = {}
        self._charged: Counter[Hashable] = Counter()
        #: How many series there are with each kind and port, and with each owner too.
        self._begun: Counter[Hashable] = Counter()

    def add(self, event: Event, port: str, now: float, anonymous: bool = False) -> None:
        """`anonymous` says that the kernel had no room to count it by its fields."""
        key = self._keys[port, self._values_of(event)]
        if anonymous:
            key = self._anonymous(key.kind, port)
        elif event.raddr == OTHER_CLIENT:
            key = key._replace(ends=(OTHER,) * len(key.ends))
        series = self._series.get(key) or self._find_room(key, event.role == "server")
        series.count += event.count
        series.grown_at = now

    def expire(self, now: float) -> None:
        """An expired count is not moved to `other`, where it would look like new events."""
        if not (self._owner or self._ends):
            return
        oldest = now - self._limits.expire_ns / NS_PER_S
        if idle := [key for key, series in self._series.items() if series.grown_at < oldest]:
            self._charged -= Counter(self._series.pop(key).account for key in idle)
            self._begun -= Counter(key[:length] for key in idle for length in (2, 3))

    def samples(self) -> Iterator[tuple[Labels, int]]:
        for key, series in self._series.items():
            yield (*key.kind, key.port, *key.owner, *key.ends), series.count

    def _key(self, given: tuple[str, tuple[object, ...]]) -> _Key:
        port, values = given
        labels = map(label, values)
        kind, owner = (tuple(islice(labels, len(part))) for part in (self._kind, self._owner))
        return _Key(kind, port, owner, tuple(labels))

    def _anonymous(self, kind: Labels, port: str) -> _Key:
        return _Key(kind, port, (OTHER,) * len(self._owner), (OTHER,) * len(self._ends))

    def _find_room(self, key: _Key, inbound: bool) -> _Series:
        """Gives up the addresses first, then the owner, and then the port."""
        free = self._limits.max_series - len(self._series)
        for_owner = key[:2] if key[:2] in self._begun else key.kind
        for_ends = (_CLIENTS if inbound else key.owner) if key[:3] in self._begun else for_owner
        anonymous = self._anonymous(key.kind, key.port)
        for choice, account in (
            (key, for_ends),
            (key._replace(ends=anonymous.ends), for_owner),
            (anonymous, key.kind),
        ):
            if choice in self._series or self._charged[account] < free:
                return self._get(choice, account)
        # There are few kinds, so these may go past the cap, which keeps the totals right.
        return self._get(anonymous._replace(port=OTHER), key.kind)

    def _get(self, key: _Key, account: Hashable) -> _Series:
        if key not in self._series:
            self._series[key] = _Series(account)
            self._charged[account] += 1
            self._begun.update([key[:2], key[:3]])
        return self._series[key]
