"""Traces TCP with probes: loads them, and gathers their events from the ring and the tables."""

import mmap
from contextlib import suppress

from cmtrace.errors import Unavailable
from cmtrace.host.blind_spots import BlindSpot
from cmtrace.host.namespaces import Namespaces
from cmtrace.loader import tracefs
from cmtrace.loader.objects import open_object
from cmtrace.loader.probes import Probes
from cmtrace.loader.ring import BATCH_RECORDS, Ring
from cmtrace.model.batch import Batch
from cmtrace.model.options import USUAL_CONNECTIONS, Options
from cmtrace.session.clock import jiffy_ns
from cmtrace.session.session import Plan, Session
from cmtrace.session.tracer import ProbeTracer
from cmtrace.tcp import canary, hooks, inventory, named_clients
from cmtrace.tcp.counts import Counts
from cmtrace.tcp.decode import TcpDecoder
from cmtrace.tcp.drop_reasons import DropReasons
from cmtrace.tcp.fallbacks import OF_ATTEMPTS, Fallbacks
from cmtrace.tcp.inquiry import Inquiry
from cmtrace.tcp.listeners import Listeners
from cmtrace.tcp.lookups import Lookups
from cmtrace.tcp.outcome import OutcomeNames
from cmtrace.tcp.translations import LateTranslations

_LARGEST_U32 = 0xFFFFFFFF
_PORTS = 1 << 16
#: Failures may take half of the labels, so this many leave out no port.
_MOST_LABELS = 2 * _PORTS
#: The share of --max-connections that can be connects whose SYNs were dropped or resent.
_STRUGGLING_ONE_IN = 4
_UNTRACED_RESETS = BlindSpot(
    "tcp_send_reset",
    "Linux before 6.10 does not trace every reset",
    "the `message` for one that is sent for a closed port or from TIME_WAIT",
)


def _traces_all_resets(session: Session) -> bool:
    """The change that made Linux trace them all also gave the tracepoint a reason."""
    if session.kernel_types.enum("sk_rst_reason"):
        return True
    with suppress(OSError, Unavailable):
        return "reason" in tracefs.read("events/tcp/tcp_send_reset/format")
    return False


def _choices(options: Options) -> list[str]:
    if options.hooks != "auto":
        return [options.hooks]
    return [*hooks.FUNCTION_HOOKS, *["syscall"] * options.interactive, "tracepoint"]


def _tells_fallbacks(session: Session) -> bool:
    """A table that has no use for `harmless` is spared the cost of that."""
    counting = session.options.counting
    if OF_ATTEMPTS.isdisjoint(session.filters.events):
        return False
    return not counting or "harmless" in counting.fields or session.filters.harmless is False


