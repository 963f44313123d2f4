"""What a trace that works cannot see. Each is a note in the banner, and a row in `doctor`."""

from collections.abc import Iterator
from typing import NamedTuple

from cmtrace.host import cgroups, privileges


class BlindSpot(NamedTuple):
    #: The name of its row.
    check: str
    reason: str
    unseen: str
    remedy: str | None = None

    def __str__(self) -> str:
        return f"{self.reason}, so these go unseen: {self.unseen}"


def of_capabilities() -> Iterator[BlindSpot]:
    held = privileges.held()
    lacking = {what: needed - held for what, needed in privileges.NEEDS.items() if needed - held}
    if names := sorted(set().union(*lacking.values())):
        listed = ", ".join(names)
        unseen = "; ".join(lacking)
        yield BlindSpot("capabilities", f"it lacks {listed}", unseen, "grant them, or run as root")


def of_cgroups() -> Iterator[BlindSpot]:
    if not (trees := cgroups.mounted()):
        unseen = "cgroups, containers, pods and units"
        yield BlindSpot("cgroups", cgroups.NONE_MOUNTED, unseen, cgroups.MOUNT_ONE)
    elif not trees[0].is_whole():
        yield BlindSpot(
            "cgroups",
            "only a part of the cgroup tree is mounted",
            "older cgroups and containers outside it",
            "mount the host's /sys/fs/cgroup, or use the host's cgroup namespace",
        )
