"""From a cgroup's path to its container, and from that to the runtime that knows its names."""

import pwd
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from cmtrace.host.runtimes import containerd, docker, kubelet, podman
from cmtrace.host.runtimes.files import Files, Names, User
from cmtrace.model.containers import identify

#: systemd lets a user make any cgroup below this one.
_USERS_TREE = re.compile(r"/user@([0-9]{1,10})\.service/")
#: Reading one user's files may take this share of a CPU, and this much at a stretch.
_SHARE, _STRETCH_S = 0.01, 0.2
_CHOSEN_IDS_KEPT_S = 1


def _roots() -> list[str]:
    """In a container that shares the host's pids, the host's files are those of pid 1."""
    with suppress(OSError):
        if not Path("/proc/1/root").samefile("/"):
            return ["", "/proc/1/root"]
    return [""]


class Runtimes:
    def __init__(self, roots: Sequence[str] = ()) -> None:
        """`roots` are the folders that stand for /."""
        self._files = {root: Files(root) for root in roots or _roots()}
        self._users_files: dict[int, dict[str, Files]] = {}
        #: When each user's work so far would have ended, had it kept to its share.
        self._paid_off: dict[int, float] = {}
        self._chosen_ids: dict[str, str] = {}
        self._listed_at = -float("inf")

    def expect_new_containers(self) -> None:
        self._listed_at = -float("inf")

    def container_of(self, cgroup: str) -> str | None:
        """The id of the innermost one."""
        if container := identify(cgroup)[0]:
            return container
        if time.monotonic() - self._listed_at > _CHOSEN_IDS_KEPT_S:
            found = map(containerd.chosen_ids, self._files.values())
            self._chosen_ids = {key: each[key] for each in found for key in each}
            self._listed_at = time.monotonic()
        if not self._chosen_ids or _USERS_TREE.search(cgroup):
            return None
        parts = cgroup.split("/")
        keys = (*parts, *accumulate(parts, "{}/{}".format))
        return next(filter(None, map(self._chosen_ids.get, reversed(keys))), None)

    def names_of(self, container: str, cgroup: str) -> Names | None:
        """A user's cgroup is named only from that user's files, as it could claim any id."""
        if (users := _USERS_TREE.search(cgroup)) and (uid := int(users[1])):
            return self._rootless(container, uid)
        pod_uid = identify(cgroup)[1]
        for files in self._files.values():
            found = (
                docker.find(files, container)
                or containerd.find(files, container)
                or podman.find(files, files, container)
            )
            if pod_uid and not (found and found.pod and found.pod_namespace):
                found = kubelet.find(files, container, pod_uid) or found
            if found:
                return found
        return None

    def _rootless(self, container: str, uid: int) -> Names | None:
        now, working = time.monotonic(), time.thread_time()
        paid_off = max(self._paid_off.get(uid, 0), now)
        if (paid_off - now) * _SHARE > _STRETCH_S:
            return None
        found = None
        for root, files in self._files_of(uid).items():
            found = found or podman.find(files, self._files[root], container)
            found = found or docker.find(files, container)
        self._paid_off[uid] = paid_off + (time.thread_time() - working) / _SHARE
        # A user's word is not enough to put a container in one of the cluster's pods.
        return found and found._replace(pod=None, pod_namespace=None)

    def _files_of(self, uid: int) -> dict[str, Files]:
        if uid not in self._users_files:
            self._users_files[uid] = {}
            with suppress(KeyError, OverflowError):
                entry = pwd.getpwuid(uid)
                user = User(uid, entry.pw_name, entry.pw_dir)
                self._users_files[uid] = {root: Files(root, user) for root in self._files}
        return self._users_files[uid]
