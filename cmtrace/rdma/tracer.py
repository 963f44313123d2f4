"""Traces RDMA: finds what this host lets it see, and turns the ring's hook records into events."""

from cmtrace.errors import Unavailable
from cmtrace.events import NS_PER_S, Event, Stall
from cmtrace.host import modules, privileges, rdma_ports
from cmtrace.host.blind_spots import BlindSpot
from cmtrace.host.clock import kernel_ns
from cmtrace.loader.btf import KERNEL_BTF
from cmtrace.loader.objects import open_object
from cmtrace.loader.probes import Probes
from cmtrace.loader.ring import Ring
from cmtrace.model.batch import Batch
from cmtrace.model.options import USUAL_CONNECTIONS
from cmtrace.rdma import hooks
from cmtrace.rdma.decode import HookRecord, RdmaDecoder
from cmtrace.rdma.follower import Follower
from cmtrace.rdma.host import LiveHost
from cmtrace.rdma.modules import BRINGING, MODULES, USE_BCC, built_in
from cmtrace.rdma.preexisting import Listing
from cmtrace.rdma.reporter import Reporter
from cmtrace.session.session import Plan, Session
from cmtrace.session.tracer import ProbeTracer

_NO_FUNCTIONS = (
    "without function hooks, RDMA listens, queue pairs, outages and calls that fail at once go "
    "unseen, and listener_mismatch shows as rejected"
)
_NO_SYMBOLS = BlindSpot(
    "kallsyms", "it lacks CAP_SYSLOG", privileges.CM_USERS, "grant it, or run as root"
)
_NO_IDS = "with BCC, RDMA's CM shows what its messages tell: no owners, listens, resends or iWARP"
_NO_OWNERS = "so a command, or a filter on owners, matches none of its connections: use --port"
_LOADED_BY_COMMANDS = ("nvme_rdma", "rpcrdma")
_LOADED_LATE = "{} was loaded just now, and its first connections may be missed: try again"
#: As the trace ends, an attempt that has waited for less than this is a healthy one under way.
_PENDING_NS = NS_PER_S


def _reach(session: Session) -> hooks.Reach:
    engine = session.engine.name
    in_kernel = {name for name in MODULES if built_in(session, name)}
    as_modules = {name for name in MODULES if modules.instance(name)} - in_kernel
    loaded = in_kernel | as_modules
    if loaded.isdisjoint(BRINGING):
        raise Unavailable(
            "the RDMA connection manager is not loaded",
            "run `modprobe rdma_cm`, or `modprobe rdma_ucm` for programs that use librdmacm",
        )
    if engine == "BCC":
        return hooks.Reach(private=False, loaded=loaded)
    bare = {name for name in as_modules if not KERNEL_BTF.with_name(name).exists()}
    if needed := sorted(bare & {"ib_core", "ib_cm", "rdma_cm"}):
        raise Unavailable(f"the module {needed[0]} has no BTF", USE_BCC)
    if as_modules and "CAP_SYS_ADMIN" not in privileges.held():
        raise Unavailable("a module's BTF is closed to us", "grant CAP_SYS_ADMIN, or run as root")
    # A vendor may have replaced a consumer alone. No program reads a type of ib_uverbs.
    return hooks.Reach(private=True, loaded=loaded - (bare - {"ib_uverbs"}))


def plan(session: Session, choice: str, reach: hooks.Reach | None = None) -> Plan:
    options, kinds, reach = session.options, session.filters.events, reach or _reach(session)
    if options.phases and (choice == "tracepoint" or not reach.private):
        raise Unavailable(
            "RDMA's phases need function hooks and the modules' BTF",
            "use --engine libbpf with --hooks fentry or kprobe, or leave out --phases",
        )
    chosen = hooks.choose(choice, reach, kinds, options.phases is not False and "connect" in kinds)
    return Plan(open_object("rdma"), chosen, {"rdma_ring": options.buffer_size}, {})


