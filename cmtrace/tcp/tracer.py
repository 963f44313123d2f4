"""Traces TCP: chooses its hooks, and gathers its events from the ring, the tables and polls."""

import re
from contextlib import suppress

from cmtrace.batch import Batch
from cmtrace.errors import Unavailable
from cmtrace.kernel import tracefs
from cmtrace.kernel.blind_spots import BlindSpot
from cmtrace.kernel.btf import KernelBtf
from cmtrace.kernel.namespaces import Namespaces
from cmtrace.kernel.objects import open_object
from cmtrace.kernel.probes import Probes
from cmtrace.kernel.ring import Ring
from cmtrace.kernel.session import Plan, Session
from cmtrace.options import Options
from cmtrace.tcp import canary, hooks, older
from cmtrace.tcp.decode import Decoder
from cmtrace.tcp.listeners import Listeners
from cmtrace.tcp.queues import Queues
from cmtrace.tcp.tables import Tables

_NO_SUCH_REASON = 0xFFFFFFFF
#: The settings that hold this kernel's number for a drop reason.
_REASONS = {
    "drop_not_specified": "NOT_SPECIFIED",
    "drop_netfilter": "NETFILTER_DROP",
    "drop_neighbor": "NEIGH_FAILED",
    "drop_other_host": "OTHERHOST",
    "drop_purge": "QUEUE_PURGE",
}
_UNTRACED_RESETS = BlindSpot(
    "tcp_send_reset",
    "Linux before 6.10 does not trace every reset",
    "the `message` for one that is sent for a closed port or from TIME_WAIT",
)


def _drop_reasons(session: Session) -> dict[str, int]:
    """From the kernel's BTF, or else from the tracepoint's own format."""
    prefix = "SKB_DROP_REASON_"
    reasons = {name.removeprefix(prefix): n for name, n in session.drop_reasons.items()}
    if not reasons:
        with suppress(OSError, Unavailable):
            pairs = re.findall(r'\{ (\d+), "(\w+)" \}', tracefs.read("events/skb/kfree_skb/format"))
            reasons = {name: int(number) for number, name in pairs}
    return reasons


def _traces_all_resets() -> bool:
    """The same change gave the tracepoint a reason."""
    with suppress(OSError, Unavailable):
        return KernelBtf().mentions("sk_rst_reason") or "reason" in tracefs.read(
            "events/tcp/tcp_send_reset/format"
        )
    return False


def _choices(options: Options) -> list[str]:
    if options.hooks != "auto":
        return [options.hooks]
    return [*hooks.FUNCTION_HOOKS, *["syscall"] * options.interactive, "tracepoint"]


def plan(session: Session, choice: str) -> Plan:
    options, kinds = session.options, session.filters.events
    if options.phases and choice == "tracepoint":
        raise Unavailable(
            "phases need hooks on the socket calls, and tracepoints alone see none",
            "use --hooks fentry, kprobe or syscall, or leave out --phases",
        )
    phases = options.phases is not False and choice != "tracepoint" and "connect" in kinds

    sizes = dict.fromkeys(("conns", "inode_owners"), options.max_connections)
    sizes["tcp_ring"] = options.buffer_size
    if options.counting:
        sizes |= {"folds": 1, "tallies": options.counting.rows}
    else:
        sizes |= {"tallies": 1, "other_tallies": 1}
    if options.phases is False:
        sizes["setups"] = 1

    reasons = _drop_reasons(session)
    settings = {name: reasons.get(reason, _NO_SUCH_REASON) for name, reason in _REASONS.items()}
    settings |= {
        "canary": canary.MARK,
        "call_hooks": choice != "tracepoint",
        "phases": phases,
        "counting": bool(options.counting),
        "timing": bool(options.counting and options.counting.timing),
    }
    return Plan(open_object("tcp"), hooks.choose(choice, kinds, phases), sizes, settings)


class TcpTracer:
    name = "TCP"

    def __init__(self, session: Session) -> None:
        self._session = session
        self.probes = session.first_that_works(_choices(session.options), self._load)
        self.notes = [hooks.LIMITS[self.hooks]] if self.hooks in hooks.LIMITS else []
        self._misses_resets = "message" in session.filters.events and not _traces_all_resets()

        self._listeners = Listeners(session)
        types, phases = self._plan.source.types, bool(self._plan.settings["phases"])
        names = {number: name for name, number in _drop_reasons(session).items()}
        self._decoder = Decoder(session, types, self._listeners, names, phases)
        self._tables = Tables(session, types, self._decoder)
        namespaces = Namespaces()
        self.queues = Queues(session, self._listeners, namespaces, older.seed(session, namespaces))
        filters = session.filters
        self._polls_queues = (
            self.hooks not in hooks.FUNCTION_HOOKS
            and "reject" in filters.events
            and not filters.slow_ns
        )
        if self._polls_queues:
            self.queues.start_counting()
        self.ring = Ring(session.maps["tcp_ring"], self._decoder.record_bytes)

    def blind_spots(self) -> list[BlindSpot]:
        return self.probes.blind_spots() + [_UNTRACED_RESETS] * self._misses_resets

    def hook_module(self, name: str) -> None:
        self.probes.hook_module(name, self._plan.hooks)

    def read(self, batch: Batch) -> None:
        if self._listeners.changed():
            self._release(stopping=False)
        records = self.ring.read()
        self._listeners.refresh()
        batch.events += self._decoder.decode(records, self.ring.stride)

    def release(self) -> None:
        self._release(stopping=True)

    def sweep(self, batch: Batch, enabled: bool) -> None:
        self._release(stopping=False)
        self._listeners.refresh()
        self._tables.sweep(batch)
        if self._polls_queues:
            overflows = list(self.queues.overflows())
            batch.events += overflows if enabled else []

    def close(self) -> None:
        self.ring.close()

    def _release(self, stopping: bool) -> None:
        for sock, _ in self._session.maps["held"].items():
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
