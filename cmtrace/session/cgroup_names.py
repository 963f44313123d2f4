"""From the programs' keys of cgroups to their paths, containers, pods and units."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cmtrace.host import cgroups
from cmtrace.host.cgroups import Tree
from cmtrace.host.runtimes.files import Names
from cmtrace.host.runtimes.lookup import Runtimes
from cmtrace.loader.maps import Map
from cmtrace.loader.ring import Ring
from cmtrace.model import containers
from cmtrace.model.text import decode_name

RING_BYTES = 1 << 16
_REWALK_S = 1
_MOST_KEPT = 1 << 14
#: How many containers are looked up again each second, in turn, as they may have been renamed.
_RENEWED = 16


class Cgroup(NamedTuple):
    """The fields of an event that follow from its owner's cgroup."""

    cgroup: str | None = None
    container: str | None = None
    pod_uid: str | None = None
    container_name: str | None = None
    pod: str | None = None
    pod_namespace: str | None = None
    unit: str | None = None


class _Container(NamedTuple):
    id: str
    names: Names | None


class CgroupNames:
    def __init__(self) -> None:
        self.trees = cgroups.trees()
        #: Each is told of a new cgroup: its tree, key and path.
        self.on_new: list[Callable[[Tree, int, str], None]] = []
        #: Each is told the path of a cgroup whose container has other names than it had.
        self.on_rename: list[Callable[[str], None]] = []
        self.ring: Ring | None = None
        self._runtimes = Runtimes()
        self._recent_paths: Map | None = None
        self._paths: dict[int, str] = {}
        self._walked = -float("inf")
        #: By path. One that has gone is kept, as its last events are yet to come.
        self._containers: dict[str, _Container] = {}
        self._to_renew: deque[str] = deque()

    def bind(self, recent_paths: Map, new_cgroups: Map) -> None:
        self._recent_paths, self.ring = recent_paths, Ring(new_cgroups)

    def close(self) -> None:
        self.on_new.clear()
        self.on_rename.clear()
        if ring := self.ring:
            self.ring = None
            ring.close()

    def keys_of(self, pid: int) -> int:
        """The `cgroup` of a process's struct owner."""
        return sum(tree.key_of(tree.of_process(pid)) for tree in self.trees)

    def of_keys(self, keys: int, pid: int) -> Cgroup:
        """Of the process's cgroups, that of cgroup2, unless that of v1 says more."""
        paths = [self._path(tree, tree.key_in(keys), pid) for tree in self.trees]
        found = [self.at(path) for path in paths if path]
        return max(found, key=lambda c: (bool(c.container), c.cgroup != "/"), default=Cgroup())

    def at(self, path: str) -> Cgroup:
        known = self._containers.get(path) or self._look_up(path)
        container, names = known or (None, None)
        text = decode_name(os.fsencode(path))
        pod_uid, unit = containers.identify(text)[1], containers.unit_of(text)
        return Cgroup(text, container, pod_uid, *(names or Names())[:3], unit)

    def is_sandbox(self, path: str) -> bool:
        known = self._containers.get(path)
        return bool(known and known.names and known.names.is_sandbox)

    def walk(self) -> Iterator[tuple[Tree, int, str]]:
        return ((tree, key, path) for tree in self.trees for key, path in tree.walk())

    def is_container(self, path: str) -> bool:
        """It is quicker than at(), as it reads no name."""
        return bool(self._runtimes.container_of(path))

    def follow(self) -> None:
        """Names the cgroups that were just made. A container's files may be gone in a moment."""
        records = self.ring.read() if self.ring else []
        if records:
            self._runtimes.expect_new_containers()
        for key in (int.from_bytes(record, sys.byteorder) for record in records):
            tree = next(tree for tree in self.trees if tree.key_in(key))
            if path := self._recent_path(tree, key):
                if not containers.container_ids(path):  # another container may have had the path
                    self._containers.pop(path, None)
                self._renew(path)
                for tell in self.on_new:
                    tell(tree, key, path)

    def renew_some(self) -> None:
        for _ in range(min(_RENEWED, len(self._to_renew))):
            path = self._to_renew.popleft()
            if path in self._containers and any(tree.key_of(path) for tree in self.trees):
                self._to_renew.append(path)
                self._renew(path)

    def _renew(self, path: str) -> None:
        before, now = self._containers.get(path), self._look_up(path)
        if before and now != before:
            for tell in self.on_rename:
                tell(path)

    def _look_up(self, path: str) -> _Container | None:
        before = self._containers.get(path)
        if not (container := self._runtimes.container_of(path)):
            return before
        names = self._runtimes.names_of(container, path)
        if before and before.id == container and not names:
            names = before.names
        if len(self._containers) >= _MOST_KEPT and not before:
            del self._containers[next(iter(self._containers))]
        self._containers[path] = _Container(container, names)
        # Kubernetes renames nothing.
        is_final = names and names.pod and (names.container_name or names.is_sandbox)
        if not is_final and path not in self._to_renew:
            self._to_renew.append(path)
        return self._containers[path]

    def _recent_path(self, tree: Tree, key: int) -> str | None:
        if self._recent_paths and (recent := self._recent_paths.get(key)):
            return tree.from_host(os.fsdecode(bytes(recent).partition(b"\0")[0]))
        return None

    def _path(self, tree: Tree, key: int, pid: int) -> str | None:
        if not key:
            return None
        if path := self._recent_path(tree, key):
            return path
        if key not in self._paths and tree.point:
            if (path := tree.of_process(pid)) and tree.key_of(path) == key:
                return path
            if time.monotonic() - self._walked > _REWALK_S:
                self._paths = {key: path for _, key, path in self.walk()}
                self._walked = time.monotonic()
        return self._paths.get(key)
