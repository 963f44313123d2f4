"""Writes the filters into the maps that bpf/filters.h and bpf/owners.h read."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cmtrace.errors import BadValue
from cmtrace.events import Event, make
from cmtrace.host import cgroups, containers, processes
from cmtrace.host.namespaces import Namespaces
from cmtrace.loader.btf import Btf
from cmtrace.loader.maps import Map
from cmtrace.model.addresses import IPV4_MAPPED
from cmtrace.model.containers import container_ids
from cmtrace.model.filters import Filters
from cmtrace.session.netns_lives import NetnsLives
from cmtrace.session.owners import Owners

#: These name things that come and go, so they have maps of their own.
_FOLLOWED = ("pid", "cgroup", "container", "netns")


def _process_of(pid: int) -> int:
    if group := processes.status_number(pid, "Tgid"):
        return group
    raise BadValue(f"there is no process {pid}: find the id with pgrep, or use --comm", "pid")


def _require_cgroup2(value: str, option: str) -> None:
    if not cgroups.mount_point():
        raise BadValue(f"cannot find {value!r}, as {cgroups.ONLY_V1}: {cgroups.MOUNT_V2}", option)


def _cgroup_root(path: str) -> str:
    _require_cgroup2(path, "cgroup")
    if cgroups.id_of(path) is None:
        raise BadValue(
            f"there is no cgroup {path!r}: give a cgroup2 path as /proc/PID/cgroup shows it",
            "cgroup",
        )
    return path


def _container_roots(prefix: str) -> list[str]:
    _require_cgroup2(prefix, "container")
    paths = (path for _, path in cgroups.walk())
    roots = [
        path
        for path in paths
        if any(name.startswith(prefix) for name in container_ids(path[path.rindex("/") :]))
    ]
    if not roots:
        raise BadValue(f"no running container has the id {prefix!r}: see `docker ps`", "container")
    return roots


class Selection:
    def __init__(self, filters: Filters) -> None:
        """Looks up what the filters name. That takes no privilege, so bad values show first."""
        self._filters = filters
        self._pids = [_process_of(pid) for pid in filters.pid]
        self._roots = {
            "cgroup": [_cgroup_root(path) for path in filters.cgroup],
            "container": [root for name in filters.container for root in _container_roots(name)],
        }
        self._plain_owner_tests = filters.but(**dict.fromkeys(_FOLLOWED, ())).tests("owner")
        #: For events that are made outside the kernel. Their namespace is for wants_netns().
        self.address_tests = filters.but(netns=()).tests("address")
        self._maps: Mapping[str, Map] = {}

    def bind(self, types: Btf, maps: Mapping[str, Map], owners: Owners) -> None:
        self._maps, self._owners = maps, owners
        self._numbers = {name.lower(): number for name, number in types.enum("filter").items()}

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

    def write(self, paths: cgroups.Paths, lives: NetnsLives) -> None:
        """Call it with the owner hooks attached, so that no fork or new cgroup is missed."""
        self._lives = lives
        self._write_values()
        self._list_namespaces()
        self._follow_processes()
        for name, roots in self._roots.items():
            for root in roots:
                self._mark("path_matches", os.fsencode(paths.to_host(root))[:511], name)
                for number, _ in cgroups.walk(root):
                    self._mark("cgroup_matches", number, name)
        self.list_container_namespaces()

    def list_container_namespaces(self) -> None:
        """A container that restarts has a new one."""
        if not (self._maps and self._roots["container"]):
            return
        paths = [path for root in self._roots["container"] for _, path in cgroups.walk(root)]
        for netns, ((_, pid), *_) in containers.members_by_netns(paths).items():
            self._lives.list_by_path(self._numbers["container"], netns, Path(f"/proc/{pid}/ns/net"))

    def wants_netns(self, netns: int) -> bool:
        """Whether --netns lets through the namespace that has this number now."""
        return not self._filters.netns or self._lives.listed(self._numbers["netns"], netns)

    def wants(self, owner: Any) -> bool:
        """Judges a struct owner as process_matches in bpf/owners.h does."""
        named = self._owners.named[bytes(owner)]
        needed = sum(1 << self._numbers[name] for name, roots in self._roots.items() if roots)
        return (
            (not self._filters.pid or self._maps["followed"].get(named.pid or 0) is not None)
            and all(test(make(Event, **named._asdict())) for test in self._plain_owner_tests)
            and (
                not needed
                or (self._maps["cgroup_matches"].get(owner.cgroup) or 0) & needed == needed
            )
        )

    def _list_namespaces(self) -> None:
        number = self._numbers["netns"]
        paths = Namespaces().paths if self._filters.netns else {}
        for netns in self._filters.netns:
            if netns in paths:
                self._lives.list_by_path(number, netns, paths[netns])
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
