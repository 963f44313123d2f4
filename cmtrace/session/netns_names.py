"""Gives events their namespace's name; and if they have no owner, that of its container and pod."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from pathlib import Path

from cmtrace.events import NS_PER_S, Event
from cmtrace.host import containers, nsfs, untrusted
from cmtrace.host.cgroups import Tree
from cmtrace.host.clock import kernel_ns
from cmtrace.host.recent import timed
from cmtrace.model.containers import container_ids
from cmtrace.model.memo import Memo
from cmtrace.model.text import decode_name
from cmtrace.model.values import NAMED_NAMESPACES
from cmtrace.session.cgroup_names import Cgroup, CgroupNames
from cmtrace.session.clock import Clock
from cmtrace.session.netns_lives import NetnsLives

#: An inode number and its life, which together never mean another namespace.
_Namespace = tuple[int, int]
#: A container's name, a pod, and the pod's namespace.
_Tenant = tuple[str | None, str | None, str | None]
_NETNS, _COMM = attrgetter("netns"), attrgetter("comm")
#: How old the list of containers may be, for a namespace that it has and for one that it lacks.
_KNOWN_FOR_S, _UNKNOWN_FOR_S = 10, 1
_LISTING_SHARE = 0.02
#: How long `ip netns` may take to mount a name, a container to start, and last events to come.
_SETTLING_S = 3
#: A program takes the time a little before it notices that a namespace is new.
_NOTICING_NS = 1_000_000


def _sole[T](values: Iterable[T]) -> T | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


class NetnsNames:
    def __init__(
        self, lives: NetnsLives, cgroups: CgroupNames, clock: Clock, only: Collection[int]
    ) -> None:
        """`only` has the namespaces that are traced, or is empty if all are."""
        self._lives, self._cgroups, self._clock, self._only = lives, cgroups, clock, only
        #: It is called when a new container has got its namespace.
        self.on_new_container: Callable[[], None] = lambda: None
        self._hosts = containers.hosts_namespaces()

        self._names: dict[_Namespace, str] = {}
        self._named_now: dict[tuple[Path, object], _Namespace] = {}
        self._forget_at: dict[_Namespace, float] = {}
        self._folder_version: object = None
        self._unsettled_until = 0.0

        #: The paths of the containers' cgroups in each namespace.
        self._tenants: dict[_Namespace, set[str]] = {}
        self._last_found: dict[_Namespace, set[str]] = {}
        self._listed_at, self._rest_s = -float("inf"), 0.0
        self._starting: dict[tuple[Tree, str], float] = {}
        self.follow()

    def follow(self) -> None:
        """Looks for new names and containers, which may be gone by the time of their events."""
        now, version = time.monotonic(), untrusted.version(str(NAMED_NAMESPACES))
        if version != self._folder_version:
            self._folder_version, self._unsettled_until = version, now + _SETTLING_S
        if now < self._unsettled_until:
            self._read_names(now)
        for gone in [each for each, due in self._forget_at.items() if due < now]:
            del self._forget_at[gone], self._names[gone]

        for (tree, path), give_up_at in list(self._starting.items()):
            if namespace := self._namespace_of(tree, path):
                # The list may lack its neighbours, so this does not make the namespace known.
                self._last_found.setdefault(namespace, set()).add(path)
                self._tenants.get(namespace, set()).add(path)
                self.on_new_container()
            if namespace or now > give_up_at or not tree.key_of(path):
                del self._starting[tree, path]

    def await_start(self, tree: Tree, path: str) -> None:
        """Takes a new cgroup. If it is a container's, its namespace is yet to be made."""
        if self._cgroups.is_container(path):
            self._starting[tree, path] = time.monotonic() + _SETTLING_S

    def name(self, events: Sequence[Event], counted: bool, for_recording: bool) -> None:
        """`counted` says that they may stand for any time in the last second."""
        lives = Memo(self._present_life)
        if self._names:
            self._name_namespaces(events, lives, counted)
        if None not in map(_COMM, events):
            return
        known: dict[tuple[_Namespace, ...], tuple[_Tenant, tuple[str, ...] | None]] = {}
        for event in events:
            if event.comm is None and event.netns:
                if (namespaces := self._candidates(event, lives, counted)) not in known:
                    paths = self._tenants_in(namespaces, events)
                    listed = self._ids_and_names(paths) if for_recording else None
                    known[namespaces] = self._describe(paths), listed
                names, event.netns_containers = known[namespaces]
                event.container_name, event.pod, event.pod_namespace = names

    def tenant_of(self, netns: int) -> Cgroup:
        """The container and pod whose namespace has this number now."""
        name, pod, namespace = self._describe(self._listed_in((netns, self._lives.life(netns))))
        return Cgroup(container_name=name, pod=pod, pod_namespace=namespace)

    def _name_namespaces(
        self, events: Sequence[Event], lives: Memo[int, tuple[int, str]], counted: bool
    ) -> None:
        named = set(map(_NETNS, events)) & {netns for netns, _ in self._names}
        reused = {netns for netns in named if lives[netns][1]}
        plain = {netns: self._names.get((netns, lives[netns][0])) for netns in named - reused}
        for event in events if plain else ():
            event.netns_name = plain.get(event.netns)
        for event in [event for event in events if event.netns in reused] if reused else ():
            found = map(self._names.get, self._candidates(event, lives, counted))
            event.netns_name = _sole(filter(None, found))

    def _present_life(self, netns: int) -> tuple[int, str]:
        """Its number; and the time at which it began, unless it is the first."""
        life = self._lives.life(netns)
        return life, self._clock.text(self._lives.began_ns(netns) - _NOTICING_NS) if life else ""

    def _candidates(
        self, event: Event, lives: Memo[int, tuple[int, str]], counted: bool
    ) -> tuple[_Namespace, ...]:
        """The namespaces that it may have been in."""
        netns = event.netns or 0
        life, began = lives[netns]
        if event.netns_life:
            return ((netns, event.netns_life),)
        if counted and began > self._clock.text(kernel_ns() - NS_PER_S):
            return (netns, life - 1), (netns, life)
        return ((netns, life - (event.time < began)),)

    def _read_names(self, now: float) -> None:
        files = [NAMED_NAMESPACES / name for name in untrusted.entries(str(NAMED_NAMESPACES))]
        inodes = {path: nsfs.inode(path) for path in sorted(files, reverse=True)}
        if all(inodes.values()):  # a name's file is made first, and then mounted
            self._unsettled_until = 0
        before, self._named_now = self._named_now, {}
        for path, netns in inodes.items():
            if not netns or (self._only and netns not in self._only):
                continue
            # A new namespace may have an old one's name and number, but not its file's times.
            file = path, untrusted.version(str(path))
            life = before[file][1] if file in before else self._lives.list_by_path(0, netns, path)
            if life is not None:
                self._named_now[file] = netns, life
                self._names[netns, life] = decode_name(os.fsencode(path.name))
                self._forget_at.pop((netns, life), None)
        gone = set(before.values()) - set(self._named_now.values())
        self._forget_at |= dict.fromkeys(gone, now + _SETTLING_S)

    def _namespace_of(self, tree: Tree, path: str) -> _Namespace | None:
        if not (found := containers.netns_of(tree, path)):
            return None
        netns, pid = found
        if self._only and netns not in self._only:
            return None
        life = self._lives.list_by_path(0, netns, Path(f"/proc/{pid}/ns/net"))
        return None if life is None else (netns, life)

    def _list_containers(self) -> dict[_Namespace, set[str]]:
        found = defaultdict(set)
        for tree, _, path in self._cgroups.walk():
            if self._cgroups.is_container(path) and (namespace := self._namespace_of(tree, path)):
                found[namespace].add(path)
        return dict(found)

    def _listed_in(self, namespace: _Namespace) -> set[str]:
        if namespace[0] in self._hosts:
            return set()
        kept_s = _KNOWN_FOR_S if namespace in self._tenants else _UNKNOWN_FOR_S
        if time.monotonic() - self._listed_at > max(kept_s, self._rest_s):
            found, cost_s = timed(self._list_containers)
            # A container's last events come after it has gone; but a named namespace outlives it.
            gone = {key: paths for key, paths in self._last_found.items() if key not in self._names}
            self._tenants = {namespace: set()} | gone | found
            self._last_found = found
            self._listed_at, self._rest_s = time.monotonic(), cost_s / _LISTING_SHARE
        return self._tenants.get(namespace) or self._last_found.get(namespace, set())

    def _tenants_in(self, namespaces: Sequence[_Namespace], events: Sequence[Event]) -> set[str]:
        paths = set[str]().union(*map(self._listed_in, namespaces))
        netns = namespaces[0][0]
        if paths or netns in self._hosts or any(each in self._names for each in namespaces):
            return paths
        # A container that came and went unlisted still shows in the events that it owned.
        owned = [event for event in events if event.netns == netns and event.pid]
        if all(event.container for event in owned):
            return {event.cgroup or "" for event in owned}
        return paths

    def _describe(self, paths: Collection[str]) -> _Tenant:
        """Each name is given only if all in the namespace agree on it."""
        found = {path: self._cgroups.at(path) for path in paths}
        working = [each for path, each in found.items() if not self._cgroups.is_sandbox(path)]
        pod = _sole((each.pod, each.pod_namespace) for each in found.values()) or (None, None)
        return _sole(each.container_name for each in working), *pod

    def _ids_and_names(self, paths: Collection[str]) -> tuple[str, ...]:
        """Each value of --container that would show the event."""
        names = {self._cgroups.at(path).container_name for path in paths}
        return tuple(sorted(filter(None, names.union(*map(container_ids, paths)))))
