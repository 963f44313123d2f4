"""What a full map means to the user. The names are those of enum shortage in bpf/session.h."""

from cmtrace.model.text import plural

#: What there was no room for; what follows from that, and the remedy if there is one.
_MEANINGS = {
    "connections": ("connections", "their events are missing: raise --max-connections"),
    "listeners": (
        "more listeners",
        "the events of the rest are missing, and no cause names them",
    ),
    "older_sockets": (
        "the owners of sockets that are older than the trace",
        "some events lack their owner: raise --max-connections",
    ),
    "calls": (
        "calls that have yet to return",
        "some listens are missing, or some connects lack their errno or wake-up time: filter more",
    ),
    "setups": (
        "more sockets that have yet to connect",
        "some connects lack their phases: filter by --netns",
    ),
    "durations": ("durations", "some phases are not counted: group by fewer fields"),
    "processes": (
        "over 65,536 descendants",
        "the events of the rest are missing: select them by --cgroup",
    ),
    "lineages": (
        "the ancestors of processes",
        "--pid may miss some descendants when this is read: select them by --cgroup",
    ),
    "open_counts": ("over 32,768 groups of open sockets", "some are not counted: filter more"),
    "cgroups": ("over 16,384 cgroups", "the events of the rest are missing: name fewer"),
    "namespaces": (
        "more numbers of namespaces",
        "a new namespace may be taken for an old one: restart the trace",
    ),
}


def warning(shortage: str, times: int) -> str:
    what, result = _MEANINGS[shortage]
    return f"a map was full {plural(times, 'time')}, with no room for {what}, so {result}"
