"""Writes the filters into the maps that bpf/filters.h and bpf/owners.h read."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cmtrace.errors import BadValue
from cmtrace.events import Event, make
from cmtrace.host import cgroups, containers, processes
from cmtrace.host.cgroups import Tree
from cmtrace.host.namespaces import Namespaces
from cmtrace.loader.btf import Btf
from cmtrace.loader.maps import Map
from cmtrace.model.addresses import IPV4_MAPPED
from cmtrace.model.containers import container_ids
from cmtrace.model.filters import Filters
from cmtrace.model.matching import ContainerIn, Test, pod_in, unit_in
from cmtrace.session.cgroup_names import CgroupNames
from cmtrace.session.netns_lives import NetnsLives
from cmtrace.session.owners import Owner, Owners

#: These name things that come and go, so they have maps of their own.
_BY_CGROUP = ("cgroup", "container", "pod", "unit")
_FOLLOWED = ("pid", "netns", *_BY_CGROUP)
#: As `docker ps` prints an id. No name is taken to be this long and hexadecimal.
_SHORT_ID = 12


def _process_of(pid: int) -> int:
    if group := processes.status_number(pid, "Tgid"):
        return group
    raise BadValue(f"there is no process {pid}: find the id with pgrep, or use --comm", "pid")


def _require_cgroups(filters: Filters) -> None:
    for name in _BY_CGROUP:
        if (values := getattr(filters, name)) and not cgroups.mounted():
            reason = f"{cgroups.NONE_MOUNTED}: {cgroups.MOUNT_ONE}"
            raise BadValue(f"cannot find {values[0]!r}, as {reason}", name)


def _tree_with(path: str, trees: list[Tree]) -> Tree:
    if tree := next((tree for tree in trees if tree.key_of(path)), None):
        return tree
    raise BadValue(
        f"there is no cgroup {path!r}: give a path as /proc/PID/cgroup shows it", "cgroup"
    )


def _container_test(wanted: tuple[str, ...], known: CgroupNames) -> Test:
    """A word is the start of an id only if no container has it as its name, and one has such an
    id now. An id never comes back, but a name may be yet to start."""
    paths = {path for _, _, path in known.walk() if known.is_container(path)}
    names = {known.at(path).container_name for path in paths}
    ids = {each for path in paths for each in container_ids(path)}
    starts = {w for w in wanted if w not in names and any(i.startswith(w.lower()) for i in ids)}
    for word in set(wanted) - starts - names:
        if len(word) >= _SHORT_ID and not word.lower().strip("0123456789abcdef"):
            raise BadValue(
                f"no running container has the id {word!r}: see `docker ps`", "container"
            )
    return ContainerIn(wanted, only_names=set(wanted) - starts)


class Selection:
    def __init__(self, filters: Filters, known: CgroupNames) -> None:
        """Looks up what the filters name. That takes no privilege, so bad values show first."""
        self._filters, self._cgroups = filters, known
        self._pids = [_process_of(pid) for pid in filters.pid]
        _require_cgroups(filters)
        self._roots = [(_tree_with(path, known.trees), path) for path in filters.cgroup]
        self._name_tests: dict[str, Test] = {}
        if filters.container:
            self._name_tests["container"] = _container_test(filters.container, known)
        if filters.pod:
            self._name_tests["pod"] = pod_in(filters.pod)
        if filters.unit:
            self._name_tests["unit"] = unit_in(filters.unit)
        #: The containers that --container or --pod covers, with the bits of those filters.
        self._containers: dict[tuple[Tree, str], int] = {}
        self._plain_owner_tests = filters.but(**dict.fromkeys(_FOLLOWED, ())).tests("owner")
        #: Whether a filter says whose events to show, so that those of nobody are not.
        self.chooses_owners = bool(filters.but(exclude_comm=()).tests("owner"))
        #: For events that are made outside the kernel. Their namespace is for wants_netns().
        self.address_tests = filters.but(netns=()).tests("address")
        #: The programs let a new cgroup's events through until it is judged, so Python tests them
        #: again. An event of nobody has passed by its namespace, which is certain.
        self.second_tests: list[Test] = [self._has_wanted_names] if self._name_tests else []
        self._maps: Mapping[str, Map] = {}

    def bind(self, types: Btf, maps: Mapping[str, Map], owners: Owners) -> None:
        self._maps, self._owners = maps, owners
        self._numbers = {name.lower(): number for name, number in types.enum("filter").items()}
        owners.confirm = self._confirm
        if self._name_tests:
            self._cgroups.on_new.append(self._judge_new)
            self._cgroups.on_rename.append(self._judge_again)

    def settings(self, types: Btf) -> dict[str, int]:
        """The members of struct settings that say which events are wanted."""
        filters, kinds = self._filters, types.enum("kind")
        return {
            "kinds": sum(1 << kinds[kind.upper()] for kind in filters.events),
            "filters": sum(1 << n for name, n in self._numbers.items() if getattr(filters, name)),
            "slow_ns": filters.slow_ns or 0,
            "only_failed": filters.failed,
            "only_problems": filters.problems or bool(filters.cause),
            "ip_version": filters.ip_version or 0,
        }

    def write(self, lives: NetnsLives) -> None:
        """Call it with the owner hooks attached, so that no fork or new cgroup is missed."""
        self._lives = lives
        self._write_values()
        self._list_namespaces()
        self._follow_processes()
        for tree, root in self._roots:
            self._mark("path_matches", os.fsencode(tree.to_host(root))[:511], "cgroup")
            for key, _ in tree.walk(root):
                self._mark("cgroup_matches", key, "cgroup")
        for tree, key, path in self._cgroups.walk() if self._name_tests else ():
            if not self._judge(tree, key, path):
                capacity, name = self._maps["cgroup_matches"].capacity, next(iter(self._name_tests))
                raise BadValue(f"that is over {capacity} cgroups: name fewer", name)
        self.list_container_namespaces()

    def list_container_namespaces(self) -> None:
        """A container that restarts has a new one."""
        for (tree, path), filters in list(self._containers.items()):
            if found := containers.netns_of(tree, path):
                netns, pid = found
                self._lives.list_by_path(filters, netns, Path(f"/proc/{pid}/ns/net"))
            elif not tree.key_of(path):
                del self._containers[tree, path]

    def wants_netns(self, netns: int) -> bool:
        """Whether --netns lets through the namespace that has this number now."""
        return not self._filters.netns or self._lives.listed(self._numbers["netns"], netns)

    def wants(self, owner: Any) -> bool:
        """Judges a struct owner as process_matches in bpf/owners.h does."""
        named = self._owners.named[bytes(owner)]
        needed, matches = self._bits(n for n in _BY_CGROUP if getattr(self._filters, n)), 0
        for tree in self._cgroups.trees if needed else ():
            matches |= self._maps["cgroup_matches"].get(tree.key_in(owner.cgroup)) or 0
        return (
            (not self._filters.pid or self._maps["followed"].get(named.pid or 0) is not None)
            and all(test(make(Event, **named._asdict())) for test in self._plain_owner_tests)
            and matches & needed == needed
        )

    def _bits(self, names: Iterable[str]) -> int:
        return sum(1 << self._numbers[name] for name in names)

    def _has_wanted_names(self, event: Event) -> bool:
        return event.comm is None or all(test(event) for test in self._name_tests.values())

    def _confirm(self, owner: Owner) -> bool:
        if owner.comm is None:
            return not self.chooses_owners
        return not self._name_tests or self._has_wanted_names(make(Event, **owner._asdict()))

    def _judge(self, tree: Tree, key: int, path: str) -> bool:
        """Tells the programs which filters on names a cgroup meets. False if the map is full."""
        cgroup, table = self._cgroups.at(path), self._maps["cgroup_matches"]
        event = make(Event, comm="", **cgroup._asdict())
        passed = {name for name, test in self._name_tests.items() if test(event)}
        self._containers.pop((tree, path), None)
        if cgroup.container and (filters := self._bits(passed - {"unit"})):
            self._containers[tree, path] = filters
        if matches := (table.get(key) or 0) & ~self._bits(self._name_tests) | self._bits(passed):
            return table.store(key, matches)
        table.delete(key)
        return True

    def _judge_new(self, tree: Tree, key: int, path: str) -> None:
        """One that has gone is no longer in the map, and must not be put back."""
        if self._maps["cgroup_matches"].get(key):
            self._judge(tree, key, path)

    def _judge_again(self, path: str) -> None:
        for tree in self._cgroups.trees:
            if key := tree.key_of(path):
                self._judge(tree, key, path)

    def _list_namespaces(self) -> None:
        number = self._numbers["netns"]
        paths = Namespaces().paths if self._filters.netns else {}
        for netns in self._filters.netns:
            if netns in paths:
                self._lives.list_by_path(1 << number, netns, paths[netns])
            if not (self.wants_netns(netns) or self._lives.list_by_number(number, netns)):
                raise BadValue("that is too many namespaces: name fewer", "netns")

    def _list(self, name: str, value: bytes, free_bits: int = 0, ip_version: int = 0) -> None:
        table = self._maps["filter_values"]
        key = table.key(32 + 8 * len(value) - free_bits, self._numbers[name], ip_version)
        key.value = type(key.value).from_buffer_copy(value.ljust(16, b"\0"))
        if not table.store(key, 1):
            raise BadValue(f"the filters have over {table.capacity} values: use ranges", name)

    def _mark(self, map_name: str, key: int | bytes, name: str) -> None:
        table = self._maps[map_name]
        if not table.store(key, (table.get(key) or 0) | 1 << self._numbers[name]):
            raise BadValue(f"that is over {table.capacity} cgroups: name fewer", name)

    def _write_values(self) -> None:
        """Of every member of enum filter. A value's type says how the programs look it up."""
        ports = bytearray(1 << 16)
        for name, number in self._numbers.items():
            for value in () if name in _FOLLOWED else getattr(self._filters, name):
                match value:
                    case range():
                        for port in value:
                            ports[port] |= 1 << number - self._numbers["port"]
                    case int():
                        self._list(name, value.to_bytes(4, "big"))
                    case bytes():
                        self._list(name, value.ljust(16, b"\0"))
                    case network:
                        address = (IPV4_MAPPED + network.network_address.packed)[-16:]
                        free_bits = network.max_prefixlen - network.prefixlen
                        self._list(name, address, free_bits, network.version)
        self._maps["port_filters"].store(0, bytes(ports))

    def _follow_processes(self) -> None:
        known: set[int] = set()
        fresh = set(self._pids)
        # A descendant may fork before it is followed, so look until nothing is new.
        while fresh:
            for pid in fresh:
                if not self._maps["followed"].store(pid, int(self._filters.children)):
                    raise BadValue("that is too many processes: select them by --cgroup", "pid")
            known |= fresh
            fresh = set()
            for process in processes.oldest_first() if self._filters.children else ():
                if process.pid not in known and (
                    process.parent in known or process.parent in fresh
                ):
                    fresh.add(process.pid)
