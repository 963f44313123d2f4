"""From the kernel's evidence to a cause. The enums mirror bpf/tcp/records.h."""

from enum import IntFlag
from typing import NamedTuple

Sign = IntFlag(
    "Sign",
    "FAILED RETRIED ORPHANED AT_ONCE IN_BIND PORT_SOUGHT NO_PORT RESET_RECEIVED ICMP DROP_INBOUND "
    "DROP_OF_REPLY ACCEPT_QUEUE_FULL SYN_QUEUE_FULL CONNTRACK_FULL IPV6 CLOSED_LOCALLY "
    "CLOSED_REMOTELY LISTENER NOT_ACCEPTED UNREAD LINGER UNACKED KEEPALIVE LATE_DATA SENT "
    "RUNQUEUE_KNOWN",
)
ROLES = (None, "client", "server")
SEGMENTS = (None, "SYN", "SYN-ACK", "RST", "ACK")
PHASES = ["socket", "bind", "route", "handshake", "wakeup", "app"]
PHASES += ["setup", "runqueue", "accept_queue"]
STATES = [None, "ESTABLISHED", "SYN_SENT", "SYN_RECV", "FIN_WAIT1", "FIN_WAIT2", "TIME_WAIT"]
STATES += ["CLOSE", "CLOSE_WAIT", "LAST_ACK", "LISTEN", "CLOSING", "NEW_SYN_RECV"]

_ICMP_ERRORS = {"EHOSTUNREACH", "ENETUNREACH", "ECONNREFUSED", "EACCES", "EHOSTDOWN", "ENONET"}
_ICMP_ERRORS |= {"ENOPROTOOPT", "EPROTO"}
_CALL_CAUSES = {
    "ENETUNREACH": "no_route",
    "EHOSTUNREACH": "no_route",
    "EADDRINUSE": "address_in_use",
    "EADDRNOTAVAIL": "address_unavailable",
    "EACCES": "not_permitted",
    "EPERM": "not_permitted",
    "EMFILE": "fd_limit",
    "ENFILE": "fd_limit",
}
_FULL_TABLES = {
    Sign.ACCEPT_QUEUE_FULL: "accept_queue_full",
    Sign.SYN_QUEUE_FULL: "syn_queue_full",
    Sign.CONNTRACK_FULL: "conntrack_full",
}
_LOCAL_ABORTS = {
    Sign.NOT_ACCEPTED: "never_accepted",
    Sign.UNREAD: "unread_data",
    Sign.LINGER: "linger_abort",
}


class Verdict(NamedTuple):
    """A struct verdict, with names for its numbers."""

    kind: str
    signs: Sign
    error: str | None = None
    #: The kernel's reason for dropping a packet, without its prefix.
    drop: str | None = None
    role: str | None = None
    segment: str | None = None
    old_state: str | None = None
    new_state: str | None = None

    def has(self, signs: Sign) -> bool:
        return bool(self.signs & signs)


def cause_of(verdict: Verdict) -> str | None:
    if verdict.has(Sign.AT_ONCE):
        return _cause_of_call(verdict)
    if verdict.kind == "close":
        return _cause_of_ending(verdict) if verdict.has(Sign.FAILED) else None
    if cause := _cause_of_drop(verdict):
        return cause
    if verdict.kind != "connect" or not verdict.has(Sign.FAILED):
        return None
    if verdict.has(Sign.RESET_RECEIVED):
        return "refused"
    return {None: "abandoned", "ETIMEDOUT": "no_reply", "ECONNABORTED": "destroyed"}.get(
        verdict.error
    )


def _cause_of_call(verdict: Verdict) -> str | None:
    about_the_port = verdict.error in (None, "EADDRINUSE") or (
        verdict.error == "EADDRNOTAVAIL" and verdict.has(Sign.PORT_SOUGHT)
    )
    if about_the_port and verdict.has(Sign.NO_PORT):
        return "ports_exhausted"
    # With no errno, only a listen is known to fail for no other reason.
    if about_the_port and (verdict.error or verdict.kind == "listen"):
        return "address_in_use"
    return _CALL_CAUSES.get(verdict.error or "")


def _cause_of_drop(verdict: Verdict) -> str | None:
    for sign, cause in _FULL_TABLES.items():
        if verdict.has(sign):
            return cause
    drop, reset = verdict.drop or "", verdict.has(Sign.RESET_RECEIVED)
    icmp = not reset and (verdict.has(Sign.ICMP) or verdict.error in _ICMP_ERRORS)
    if drop == "NETFILTER_DROP":
        return "firewall_reject" if reset or icmp else "firewall_drop"
    if drop == "NO_SOCKET" and not verdict.has(Sign.DROP_OF_REPLY):
        return "no_listener"
    # Older kernels give no reason as IPv6 drops what waited for a neighbour.
    unnamed_on_the_way_out = drop == "NOT_SPECIFIED" and verdict.has(Sign.IPV6)
    if drop.startswith("NEIGH_") or (unnamed_on_the_way_out and verdict.error == "EHOSTUNREACH"):
        return "no_neighbor"
    if icmp:
        return "icmp_error"
    if drop == "IP_RPFILTER":
        return "rp_filter"
    if drop.startswith(("TCP_MD5", "TCP_AO", "TCP_AUTH")):
        return "auth_mismatch"
    return "kernel_drop" if drop else None


def _cause_of_ending(verdict: Verdict) -> str:
    if verdict.has(Sign.LATE_DATA):
        return "data_after_close"
    if verdict.has(Sign.RESET_RECEIVED) or verdict.error in ("ECONNRESET", "EPIPE"):
        peer_had_closed = verdict.old_state in ("CLOSE_WAIT", "LAST_ACK")
        return "data_after_close" if peer_had_closed and verdict.has(Sign.UNACKED) else "peer_reset"
    if verdict.error == "ECONNABORTED":
        return "destroyed"
    if verdict.error:
        idle = verdict.has(Sign.KEEPALIVE) and not verdict.has(Sign.UNACKED)
        return "keepalive_timeout" if idle else "retransmit_timeout"
    return next((name for sign, name in _LOCAL_ABORTS.items() if verdict.has(sign)), "local_abort")
