"""Finds the values of filters that name nothing. Such a typo would look like a quiet host."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple
lazy from difflib import get_close_matches

from cmtrace.events import Event
from cmtrace.model.containers import unit_of
from cmtrace.model.filters import Filters
from cmtrace.model.matching import Test
from cmtrace.model.text import decode_name, printable

_OWNER = attrgetter(
    "comm", "caller_comm", "uid", "cgroup", "container", "container_name", "pod", "pod_namespace"
)
_MOST_CANDIDATES = 4096


class _Kind(NamedTuple):
    #: What no living thing does, and what no recorded event does.
    now: str
    recorded: str
    #: What the user may have meant.
    candidates: Callable[[Event], Sequence[str | None]] = lambda event: ()


_KINDS = {
    "comm": _Kind(
        "no process has that name now", "has that name", lambda e: [e.comm, e.caller_comm]
    ),
    "uid": _Kind("no process runs as that user now", "is of that user"),
    "cgroup": _Kind("no process is in that cgroup now", "is of that cgroup"),
    "container": _Kind(
        "no container of that name runs now", "is of that container", lambda e: [e.container_name]
    ),
    "pod": _Kind(
        "no pod of that name runs on this host now",
        "is of that pod",
        lambda e: [e.pod, e.pod_namespace and f"{e.pod_namespace}/{e.pod}"],
    ),
    "unit": _Kind(
        "no unit of that name runs now", "is of that unit", lambda e: [unit_of(e.cgroup or "")]
    ),
}


def _closest(value: str, candidates: set[str]) -> str | None:
    # All units end alike, which must not make them look alike.
    stems = {each.removesuffix(".service"): each for each in sorted(candidates)}
    stem = value.removesuffix(".service")
    close = get_close_matches(stem, stems, n=1, cutoff=0.7)
    # A pod's name is mostly that of its deployment, with a hash.
    close = close or [each for each in stems if each.startswith(f"{stem}-")]
    return stems[close[0]] if close else None


class Unmatched:
    """Each value is judged alone, whatever the other filters hide."""

    def __init__(self, filters: Filters) -> None:
        self._waiting: dict[tuple[str, object], Test] = {
            (name, value): Filters().but(**{name: (value,)}).tests("owner")[0]
            for name in _KINDS
            for value in getattr(filters, name)
        }
        self._candidates: dict[str, set[str]] = {name: set() for name, _ in self._waiting}

    def awaits(self, *names: str) -> bool:
        return any(name in names for name, _ in self._waiting)

    def see(self, events: Sequence[Event]) -> None:
        if not self._waiting:
            return
        distinct = [*dict(zip(map(_OWNER, events), events, strict=True)).values()]
        distinct += {e.netns_containers: e for e in events if e.netns_containers}.values()
        self._waiting = {
            key: test for key, test in self._waiting.items() if not any(map(test, distinct))
        }
        for name, candidates in self._candidates.items():
            for event in distinct if len(candidates) < _MOST_CANDIDATES else ():
                candidates.update(filter(None, _KINDS[name].candidates(event)))

    def sentences(self, recorded: bool) -> Iterator[str]:
        for name, value in self._waiting:
            kind, text = (
                _KINDS[name],
                decode_name(value) if isinstance(value, bytes) else str(value),
            )
            fact = f"no event that was read {kind.recorded}" if recorded else kind.now
            meant = _closest(text, self._candidates[name])
            yield printable(f"--{name} {text}: {fact}" + f"; did you mean {meant}?" * bool(meant))
