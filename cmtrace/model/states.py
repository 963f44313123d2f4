"""The states by which `sockets` selects."""

from collections.abc import Collection, Iterable

from cmtrace.events import Socket
from cmtrace.model import values
from cmtrace.model.values import Given

STATES = (
    "ESTABLISHED", "LISTEN", "SYN_SENT", "SYN_RECV", "CLOSE_WAIT", "LAST_ACK", "FIN_WAIT1",
    "FIN_WAIT2", "CLOSING", "TIME_WAIT",
    # RDMA's.
    "IDLE", "ADDR_BOUND", "ADDR_QUERY", "ADDR_RESOLVED", "ROUTE_QUERY", "ROUTE_RESOLVED", "CONNECT",
    "DISCONNECT", "DEVICE_REMOVAL", "DESTROYING",
    # A queue pair's.
    "RTR", "RTS", "SQD", "SQE", "ERR",
)  # fmt: skip
_AS_SS_HAS_THEM = {"ESTAB": "ESTABLISHED", "LISTENING": "LISTEN"}
_AS_SS_HAS_THEM |= {"FIN_WAIT_1": "FIN_WAIT1", "FIN_WAIT_2": "FIN_WAIT2"}


def _state(text: str) -> str:
    name = text.upper().replace("-", "_")
    return values.choice(_AS_SS_HAS_THEM.get(name, name), (*STATES, "ALL"), "a state")


def parse_states(given: Given) -> tuple[str, ...]:
    return values.parse_list("state", _state, given)


def in_states(rows: Iterable[Socket], states: Collection[str]) -> list[Socket]:
    """With no states given, those that are open. One in TIME_WAIT is not."""
    if not states:
        return [row for row in rows if row.state != "TIME_WAIT"]
    return [row for row in rows if row.state in states or "ALL" in states]
