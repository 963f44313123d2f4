"""A bind that fails: who has the port, and whether anybody meant to listen."""

import errno
from copy import copy

from cmtrace.events import Call, Connect
from cmtrace.model.memo import Memo
from cmtrace.rdma import causes
from cmtrace.rdma.decode import HookRecord, Id
from cmtrace.rdma.end import End, Failure
from cmtrace.rdma.holders import Holders, takes_any
from cmtrace.rdma.outcomes import HOLD_NS, Emit, Outcomes, failure_fields


class Binds:
    def __init__(self, holders: Holders, outcomes: Outcomes, emit: Emit) -> None:
        self._holders, self._outcomes, self._emit = holders, outcomes, emit
        #: By process: when it lately bound each address, with no port.
        self._tried: Memo[int | None, dict[str | None, int]] = Memo(lambda pid: {})

    def judge(self, end: End, record: HookRecord, facts: Id) -> Failure:
        """For a call that binds, which may be to listen or to resolve."""
        # The kernel finds the address's interface first, so with one it was the port that failed.
        has_address = bool(facts.ifindex) or takes_any(end.laddr) or not end.laddr
        if record.status == -errno.EADDRINUSE or (
            record.status == -errno.EADDRNOTAVAIL and has_address
        ):
            holders = self._holders.names(self._holders.in_the_way_of(end))
            return causes.of_taken_port(end, record.status, holders)
        return causes.of_address_error(end, record.site, record.status)

    def begin(self, end: End, record: HookRecord) -> None:
        if end.pid and not end.lport:
            tried = self._tried[end.pid]
            for address in [
                each for each, ns in tried.items() if ns < record.time_ns - 4 * HOLD_NS
            ]:
                del tried[address]
            tried[end.laddr] = record.time_ns

    def fail(self, end: End, record: HookRecord, failure: Failure, call: dict[str, object]) -> None:
        """`call` has the fields of the call's own event.

        Nobody could find a listener that names no port, so such a bind picks a client's source.
        Or it is one of a row, by which libfabric finds the addresses that have a device.
        """
        if end.lport:
            self._emit(Call, end, record, call)
            self._outcomes.fail_to_listen(end, record, failure)
            return
        as_it_was, tried = copy(end), self._tried[end.pid]

        def conclude() -> None:
            others = (ns for address, ns in tried.items() if address != as_it_was.laddr)
            is_probe = any(abs(ns - record.time_ns) < 2 * HOLD_NS for ns in others)
            fields = {"role": "client", "harmless": "probe" if is_probe else None}
            self._emit(Call, as_it_was, record, call | fields)
            self._emit(
                Connect, as_it_was, record, failure_fields(failure) | fields | {"retries": 0}
            )

        self._outcomes.hold(record, conclude)
