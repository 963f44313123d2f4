"""Traces RDMA: finds what this host lets it see, and turns the ring's sightings into events."""

import time
from pathlib import Path

from cmtrace.batch import Batch
from cmtrace.errors import Unavailable
from cmtrace.kernel.btf import KERNEL_BTF, KernelBtf
from cmtrace.kernel.objects import open_object
from cmtrace.kernel.probes import Probes
from cmtrace.kernel.ring import Ring
from cmtrace.kernel.session import Session
from cmtrace.rdma import hooks
from cmtrace.rdma.follower import Follower
from cmtrace.rdma.host import LiveHost
from cmtrace.rdma.reporter import Reporter
from cmtrace.rdma.sightings import Reader

_MODULES = Path("/sys/module")
#: A private struct of each module, by which to tell that it is built into the kernel.
_PRIVATE_STRUCTS = {"ib_cm": "cm_id_private", "rdma_cm": "rdma_id_private"}

_NO_FUNCTIONS = (
    "without function hooks, RDMA listens and calls that fail at once go unseen, and "
    "listener_mismatch shows as rejected"
)
_NO_IDS = "with BCC, RDMA shows what its messages tell: no owners, listens, resends or iWARP"
_NO_RDMA_CM = "rdma_cm is not loaded: if it is loaded later, its connections will have no owners"


def _reach(session: Session) -> hooks.Reach:
    kernel = KernelBtf()
    built_in = {name for name, struct in _PRIVATE_STRUCTS.items() if kernel.mentions(struct)}
    modules = {name for name in _PRIVATE_STRUCTS if (_MODULES / name).exists()} - built_in
    loaded = built_in | modules
    if "ib_cm" not in loaded:
        raise Unavailable(
            "the RDMA connection manager is not loaded",
            "run `modprobe rdma_cm`, or `modprobe rdma_ucm` for programs that use librdmacm",
        )
    if session.engine.name == "BCC":
        return hooks.Reach(mad_layer=False, ids=False, rdma_cm="rdma_cm" in loaded)
    if bare := sorted(name for name in modules if not KERNEL_BTF.with_name(name).exists()):
        raise Unavailable(f"the module {bare[0]} has no BTF", "use --engine bcc")
    return hooks.Reach(mad_layer=True, ids="rdma_cm" in loaded, rdma_cm="rdma_cm" in loaded)


def _choices(asked: str, reach: hooks.Reach) -> list[str]:
    if asked in hooks.FUNCTION_HOOKS:
        return [asked]
    if reach.mad_layer:
        return [*hooks.FUNCTION_HOOKS, "tracepoint"] if asked == "auto" else ["tracepoint"]
    if asked == "auto":
        return ["kprobe"]
    raise Unavailable("the BCC engine traces RDMA only through kprobes", "use --hooks kprobe")


class RdmaTracer:
    name = "RDMA"

    def __init__(self, session: Session) -> None:
        self._session = session
        self._reach = reach = _reach(session)
        self._object = open_object("rdma")
        self.probes = session.first_that_works(_choices(session.options.hooks, reach), self._load)
        self.notes = self._notes()

        self._host = LiveHost(session.owners)
        struct_owner = self._object.types.struct("owner")
        self._reporter = Reporter(session, self._host, struct_owner, holds=reach.ids)
        self._follower = Follower(
            self._host,
            self._reporter.emit,
            session.options.max_connections,
            sees_ids=reach.ids,
            sees_mad_layer=reach.mad_layer,
        )
        self._reader = Reader(self._object.types)
        self.ring = Ring(session.maps["rdma_ring"], self._reader.record_bytes)

    def read(self, batch: Batch) -> None:
        known_until_ns = time.monotonic_ns()
        for seen in self._reader.read(self.ring.read(), self.ring.stride):
            self._follower.follow(seen)
            known_until_ns = seen.time_ns
        batch.events += self._reporter.take(known_until_ns if self._session.state.enabled else None)

    def release(self) -> None:
        """Nothing waits in the kernel, and read() holds nothing back once the trace is off."""

    def sweep(self, batch: Batch, enabled: bool) -> None:
        ends = self._follower.ends
        ends.expire(time.monotonic_ns())
        if ends.evicted:
            self._session.state.untracked += ends.evicted
            ends.evicted = 0
        self._host.refresh()

    def close(self) -> None:
        self.ring.close()

    def _load(self, choice: str) -> Probes:
        options, kinds = self._session.options, self._session.filters.events
        if options.phases and (choice == "tracepoint" or not self._reach.mad_layer):
            raise Unavailable(
                "RDMA's phases need function hooks and the modules' BTF",
                "use --engine libbpf with --hooks fentry or kprobe, or leave out --phases",
            )
        self.hooks = choice
        phases = options.phases is not False and "connect" in kinds
        chosen = hooks.choose(choice, self._reach, kinds, phases)
        return self._session.load(self._object, chosen, {"rdma_ring": options.buffer_size})

    def _notes(self) -> list[str]:
        notes = [_NO_FUNCTIONS] if self.hooks == "tracepoint" else []
        if not self._reach.ids:
            notes.append(_NO_RDMA_CM if self._reach.mad_layer else _NO_IDS)
        missing = {hook.without: error for hook, error in self.probes.skipped.items()}
        return notes + [
            f"{error.reason}, so these go unseen: {without}" for without, error in missing.items()
        ]
