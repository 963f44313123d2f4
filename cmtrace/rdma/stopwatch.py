"""Splits one attempt's set-up into phases."""

from collections import Counter


class Stopwatch:
    """At most one phase runs at a time, and the rest is the application's: so they add up."""

    def __init__(self, created_ns: int | None = None, run_delay_ns: int | None = None) -> None:
        self._created_ns, self._run_delay_ns = created_ns, run_delay_ns
        self._spent: Counter[str] = Counter()
        self.since_ns = 0
        self.running: str | None = None

    def start(self, phase: str, time_ns: int) -> None:
        if phase != self.running:
            self.stop(time_ns)
            self.running, self.since_ns = phase, time_ns

    def stop(self, time_ns: int) -> None:
        if self.running:
            self._spent[self.running] += time_ns - self.since_ns
        self.running = None

    def finish(self, time_ns: int, run_delay_ns: int | None) -> dict[str, object]:
        """The fields of a connect. The whole is known only if the id's creation was seen."""
        self.stop(time_ns)
        fields: dict[str, object] = {"handshake_ns": self._spent.get("handshake")}
        if self._created_ns is not None:
            setup_ns = time_ns - self._created_ns
            phases = {**self._spent, "app": setup_ns - self._spent.total()}
            fields |= {"setup_ns": setup_ns, "phases_ns": phases}
            if run_delay_ns is not None and self._run_delay_ns is not None:
                fields["runqueue_ns"] = run_delay_ns - self._run_delay_ns
        return fields
