"""The states by which `sockets` selects."""

from collections.abc import Collection

from cmtrace.model import values
from cmtrace.model.values import Given

STATES = (
    "ESTABLISHED", "LISTEN", "SYN_SENT", "SYN_RECV", "CLOSE_WAIT", "LAST_ACK", "FIN_WAIT1",
    "FIN_WAIT2", "CLOSING", "TIME_WAIT",
    # RDMA's.
    "IDLE", "ADDR_BOUND", "ADDR_QUERY", "ADDR_RESOLVED", "ROUTE_QUERY", "ROUTE_RESOLVED", "CONNECT",
    "DISCONNECT", "DEVICE_REMOVAL", "DESTROYING",
)  # fmt: skip
_AS_SS_HAS_THEM = {"ESTAB": "ESTABLISHED", "LISTENING": "LISTEN"}
_AS_SS_HAS_THEM |= {"FIN_WAIT_1": "FIN_WAIT1", "FIN_WAIT_2": "FIN_WAIT2"}
#: A socket in TIME_WAIT is not open.
NOT_BY_DEFAULT = frozenset({"TIME_WAIT"})


def _state(text: str) -> str:
    name = text.upper().replace("-", "_")
    return values.choice(_AS_SS_HAS_THEM.get(name, name), (*STATES, "ALL"), "a state")


def hidden_states(given: Given) -> Collection[str]:
    """Those that are left out, if these are asked for."""
    if not (wanted := values.parse_list("state", _state, given)):
        return NOT_BY_DEFAULT
    return () if "ALL" in wanted else frozenset(STATES) - set(wanted)
