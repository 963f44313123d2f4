"""Traces RDMA: finds what this host lets it see, and turns the ring's hook records into events."""

from cmtrace.errors import Unavailable
from cmtrace.host import modules, privileges
from cmtrace.host.blind_spots import BlindSpot
from cmtrace.host.clock import kernel_ns
from cmtrace.loader.btf import KERNEL_BTF
from cmtrace.loader.objects import open_object
from cmtrace.loader.probes import Probes
from cmtrace.loader.ring import Ring
from cmtrace.model.batch import Batch
from cmtrace.rdma import hooks
from cmtrace.rdma.decode import RdmaDecoder
from cmtrace.rdma.follower import Follower
from cmtrace.rdma.host import LiveHost
from cmtrace.rdma.modules import MODULES, built_in
from cmtrace.rdma.reporter import Reporter
from cmtrace.session.session import Plan, Session
from cmtrace.session.tracer import ProbeTracer

_NO_FUNCTIONS = (
    "without function hooks, RDMA listens and calls that fail at once go unseen, and "
    "listener_mismatch shows as rejected"
)
_NO_SYMBOLS = BlindSpot(
    "kallsyms", "it lacks CAP_SYSLOG", privileges.ADDS["CAP_SYSLOG"], "grant it, or run as root"
)
_NO_IDS = "with BCC, RDMA shows what its messages tell: no owners, listens, resends or iWARP"


def _reach(session: Session) -> hooks.Reach:
    engine = session.engine.name
    in_kernel = {name for name in MODULES if built_in(session, name)}
    as_modules = {name for name in MODULES if modules.instance(name)} - in_kernel
    loaded = in_kernel | as_modules
    if "ib_cm" not in loaded:
        raise Unavailable(
            "the RDMA connection manager is not loaded",
            "run `modprobe rdma_cm`, or `modprobe rdma_ucm` for programs that use librdmacm",
        )
    if engine == "BCC":
        return hooks.Reach(mad_layer=False, ids=False, rdma_cm="rdma_cm" in loaded)
    if bare := sorted(name for name in as_modules if not KERNEL_BTF.with_name(name).exists()):
        raise Unavailable(f"the module {bare[0]} has no BTF", "use --engine bcc")
    if as_modules and "CAP_SYS_ADMIN" not in privileges.held():
        raise Unavailable("a module's BTF is closed to us", "grant CAP_SYS_ADMIN, or run as root")
    return hooks.Reach(mad_layer=True, ids="rdma_cm" in loaded, rdma_cm="rdma_cm" in loaded)


def plan(session: Session, choice: str, reach: hooks.Reach | None = None) -> Plan:
    options, kinds, reach = session.options, session.filters.events, reach or _reach(session)
    if options.phases and (choice == "tracepoint" or not reach.mad_layer):
        raise Unavailable(
            "RDMA's phases need function hooks and the modules' BTF",
            "use --engine libbpf with --hooks fentry or kprobe, or leave out --phases",
        )
    chosen = hooks.choose(choice, reach, kinds, options.phases is not False and "connect" in kinds)
    return Plan(open_object("rdma"), chosen, {"rdma_ring": options.buffer_size}, {})


def _choices(asked: str, reach: hooks.Reach) -> list[str]:
    if asked in hooks.FUNCTION_HOOKS:
        return [asked]
    if reach.mad_layer:
        return [*hooks.FUNCTION_HOOKS, "tracepoint"] if asked == "auto" else ["tracepoint"]
    if asked == "auto":
        return ["kprobe"]
    raise Unavailable("the BCC engine traces RDMA only through kprobes", "use --hooks kprobe")


class RdmaTracer(ProbeTracer):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._reach = reach = _reach(session)
        self.probes = session.first_that_works(_choices(session.options.hooks, reach), self._load)
        self.notes = [_NO_FUNCTIONS] if self.hooks == "tracepoint" else []
        self.notes += [] if reach.mad_layer else [_NO_IDS]

        self._host = LiveHost(session.owners)
        self._reporter = Reporter(session, self._host, holds=reach.ids)
        self._follower = Follower(
            self._host,
            self._reporter.emit,
            session.options.max_connections,
            sees_ids=reach.ids,
            sees_mad_layer=reach.mad_layer,
        )
        self._decoder = RdmaDecoder(open_object("rdma").types, session.kernel_types)
        self.ring = Ring(session.maps["rdma_ring"])

    def blind_spots(self) -> list[BlindSpot]:
        return self.probes.blind_spots() + [_NO_SYMBOLS] * ("CAP_SYSLOG" not in privileges.held())

    def hook_module(self, name: str) -> None:
        reach = _reach(self._session)
        self.probes.hook_module(name, plan(self._session, self.hooks, reach).hooks)
        self._decoder.learn_enums(self._session.kernel_types)
        if name == "rdma_cm" and reach.ids:
            self._follower.wire.sees_ids = self._reporter.holds = True

    def read(self, batch: Batch) -> None:
        known_until_ns = kernel_ns()
        for record in self._decoder.read(self.ring.read()):
            self._follower.follow(record)
            known_until_ns = record.time_ns
        batch.events += self._reporter.take(known_until_ns if self._session.state.enabled else None)

    def sweep(self, batch: Batch, enabled: bool) -> None:
        ends = self._follower.ends
        ends.expire(kernel_ns())
        if ends.evicted:
            self._session.refuse("connections", ends.evicted)
            ends.evicted = 0
        self._host.refresh()

    def _load(self, choice: str) -> Probes:
        self.hooks = choice
        return self._session.load(plan(self._session, choice, self._reach))
