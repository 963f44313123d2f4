"""What the protocols of one live trace share: the engine, the maps, the filters and the switch."""

import errno
import mmap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from cmtrace.errors import Unavailable
from cmtrace.events import KINDS
from cmtrace.filters import Filters
from cmtrace.kernel import maps, privileges
from cmtrace.kernel.btf import KERNEL_BTF, KernelBtf, MapDefinition
from cmtrace.kernel.hooks import Hook
from cmtrace.kernel.libbpf import Libbpf
from cmtrace.kernel.maps import Map
from cmtrace.kernel.names import Clock, Owners
from cmtrace.kernel.objects import BpfObject, Engine
from cmtrace.kernel.probes import Probes
from cmtrace.kernel.selection import Selection
from cmtrace.kernel.syscalls import wait_for_running_programs
from cmtrace.options import Options

T = TypeVar("T")
_INITIAL_PID_NAMESPACE = 0xEFFFFFFC


def _open_engine(name: str) -> Engine:
    if name == "libbpf" or (name == "auto" and KERNEL_BTF.exists()):
        return Libbpf()
    from cmtrace.kernel.bcc import Bcc

    return Bcc()


def owner_hooks(follow_pids: bool) -> list[Hook]:
    without = "the names of short-lived cgroups"
    hooks = [Hook("tracepoint", name, without) for name in ("cgroup_mkdir", "cgroup_rmdir")]
    if follow_pids:
        hooks += [Hook("tracepoint", f"sched_process_{name}") for name in ("exit", "fork")]
    return hooks


class Session:
    #: The struct session of bpf/session.h, in place. This and `owners` come with the first load.
    state: Any
    owners: Owners

    def __init__(self, filters: Filters, options: Options) -> None:
        self.filters, self.options = filters, options
        self.selection = Selection(filters)
        privileges.require()
        self.engine = _open_engine(options.engine)
        self.clock = Clock()
        self.maps: dict[str, Map] = {}
        self.probes: list[Probes] = []
        #: Why each choice of --hooks that was tried did not work.
        self.refused: dict[str, Unavailable] = {}
        self._state_memory: mmap.mmap | None = None

        kernel_types = KernelBtf()
        self.drop_reasons = kernel_types.enum("skb_drop_reason")
        # Before Linux had this allocator, a tracing program could use only memory set aside.
        self._allocates_on_demand = kernel_types.mentions("bpf_mem_alloc")

    def first_that_works(self, choices: Sequence[str], attempt: Callable[[str], T]) -> T:
        """Tries each choice of --hooks for real, and raises the last one's error."""
        for choice in choices:
            try:
                if choice not in self.refused:
                    self.engine.require(choice)
                    return attempt(choice)
            except Unavailable as error:
                self.refused[choice] = error
        raise self.refused[choices[-1]]

    def load(
        self, source: BpfObject, hooks: Sequence[Hook], sizes: Mapping[str, int], **settings: int
    ) -> Probes:
        """Attaches the hooks in order. `sizes` overrides maps' capacities; `settings` holds the
        members of struct settings that only the protocol knows."""
        first = not self.probes
        shared = owner_hooks(bool(self.filters.pid)) if first else []
        sizes = self._shared_sizes() | dict(sizes)
        used = {
            name: self._make_map(
                name, definition._replace(entries=sizes.get(name, definition.entries))
            )
            for name, definition in source.types.maps().items()
        }
        if not self._state_memory:
            self.state, self._state_memory = self.maps["session"].shared_value()
            self.owners = Owners(source.types.struct("owner"), self.maps)

        constants = source.types.struct("settings")(**self._settings(source) | settings)
        probes = Probes(self.engine.load(source, [*shared, *hooks], used, bytes(constants)))
        try:
            probes.attach(shared)
            if first:
                self.selection.write()
            probes.attach(hooks)
        except BaseException:
            probes.close()
            raise
        self.probes.append(probes)
        return probes

    def turn_epoch(self) -> int:
        """Has the programs write other entries of their tables. Gives the epoch that ended."""
        ended: int = self.state.epoch
        self.state.epoch = ended + 1
        wait_for_running_programs()
        return ended

    def missed_runs(self) -> int:
        """How often the kernel skipped a program, at least. It counts only some skips, and only
        some leave a gap in a socket's states; one that does both must not count twice."""
        figures = [item for probes in self.probes for item in probes.runs().items()]
        skipped = sum(runs.missed for hook, runs in figures if not hook.stand_in)
        return max(skipped - int(self.state.rescued), int(self.state.gaps))

    def close(self) -> None:
        for probes in self.probes:
            probes.close()
        if self._state_memory:
            self.state = type(self.state).from_buffer_copy(self.state)
            self._state_memory.close()
            self._state_memory = None
        while self.maps:
            self.maps.popitem()[1].close()

    def _shared_sizes(self) -> dict[str, int]:
        needed = {
            "followed": self.filters.pid,
            "cgroup_matches": self.filters.cgroup or self.filters.container,
            "lineages": self.options.ancestors,
        }
        return {name: 1 for name, need in needed.items() if not need}

    def _make_map(self, name: str, definition: MapDefinition) -> Map:
        if name in self.maps:
            return self.maps[name]
        flags = maps.MMAPABLE if name == "session" else 0
        if definition.map_type == maps.LPM_TRIE or (
            definition.map_type == maps.HASH and self._allocates_on_demand
        ):
            flags = maps.NO_PREALLOC
        try:
            self.maps[name] = Map(name, definition, flags)
        except OSError as error:
            reason = f"cannot make the BPF map {name} ({error.strerror})"
            if error.errno in (errno.ENOMEM, errno.E2BIG):
                raise Unavailable(reason, "lower --buffer-size or --max-connections") from None
            if error.errno == errno.EINVAL:
                raise Unavailable(reason, "use Linux 5.12 or later") from None
            raise Unavailable("needs root", f"{reason}; a container must be privileged") from None
        return self.maps[name]

    def _settings(self, source: BpfObject) -> dict[str, int]:
        filters = self.filters
        pid_namespace = Path("/proc/self/ns/pid").stat().st_ino
        return {
            "kinds": sum(1 << KINDS.index(kind) for kind in filters.events),
            "filters": self.selection.bind(source.types, self.maps),
            "slow_ns": filters.slow_ns or 0,
            "pid_namespace": 0 if pid_namespace == _INITIAL_PID_NAMESPACE else pid_namespace,
            "only_failed": filters.failed,
            "only_problems": filters.problems or bool(filters.cause),
            "ip_version": filters.ip_version or 0,
            "ancestors": self.options.ancestors,
        }
