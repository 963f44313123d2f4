"""What the protocols of one live trace share: the engine, the maps, the filters and the switch."""

import errno
import mmap
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from cmtrace.errors import ProbeBug, Unavailable, descriptor_shortage
from cmtrace.host import cgroups, privileges
from cmtrace.host.syscalls import MACHINE
from cmtrace.loader import maps, verifier
from cmtrace.loader.bpf import wait_for_running_programs
from cmtrace.loader.btf import Btf, Kind, MapDefinition, filled
from cmtrace.loader.hooks import Hook
from cmtrace.loader.kernel_types import KernelTypes
from cmtrace.loader.libbpf import Libbpf
from cmtrace.loader.maps import Map
from cmtrace.loader.objects import BpfObject, Engine
from cmtrace.loader.probes import Probes
from cmtrace.model.filters import Filters
from cmtrace.model.options import Options
from cmtrace.session import cgroup_names
from cmtrace.session.clock import Clock
from cmtrace.session.lineages import Lineages
from cmtrace.session.netns_lives import LIST_NETNS, NetnsLives
from cmtrace.session.netns_names import NetnsNames
from cmtrace.session.owners import Owners
from cmtrace.session.selection import Selection
lazy from cmtrace.loader.bcc import Bcc

CGROUP_NAME = Hook("request", "cgroup_name")
_INITIAL_PID_NAMESPACE = 0xEFFFFFFC
_POSSIBLE_CPUS = Path("/sys/devices/system/cpu/possible")
#: Each CPU keeps this many of an LRU map's free entries for itself.
_LRU_SPARE_PER_CPU = 128
#: Where a map takes all its memory at the start, the large ones have this share of their room.
_PREALLOCATED_ONE_IN = 4
_FORBIDDEN = "seccomp or a security module forbids it, so a container must be privileged"
#: What a trace reads of struct session even if it loads no program.
_POLLED_STATE = ("enabled", "lost", "lost_evidence", "rescued", "gaps")


class Plan(NamedTuple):
    """What a protocol loads, for one choice of --hooks."""

    source: BpfObject
    #: In the order of attaching.
    hooks: Sequence[Hook]
    #: Overrides maps' capacities.
    sizes: Mapping[str, int]
    #: The protocol's own member of struct settings, if it has one.
    settings: Mapping[str, Any]
    #: The arrays that it maps into its memory.
    mapped: tuple[str, ...] = ()


def _possible_cpus() -> int:
    return int(re.findall(r"\d+", _POSSIBLE_CPUS.read_text())[-1]) + 1


def _open_engine(name: str, types: KernelTypes, tell: Callable[[str], None]) -> Engine:
    if name != "auto":
        return Bcc(tell) if name == "bcc" else Libbpf(types.number)
    try:
        return Libbpf(types.number)
    except Unavailable as no_libbpf:
        try:
            engine = Bcc(tell)
        except Unavailable as no_bcc:
            remedy = f"{no_libbpf.remedy}; or for BCC, {no_bcc.remedy}"
            raise Unavailable(no_libbpf.reason, remedy) from None
        tell(f"using BCC, as libbpf is unavailable ({no_libbpf.reason})")
        return engine


def owner_hooks(follow_forks: bool) -> list[Hook]:
    without = "the names of short-lived cgroups"
    hooks = [Hook("tracepoint", name, without) for name in ("cgroup_mkdir", "cgroup_rmdir")]
    if follow_forks:
        hooks += [Hook("tracepoint", f"sched_process_{name}") for name in ("exit", "fork")]
    return hooks + [LIST_NETNS] + [CGROUP_NAME] * cgroups.in_private_namespace()


