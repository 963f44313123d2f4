"""Writes the filters into the maps that bpf/filters.h and bpf/owners.h read."""

import itertools
import os
from collections.abc import Mapping
from typing import Any

from cmtrace import containers
from cmtrace.errors import BadValue
from cmtrace.filters import Filters
from cmtrace.kernel import cgroups, processes
from cmtrace.kernel.btf import Btf
from cmtrace.kernel.maps import Map
from cmtrace.kernel.names import IPV4_MAPPED

_PORT_FILTERS = ("port", "lport", "rport", "exclude_port")
_ADDRESS_FILTERS = ("addr", "laddr", "raddr")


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
        if any(
            name.startswith(prefix) for name in containers.container_ids(path[path.rindex("/") :])
        )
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

    def bind(self, types: Btf, maps: Mapping[str, Map]) -> int:
        """Gives the mask of the filters in use."""
        self._maps = maps
        self._numbers = {name[7:].lower(): n for name, n in types.enum("filter").items()}
        return sum(1 << n for name, n in self._numbers.items() if getattr(self._filters, name))

    def write(self, paths: cgroups.Paths) -> None:
        """Call it with the owner hooks attached, so that no fork or new cgroup is missed."""
        self._write_values()
        self._follow_processes()
        for name, roots in self._roots.items():
            for root in roots:
                self._mark("path_matches", os.fsencode(paths.to_host(root))[:511], name)
                for number, _ in cgroups.walk(root):
                    self._mark("cgroup_matches", number, name)
        self.list_container_namespaces()

    def list_container_namespaces(self) -> None:
        """A container that restarts has a new one. The host's own belongs to no container."""
        paths = [path for root in self._roots["container"] for _, path in cgroups.walk(root)]
        found = {processes.netns(pid) for path in paths for pid in cgroups.members(path)[:1]}
        for netns in found - {processes.netns(1), processes.netns("self")}:
            if netns:
                self._list("container", netns.to_bytes(4, "big"))

    def wants(self, owner: Any) -> bool:
        """Judges a struct owner as process_matches does."""
        filters = self._filters
        needed = sum(1 << self._numbers[name] for name, roots in self._roots.items() if roots)
        return (
            (not filters.pid or self._maps["followed"].get(owner.pid) is not None)
            and (not filters.uid or owner.uid in filters.uid)
            and (not filters.comm or bytes(owner.comm).rstrip(b"\0") in filters.comm)
            and (
                not needed
                or (self._maps["cgroup_matches"].get(owner.cgroup) or 0) & needed == needed
            )
        )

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
        filters = self._filters
        for comm in filters.comm:
            self._list("comm", comm.ljust(16, b"\0"))
        for name in ("uid", "netns"):
            for number in getattr(filters, name):
                self._list(name, number.to_bytes(4, "big"))
        table = bytearray(1 << 16)
        for name in _PORT_FILTERS:
            bit = 1 << self._numbers[name] - self._numbers["port"]
            for port in itertools.chain(*getattr(filters, name)):
                table[port] |= bit
        self._maps["port_filters"].store(0, bytes(table))
        for name in _ADDRESS_FILTERS:
            for network in getattr(filters, name):
                value = (IPV4_MAPPED + network.network_address.packed)[-16:]
                self._list(name, value, network.max_prefixlen - network.prefixlen, network.version)

    def _follow_processes(self) -> None:
        known: set[int] = set()
        fresh = set(self._pids)
        # A descendant may fork before it is followed, so look until nothing is new.
        while fresh:
            for pid in fresh:
                self._maps["followed"].store(pid, int(self._filters.children))
            known |= fresh
            fresh = set()
            for process in processes.oldest_first() if self._filters.children else ():
                if process.pid not in known and (
                    process.parent in known or process.parent in fresh
                ):
                    fresh.add(process.pid)