def plan(session: Session, choice: str) -> Plan:
    options, kinds = session.options, session.filters.events
    if options.phases and choice == "tracepoint":
        raise Unavailable(
            "phases need hooks on the socket calls, and tracepoints alone see none",
            "use --hooks fentry, kprobe or syscall, or leave out --phases",
        )
    phases = options.phases is not False and choice != "tracepoint" and "connect" in kinds

    source, counting = open_object("tcp", session.plain_loads), options.counting
    usual = session.room(USUAL_CONNECTIONS)
    ends = options.max_connections or usual
    listeners = session.room(source.types.enum("room")["FOR_LISTENERS"])
    sizes = {"conns": ends + listeners, "listeners": listeners, "listening": listeners}
    # Every older socket of the host is in this one, whatever the filters say.
    sizes["inode_owners"] = max(ends, usual)
    struggling = -(-ends // _STRUGGLING_ONE_IN)
    sizes |= dict.fromkeys(("awaited", "awaited_sockets"), struggling)
    sizes["tcp_ring"] = options.buffer_size
    sizes["late_translations"] = LateTranslations.RING_BYTES
    sizes["inventory_ring"] = inventory.RING_BYTES if options.lists_sockets else mmap.PAGESIZE
    if options.counts_sockets is None:
        sizes["open_counts"] = 1
    if counting:
        sizes |= {"folds": 1, "fold_samples": 1, "turned_away": 1}
        sizes |= dict.fromkeys(("tallies", "failure_tallies"), counting.rows)
    else:
        sizes |= {"tallies": 1, "failure_tallies": 1, "other_tallies": 1}
    max_ports = min(counting.max_ports, _MOST_LABELS) if counting else 0
    sizes["labelled_ports"] = min(max_ports, _PORTS) or 1
    sizes |= dict.fromkeys(named_clients.MAPS, counting.labelling.max_clients if counting else 1)
    setups = session.room(source.types.maps()["setups"].entries)
    sizes["setups"] = 1 if options.phases is False else setups
    if session.engine.name != "BCC":
        sizes["outboxes"] = 1

    reasons = DropReasons(session.kernel_types, source.types)
    settings = reasons.settings() | {
        "stall_ns": options.stall_ns,
        "jiffy_ns": jiffy_ns(),
        "canary": canary.MARK,
        "call_hooks": choice != "tracepoint",
        "function_hooks": choice in hooks.FUNCTION_HOOKS,
        "phases": phases,
        "counting": bool(counting),
        "fallbacks": _tells_fallbacks(session),
        "timing": bool(counting and counting.timing),
        "max_connections": min(ends, _LARGEST_U32),
        "max_listeners": listeners,
        "max_ports": max_ports,
    }
    chosen = [
        *hooks.of_polling(kinds, options),
        *hooks.choose(choice, kinds, phases, reasons.usable),
    ]
    return Plan(source, chosen, sizes, {"tcp": settings}, mapped=("walk_state",))


class TcpTracer(ProbeTracer):
    def __init__(self, session: Session, namespaces: Namespaces) -> None:
        self._session = session
        shows_resets = "message" in session.filters.events
        self._misses_resets = shows_resets and not _traces_all_resets(session)
        self.types = types = open_object("tcp", session.plain_loads).types
        self._reasons = DropReasons(session.kernel_types, types)
        self.probes = session.first_that_works(_choices(session.options), self._load)
        is_limited = self.hooks in hooks.LIMITS and session.filters.events
        self.notes = [hooks.LIMITS[self.hooks]] if is_limited else []

        self._shows_drops = not hooks.KINDS_WITH_DROPS.isdisjoint(session.filters.events)
        self._locate_drops()

        self.listeners = Listeners(session)
        self.ring = Ring(session.maps["tcp_ring"])
        outcomes = OutcomeNames(types, self._reasons.names())
        lookups = Lookups(session, namespaces, self.listeners, outcomes, self.ring.crowded)
        self.inquiry = Inquiry(lookups, function_hooks=self.hooks in hooks.FUNCTION_HOOKS)
        self.decoder = TcpDecoder(types, session.clock, session.owners, outcomes, self.inquiry)
        self._counts = Counts(session, types, self.decoder)
        self._translations = LateTranslations(session, types)
        self._fallbacks = Fallbacks(session, types, self.ring.crowded)

    def blind_spots(self) -> list[BlindSpot]:
        of_drops = self._reasons.blind_spots() if self._shows_drops else []
        return of_drops + self.probes.blind_spots() + [_UNTRACED_RESETS] * self._misses_resets

    def hook_module(self, name: str) -> None:
        self.probes.hook_module(name, self._plan.hooks)
        if name == "ipv6":
            self._locate_drops()

    def read(self, batch: Batch) -> None:
        if self.listeners.changed():
            self._release(stopping=False)
        records = self.ring.read() + self._turned_away()
        self.listeners.refresh()
        events = self.decoder.decode(records)
        self._add(Batch(self._translations.apply(events, len(records) < BATCH_RECORDS)), batch)

    def release(self) -> None:
        self._release(stopping=True)

    def sweep(self, batch: Batch, enabled: bool) -> None:
        self._release(stopping=False)
        self.listeners.refresh()
        self._counts.sweep(counted := Batch())
        self._add(counted, batch)

    def close(self) -> None:
        self.inquiry.close()
        self._translations.close()
        super().close()

    def _add(self, new: Batch, batch: Batch) -> None:
        """With the events that had waited for the inquiry."""
        new.events += self.inquiry.answered(final=not self._session.state.enabled)
        if _tells_fallbacks(self._session):
            self._fallbacks.mark(new.events)
        batch.events += new.events
        batch.other += new.other
        batch.counted_timings += new.counted_timings

    def _locate_drops(self) -> None:
        if self._shows_drops:
            self._reasons.locate(self._session.maps["droppers"])

    def _turned_away(self) -> list[bytes]:
        """The records that the ring refused, up to where it has been read."""
        table = self._session.maps["turned_away"]
        if table.is_empty():
            return []
        due = [entry for entry in table.items() if entry[0].position <= self.ring.consumed()]
        for place, _ in due:
            table.delete(place)
        return [self.decoder.as_sent(record) for _, record in due]

    def _release(self, stopping: bool) -> None:
        held = self._session.maps["held"]
        for sock, _ in () if held.is_empty() else held.items():
            self.probes.request(hooks.RELEASE, sock, stopping)

    def _load(self, choice: str) -> Probes:
        self.hooks, self._plan = choice, plan(self._session, choice)
        probes = self._session.load(self._plan)
        try:
            canary.try_hooks(probes, self._session)
        except Unavailable:
            self._session.unload(probes)
            raise
        return probes