class Session:
    #: These exist once programs have been loaded.
    owners: Owners
    netns_lives: NetnsLives
    netns_names: NetnsNames

    def __init__(
        self, filters: Filters, options: Options, tell: Callable[[str], None] = lambda _: None
    ) -> None:
        """`tell` is given what the user should hear at once, as they would wonder at the wait."""
        self.filters, self.options = filters, options
        self.cgroups = cgroup_names.CgroupNames()
        self.selection = Selection(filters, self.cgroups)
        self._tell = tell
        #: Why the hooks are not the usual ones.
        self.notes: list[str] = []
        #: The struct session of bpf/session.h, in place once programs are loaded.
        self.state: Any = SimpleNamespace(**dict.fromkeys(_POLLED_STATE, 0))
        self.kernel_types = KernelTypes()
        self.clock = Clock()
        self.maps: dict[str, Map] = {}
        self.probes: list[Probes] = []
        #: The choices of --hooks that no protocol can use.
        self._refused: dict[str, Unavailable] = {}
        self._state_memory: mmap.mmap | None = None
        self._lineages: Lineages | None = None
        self._shortages: dict[int, str] = {}
        self._refusals: Counter[str] = Counter()

    @cached_property
    def engine(self) -> Engine:
        """Raises Unavailable if no program can be loaded. A tracer that only polls never asks."""
        privileges.require()
        privileges.raise_memory_lock_limit()
        verifier.require_features()
        return _open_engine(self.options.engine, self.kernel_types, self._tell)

    @cached_property
    def _allocates_on_demand(self) -> bool:
        """Before Linux 6.1 had this allocator, a tracing program's maps had to be preallocated."""
        release = privileges.kernel_release()
        return release >= (6, 1) or self.kernel_types.has_struct("bpf_mem_alloc")

    @cached_property
    def plain_loads(self) -> bool:
        """Whether programs can read the kernel's memory without a helper: bpf/engine.h."""
        if self.engine.name != Libbpf.name or MACHINE != "x86_64":
            return False
        cast = self.kernel_types.number("bpf_rdonly_cast", Kind.FUNC)
        target = self.kernel_types.number("new_utsname", Kind.STRUCT)
        return cast > 0 and verifier.allows_plain_loads(cast, target)

    def room(self, usual: int) -> int:
        """The capacity, on this kernel, of a large map that is mostly empty."""
        return usual if self._allocates_on_demand else usual // _PREALLOCATED_ONE_IN

    def first_that_works[T](self, choices: Sequence[str], attempt: Callable[[str], T]) -> T:
        """Tries each choice of --hooks for real. If none works, a bug of ours is the error to
        raise, or else the last one's."""
        engine = self.engine
        errors: dict[str, Unavailable] = {}
        bugs: dict[str, ProbeBug] = {}
        for choice in choices:
            try:
                self._require(engine, choice)
                result = attempt(choice)
            except ProbeBug as error:
                bugs[choice] = error
            except Unavailable as error:
                if descriptor_shortage(error):  # lesser hooks might fit, and hide that
                    raise
                errors[choice] = error
            else:
                self.notes += [f"{name} hooks are not used: {bug}" for name, bug in bugs.items()]
                return result
        raise [*errors.values(), *bugs.values()][-1]

    def load(self, plan: Plan) -> Probes:
        """Loads the plan's programs, and attaches them."""
        first = not self.probes
        shared = self._owner_hooks() if first else []
        probes = self._prepare(plan)
        self.probes.append(probes)
        try:
            probes.load([*shared, *plan.hooks])
            probes.attach(shared)
            for tree in self.cgroups.trees if CGROUP_NAME in shared else ():
                tree.anchor(self._own_cgroup_on_host(probes, tree))
            if first:
                self.netns_lives = NetnsLives(self.maps["netns_lives"], probes)
                self.selection.write(self.netns_lives)
                if self._lineages:
                    self._lineages.seed()
            probes.attach(plan.hooks)
            if first:
                self.netns_names = NetnsNames(
                    self.netns_lives, self.cgroups, self.clock, self.filters.netns
                )
                self.netns_names.on_new_container = self.selection.list_container_namespaces
        except BaseException:
            self.unload(probes)
            raise
        return probes

    def unload(self, probes: Probes) -> None:
        self.probes.remove(probes)
        probes.close()

    def detach_for_good(self) -> None:
        """For a program that is about to exit, and would wait for each probe in turn."""
        for probes in self.probes:
            probes.detach_at_once()

    def verify(self, plan: Plan) -> None:
        """Has the verifier judge the plan's programs, and attaches none."""
        with closing(self._prepare(plan)) as probes:
            probes.load([*self._owner_hooks(), *plan.hooks])

    def follow_names(self) -> None:
        """Call it before the rings are read, and soon after a cgroup is made."""
        if self.probes:
            self.cgroups.follow()
            self.netns_names.follow()

    def turn_epoch(self) -> int:
        """Has the programs write other entries of their tables. Gives the epoch that ended."""
        ended: int = self.state.epoch
        self.state.epoch = ended + 1
        wait_for_running_programs()
        return ended

    def refuse(self, shortage: str, count: int = 1) -> None:
        """Counts entries of our own that a full map refused, as the programs count theirs."""
        self._refusals[shortage] += count

    def refusals(self) -> Counter[str]:
        """The entries that full maps have refused, by what there was no room for."""
        counts = {name.lower(): self.state.refusals[n] for n, name in self._shortages.items()}
        return Counter(counts) + self._refusals.copy()  # a scrape asks from another thread

    def netns_fields(self, netns: int | None) -> dict[str, object]:
        """For an event that is made outside the kernel."""
        life = self.netns_lives.life(netns) if netns and self.options.ancestors else 0
        return {"netns": netns, "netns_life": life}

    def counted_skips(self) -> int:
        """The runs that the kernel says it skipped, less those that a stand-in made up for."""
        runs = {hook: each for probes in self.probes for hook, each in probes.runs().items()}
        covered = {hook.target for hook in runs if hook.stand_in}
        missed = {hook: each.missed for hook, each in runs.items() if not hook.stand_in}
        rescuable = sum(count for hook, count in missed.items() if hook.target in covered)
        return sum(missed.values()) - min(rescuable, int(self.state.rescued))

    def missed_runs(self) -> int:
        """How often the kernel skipped a program, at least. It counts only some skips, and only
        some leave a gap in a socket's states; one that does both must not count twice."""
        return max(self.counted_skips(), int(self.state.gaps))

    def close(self) -> None:
        self.kernel_types.release()
        for probes in self.probes:
            probes.close()
        self.cgroups.close()
        if self._state_memory:
            self.state = type(self.state).from_buffer_copy(self.state)
            self._state_memory.close()
            self._state_memory = None
        while self.maps:
            self.maps.popitem()[1].close()

    def _owner_hooks(self) -> list[Hook]:
        filters, recording = self.filters, self.options.ancestors
        hooks = owner_hooks(bool(filters.pid or recording))
        return [hook for hook in hooks if filters.events or hook.kind == "request"]

    def _require(self, engine: Engine, choice: str) -> None:
        if choice in self._refused:
            raise self._refused[choice]
        try:
            engine.require(choice)
        except Unavailable as error:
            self._refused[choice] = error
            raise

    def _prepare(self, plan: Plan) -> Probes:
        engine = self.engine
        source, sizes = plan.source, self._shared_sizes(plan.source.types) | dict(plan.sizes)
        used = {
            name: self._make_map(
                name,
                definition._replace(entries=sizes.get(name, definition.entries)),
                name in ("session", *plan.mapped),
            )
            for name, definition in source.types.maps().items()
        }
        if not self._state_memory:
            polled = vars(self.state)
            self.state, self._state_memory = self.maps["session"].shared_value()
            for name, value in polled.items():
                setattr(self.state, name, value)
            self._shortages = source.types.names("shortage")
            if self.options.ancestors:
                self._lineages = Lineages(source.types, self.maps, self.refuse)
            self.cgroups.bind(self.maps["cgroup_paths"], self.maps["new_cgroups"])
            self.cgroups.on_new.append(
                lambda tree, _, path: self.netns_names.await_start(tree, path)
            )
            self.owners = Owners(source.types, self.cgroups, self._lineages)
            self.selection.bind(source.types, self.maps, self.owners)
        settings = self._settings(source.types) | dict(plan.settings)
        constants = filled(source.types.struct("settings"), settings)
        self.kernel_types.release()  # libbpf reads its own copy as it loads
        return Probes(lambda hooks: engine.load(source, hooks, used, bytes(constants)))

    def _own_cgroup_on_host(self, probes: Probes, tree: cgroups.Tree) -> str:
        names, path = self.maps["cgroup_paths"], b""
        probes.request(CGROUP_NAME, 0, bool(tree.hierarchy))
        while parent := self.state.answer:
            path = b"/" + bytes(names.get(0)).partition(b"\0")[0] + path
            probes.request(CGROUP_NAME, parent, 0)
        names.delete(0)
        return os.fsdecode(path) or "/"

    def _shared_sizes(self, types: Btf) -> dict[str, int]:
        needed = {
            "followed": self.filters.pid,
            "cgroup_matches": self.filters.cgroup or self.selection.second_tests,
            **dict.fromkeys(("lineages", "ended_lineages", "pid_lives"), self.options.ancestors),
        }
        unused = {name: 1 for name, need in needed.items() if not need}
        namespaces = self.room(types.maps()["netns_lives"].entries)
        return unused | {"new_cgroups": cgroup_names.RING_BYTES, "netns_lives": namespaces}

    def _make_map(self, name: str, definition: MapDefinition, mapped: bool) -> Map:
        if name in self.maps:
            return self.maps[name]
        flags = maps.MMAPABLE if mapped else 0
        if definition.map_type == maps.LPM_TRIE or (
            definition.map_type == maps.HASH and self._allocates_on_demand
        ):
            flags = maps.NO_PREALLOC
        if definition.map_type == maps.LRU_HASH:
            spare = _LRU_SPARE_PER_CPU * _possible_cpus()
            definition = definition._replace(entries=definition.entries + spare)
        try:
            self.maps[name] = Map(name, definition, flags)
        except OSError as error:
            reason = f"cannot make the BPF map {name} ({error.strerror})"
            if error.errno in (errno.ENOMEM, errno.E2BIG):
                raise Unavailable(reason, "lower --buffer-size or --max-connections") from None
            if error.errno == errno.EINVAL:
                raise Unavailable(reason, "use Linux 5.10 or later") from None
            if error.errno != errno.EPERM:
                raise Unavailable(reason, "run `cmtrace doctor`") from None
            raise Unavailable(reason, privileges.memory_lock_remedy() or _FORBIDDEN) from None
        return self.maps[name]

    def _settings(self, types: Btf) -> dict[str, Any]:
        pid_namespace = Path("/proc/self/ns/pid").stat().st_ino
        return self.selection.settings(types) | {
            "pid_namespace": 0 if pid_namespace == _INITIAL_PID_NAMESPACE else pid_namespace,
            "v1_hierarchy": cgroups.v1_hierarchy(),
            "cpus": _possible_cpus(),
            "ring_bytes": self.options.buffer_size,
            "ancestors": self.options.ancestors,
        }
