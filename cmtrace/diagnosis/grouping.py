"""Gathers the connections that have one fault, and keeps the list of faults short."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from statistics import median

from cmtrace.diagnosis.faults import Fault
from cmtrace.diagnosis.troubles import Trouble, depth, is_of_handshake
from cmtrace.model.paths import Endpoint

_MOST_FAULTS = 2_000
#: Where one cause has more small faults than this, as in a scan, they become one.
_FEW = 3
#: A fault is not small if it has this share of its cause's count, or so many times the median.
_NOTABLE_SHARE, _NOTABLE_TIMES = 0.1, 5


class Faults:
    def __init__(self) -> None:
        self._faults: dict[Hashable, Fault] = {}

    def add(self, trouble: Trouble) -> None:
        fault = Fault.of(trouble)
        key = fault.example.proto, fault.cause, fault.culprit()
        if (known := self._faults.setdefault(key, fault)) is not fault:
            known.absorb(fault)
        elif len(self._faults) > _MOST_FAULTS:
            self._shorten(self._faults)

    def all(self) -> list[Fault]:
        faults = self._faults
        counted = {each: f for f in faults.values() if f.has_counts for each in f.services}
        ruled = {each: f for f in faults.values() if f.fields["rule"] for each in f.services}
        for key, fault in list(faults.items()):
            if fuller := _counted_at_server(fault, counted) or _with_its_rule(fault, ruled):
                fuller.take_clients(faults.pop(key))
        # Each rule is a thing to mend, however few it has hit.
        self._shorten(key for key, fault in faults.items() if not fault.fields["rule"])
        return list(faults.values())

    def _shorten(self, keys: Iterable[Hashable]) -> None:
        """Strangers' faults are kept apart, so that a scan cannot swallow a known process's."""
        groups: defaultdict[Hashable, dict[Hashable, Fault]] = defaultdict(dict)
        for key in keys:
            fault = self._faults[key]
            groups[fault.example.proto, fault.cause, fault.has_known_client][key] = fault
        for shared, group in groups.items():
            counts = [fault.count for fault in group.values()]
            notable = min(sum(counts) * _NOTABLE_SHARE, median(counts) * _NOTABLE_TIMES)
            rest = "the rest", shared
            small = [key for key, fault in group.items() if fault.count < notable and key != rest]
            for key in small if len(small) > _FEW or rest in group else ():
                fault = self._faults.pop(key)
                if (known := self._faults.setdefault(rest, fault)) is not fault:
                    known.absorb(fault)


def _counted_at_server(fault: Fault, counted: Mapping[Endpoint, Fault]) -> Fault | None:
    """For connects that know no cause, the fault of the requests that their server counted."""
    if depth(fault.cause) > depth("refused") or not is_of_handshake(fault.example):
        return None
    (address, port), *others = fault.services
    listeners = (counted.get((each, port)) for each in (address, "0.0.0.0", "::"))
    return None if others or fault.has_counts else next(filter(None, listeners), None)


def _with_its_rule(fault: Fault, ruled: Mapping[Endpoint, Fault]) -> Fault | None:
    """A row of the open sockets has a firewall's drop, but never the rule."""
    found = ruled.get(next(iter(fault.services))) if fault.example.event == "socket" else None
    return found if found and found is not fault and found.cause == fault.cause else None
