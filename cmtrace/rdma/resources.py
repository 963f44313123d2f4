"""Memory that a process could not pin, or a queue pair that it could not make.

Libraries provoke such failures to find the limits. So one is only evidence, for an attempt that
its process gives up, or for a process that fails, before any such request has worked again.
"""

import errno
import os
from typing import NamedTuple

from cmtrace.events import NS_PER_S
from cmtrace.model.memo import Memo
from cmtrace.model.text import amount
from cmtrace.rdma.causes import errno_name
from cmtrace.rdma.decode import HookRecord, Resource
from cmtrace.rdma.end import End, Failure

#: What ends later than this after the failure has ended for something else.
_CONSEQUENCE_NS = 10 * NS_PER_S
_MOST_MAKERS = 1 << 14


class Want(NamedTuple):
    record: HookRecord
    failure: Failure
    #: Whether an attempt has been put down to it.
    blamed: bool = False


def of_request(record: HookRecord, request: Resource) -> Failure:
    error, why = errno_name(record.status), os.strerror(-record.status).lower()
    size, limit = f"{amount(request.size)} of memory", request.lock_limit
    if request.size < 1000:
        size = f"{request.size} bytes"
    if record.site == "qp_created":
        depths = f"{request.send_requests:,} sends and {request.receive_requests:,} receives"
        detail = f"{record.device} could not make a queue pair for {depths}: {why}"
    elif limit is not None and (record.status == -errno.EPERM or request.over(limit)):
        pinned = f", and {amount(request.pinned)} is pinned already" * bool(request.pinned)
        detail = f"it could not register {size}: RLIMIT_MEMLOCK is {amount(limit)}{pinned}"
    else:
        detail = f"it could not register {size}: {why}"
    return Failure("resource_limit", detail, error)


class Resources:
    def __init__(self) -> None:
        #: By process, and then by the sort of request.
        self._wants: Memo[int | None, dict[str, Want]] = Memo(lambda pid: {})
        self._makers: dict[int | None, bool] = {}

    def follow(self, record: HookRecord, request: Resource, pid: int) -> None:
        if record.status:
            self._wants[pid][record.site] = Want(record, of_request(record, request))
        else:
            self._wants[pid].pop(record.site, None)

    def made_queue_pair(self, pid: int | None) -> None:
        self._makers[pid] = True
        if len(self._makers) > _MOST_MAKERS:
            del self._makers[next(iter(self._makers))]

    def behind(self, end: End, time_ns: int) -> Failure | None:
        """For an end that its application gives up instead of connecting or accepting."""
        want = self._latest(end.pid, time_ns)
        if not (want and end.ready_ns and want.record.time_ns > end.ready_ns):
            return None
        self._wants[end.pid][want.record.site] = want._replace(blamed=True)
        return want.failure

    def unexplained(self, pid: int, time_ns: int) -> Want | None:
        """For a process that has failed. A search for the largest queue pair may end with one
        that is too large, so that counts only if it never made any."""
        want = self._latest(pid, time_ns)
        if not want or want.blamed or (want.record.site == "qp_created" and pid in self._makers):
            return None
        return want

    def _latest(self, pid: int | None, time_ns: int) -> Want | None:
        wants = self._wants.get(pid, {})
        # Some drivers pin a queue pair's memory, and then that failure says more.
        want = wants.get("memory_pinned") or wants.get("qp_created")
        return want if want and time_ns - want.record.time_ns < _CONSEQUENCE_NS else None