def _choices(asked: str, reach: hooks.Reach) -> list[str]:
    if asked in hooks.FUNCTION_HOOKS:
        return [asked]
    if reach.private:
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
        if not reach.private:
            by_owner = session.filters.without("owner") != session.filters
            self.notes += [_NO_IDS, *[_NO_OWNERS] * by_owner]

        options = session.options
        self.host = LiveHost(session.owners)
        self.reporter = Reporter(session, holds=reach.ids)
        self.follower = Follower(
            self.host,
            self.reporter.emit,
            options.max_connections or USUAL_CONNECTIONS,
            options.stall_ns,
            sees_ids=reach.ids,
            sees_mad_layer=reach.private,
        )
        self._decoder = RdmaDecoder(open_object("rdma").types, session.kernel_types)
        self.ring = Ring(session.maps["rdma_ring"])
        self._lost = 0
        self._adopt_older()

    def blind_spots(self) -> list[BlindSpot]:
        return self.probes.blind_spots() + [_NO_SYMBOLS] * ("CAP_SYSLOG" not in privileges.held())

    def hook_module(self, name: str) -> None:
        reach = _reach(self._session)
        self.probes.hook_module(name, plan(self._session, self.hooks, reach).hooks)
        self._decoder.learn_enums(self._session.kernel_types)
        if self._session.filters.pid and name in _LOADED_BY_COMMANDS:
            self.notes.append(_LOADED_LATE.format(name))
        if name == "rdma_cm" and reach.ids:
            self.follower.wire.sees_ids = self.reporter.holds = True

    def read(self, batch: Batch) -> None:
        known_until_ns, state = self._follow_records(), self._session.state
        if state.enabled:
            self.follower.stalls.look(min(known_until_ns, state.until_ns or known_until_ns))
        due_ns = known_until_ns if state.enabled else None
        self.follower.outcomes.release(due_ns)
        self.reporter.take(batch, due_ns)

    def sweep(self, batch: Batch, enabled: bool) -> None:
        state, ends = self._session.state, self.follower.ends
        if enabled and not state.enabled:  # no later look will find what hangs now
            now_ns = self.catch_up()
            self.follower.stalls.look(min(now_ns, state.until_ns or now_ns), _PENDING_NS)
        ends.expire(kernel_ns())
        self._confirm_outages()
        if ends.evicted:
            self._session.refuse("connections", ends.evicted)
            ends.evicted = 0
        self.host.refresh()

    def pending_attempts(self) -> list[Event]:
        now_ns = min(kernel_ns(), self._session.state.until_ns or kernel_ns())
        drafts = self.follower.stalls.attempts(now_ns)
        return self.reporter.wanted(Stall, drafts)

    def catch_up(self) -> int:
        """Follows all that the ring holds. The next read() gives the events."""
        now_ns, position = kernel_ns(), self.ring.produced()
        while self.ring.consumed() < position:
            self._follow_records()
        return now_ns

    def _follow_records(self) -> int:
        """Gives the time up to which all records are in."""
        known_until_ns, lost = kernel_ns(), self._session.state.lost
        if lost != self._lost:
            self._lost, self.follower.stalls.lost_ns = lost, known_until_ns
        last_ns, position = known_until_ns, self.ring.produced()
        for record in self._decoder.read(self.ring.read()):
            self.follower.follow(record)
            last_ns = record.time_ns
        return known_until_ns if self.ring.consumed() >= position else last_ns

    def _confirm_outages(self) -> None:
        """A port's return can go unseen, as when its driver is loaded anew."""
        for device, port in self.follower.outages.ports_down(kernel_ns() - NS_PER_S):
            if rdma_ports.is_active(device, port):
                now = HookRecord(
                    "ib_dispatch_event", self.catch_up(), 0, self._session.state.enabled
                )
                self.follower.follow(now._replace(device=device, port_number=port))

    def _adopt_older(self) -> None:
        """Call it with the probes attached, so that none comes or goes unseen."""
        now_ns, sees_qps = kernel_ns(), self.hooks != "tracepoint"
        try:
            listing = Listing(self.host, now_ns)
        except OSError as error:
            self.notes.append(
                f"RDMA's older connections and listeners are unknown: {error.strerror}"
            )
            return
        ends = [each.end for each in listing.queue_pairs()] * sees_qps
        ends += listing.distinct_ids() * self._reach.ids
        if sees_qps:
            listing.note_outages(self.follower.outages, ends)
        self.follower.add_listed(ends)

    def _load(self, choice: str) -> Probes:
        self.hooks = choice
        return self._session.load(plan(self._session, choice, self._reach))
