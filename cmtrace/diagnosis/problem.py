"""One row of `why`."""

import msgspec


class Problem(msgspec.Struct, kw_only=True):
    """One fault, or something that is nearly full. What differs among its events is None."""

    cause: str | None
    count: int
    proto: str | None = None
    host: str | None = None

    # The end that has the cause.
    pid: int | None = None
    comm: str | None = None
    uid: int | None = None
    cgroup: str | None = None
    container: str | None = None
    container_name: str | None = None
    pod: str | None = None
    pod_namespace: str | None = None
    pod_uid: str | None = None
    unit: str | None = None
    netns: int | None = None
    netns_name: str | None = None
    role: str | None = None
    laddr: str | None = None

    raddr: str | None = None
    port: int | None = None
    peer_pid: int | None = None
    peer_comm: str | None = None
    errno: str | None = None
    rule: str | None = None

    summary: str
    detail: str | None
    advice: str
    #: Whether nothing has failed yet.
    warning: bool = False
    #: The place in the list, from 1, of the problem that may have caused this one.
    follows: int | None = None
    first_time: str | None = None
    last_time: str | None = None


#: The fields that a problem takes from its events.
_ALL = Problem.__struct_fields__
OF_EVENTS = _ALL[_ALL.index("proto") : _ALL.index("summary")]
OF_OWNER = _ALL[_ALL.index("host") : _ALL.index("role")]
