"""Why NVMe or NFS ends a connection. To the connection manager each such end looks deliberate."""

import os
from typing import NamedTuple

from cmtrace.events import NS_PER_S
from cmtrace.rdma.completions import STATUSES
from cmtrace.rdma.decode import HookRecord, Login
from cmtrace.rdma.end import End, Failure
from cmtrace.rdma.ends import Ends

#: Neither a time-out nor a completion's status names its queue, so they are joined by time.
_JUST_BEFORE_NS = 2 * NS_PER_S
#: The hook on a work's return can be missed, and its thread then goes on to other work.
_LONGEST_WORK_NS = 60 * NS_PER_S
_FLUSHED = 5
_WORKS = {
    "nvme_rdma_error_recovery_work": ("nvme_rdma", "the NVMe host gave the connection up"),
    "nvmet_fatal_error_handler": ("nvmet_rdma", "the NVMe target gave the controller up"),
}
#: Those whose records Recovery.follow() takes.
SITES = (*_WORKS, "nvme_rdma_timeout", "ib_wc_status_msg")
_NFS = {
    "xprt_rdma_timer": "the NFS client gave the connection up, as a call timed out",
    "xprt_force_disconnect": "the NFS client gave the connection up after an error on it",
}
_STATUS_BITS, _BAD_PARAMETER, _HOST_NOT_ALLOWED = 0x7FF, 0x182, 0x184
_OTHER_REFUSALS = {
    0x180: "it does not know the command's format",
    0x181: "it is busy, or has no controller free",
    0x183: "it wants discovery to be run again",
}
#: The status that the host itself gives a command to which no answer came.
_ABORTED_BY_HOST = (0x370, 0x371)


class _Ending(NamedTuple):
    """What a thread is about to disconnect, and why."""

    module: str
    failure: Failure
    began_ns: int
    #: Otherwise it is of every queue until the work returns.
    once: bool = False


def of_login(status: int, nqn: str, is_target: bool = False) -> Failure:
    code, who = status & _STATUS_BITS, "this NVMe target" if is_target else "the NVMe target"
    if status < 0 or code in _ABORTED_BY_HOST:
        why = f": {os.strerror(-status).lower()}" if status < 0 else ""
        return Failure("transport_error", f"NVMe's Connect command got no answer{why}")
    if code == _HOST_NOT_ALLOWED:
        detail = f"{who} does not allow the host {nqn}"
    elif code == _BAD_PARAMETER and is_target:
        detail = f"{who} has no subsystem {nqn} on this port"
    elif code == _BAD_PARAMETER:
        detail = f"{who} has no subsystem {nqn} on that port, or refused another parameter"
    else:
        detail = f"{who} refused the Connect to {nqn}"
        detail += f": {_OTHER_REFUSALS[code]}" if code in _OTHER_REFUSALS else ""
    return Failure("login_refused", f"{detail} (status {status:#x})")


class Recovery:
    def __init__(self, ends: Ends) -> None:
        self._ends = ends
        self._endings: dict[int, _Ending] = {}
        #: The time and the words of the latest time-out or failed completion.
        self._sign: tuple[int, str] = 0, ""
        #: By module: when a peer last disconnected, and its address and port.
        self._left: dict[str | None, tuple[int, str | None, int | None]] = {}

    def follow(self, record: HookRecord) -> None:
        if record.site == "nvme_rdma_timeout":
            self._sign = record.time_ns, "a command timed out"
        elif record.site == "ib_wc_status_msg":
            if record.status != _FLUSHED and (status := STATUSES.get(record.status)):
                self._sign = (
                    record.time_ns,
                    f"a completion had status {record.status} ({status.text})",
                )
        elif record.returned:
            self._endings.pop(record.thread, None)
        else:
            module, detail = _WORKS[record.site]
            if record.time_ns - self._sign[0] < _JUST_BEFORE_NS:
                detail += f", just after {self._sign[1]}"
            elif module == "nvmet_rdma":
                detail += ": its host's keep-alives stopped, or it met a fatal error"
            else:
                detail += ", and began its error recovery"
            failure = Failure("transport_error", detail)
            self._endings[record.thread] = _Ending(module, failure, record.time_ns)

    def login(self, record: HookRecord, login: Login) -> None:
        is_target = record.site == "nvmet_alloc_ctrl"
        failure = of_login(record.status, login.nqn, is_target)
        if not is_target:
            self._endings[record.thread] = _Ending("nvme_rdma", failure, record.time_ns, once=True)
        elif end := self._ends.with_key(login.key):
            end.ending = failure

    def follow_id(self, end: End, record: HookRecord) -> None:
        """Call it for a module's id, ahead of the outcome that the record may be."""
        if record.site in _NFS and not end.closed_by:
            end.ending = end.ending or Failure("transport_error", _NFS[record.site])
        elif record.event == "DISCONNECTED" and not end.closing_ns:
            self._left[end.module] = record.time_ns, end.raddr, end.port
        elif record.site == "cm_disconnect" and (ending := self._endings.get(record.thread)):
            if ending.once:
                del self._endings[record.thread]
            if self._applies(ending, end, record.time_ns):
                end.ending = end.ending or ending.failure

    def _applies(self, ending: _Ending, end: End, time_ns: int) -> bool:
        if end.module != ending.module or time_ns - ending.began_ns > _LONGEST_WORK_NS:
            return False
        if ending.once:
            return True
        # A target that shuts down disconnects one queue, and the host's recovery closes the rest.
        left_ns, *peer = self._left.get(end.module, (0, None, None))
        peer_left = peer == [end.raddr, end.port] and ending.began_ns - left_ns < _JUST_BEFORE_NS
        return not peer_left and (end.opened_ns or 0) < ending.began_ns
