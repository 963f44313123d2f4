"""A cache for the paths that run for every event."""

from collections.abc import Callable, Hashable

_LIMIT = 4096


class Memo[K: Hashable, V](dict[K, V]):
    """A bounded cache whose hits cost one dictionary look-up and no call."""

    def __init__(self, compute: Callable[[K], V]) -> None:
        self._compute = compute

    def __missing__(self, key: K) -> V:
        if len(self) >= _LIMIT:
            self.clear()
        value = self[key] = self._compute(key)
        return value
