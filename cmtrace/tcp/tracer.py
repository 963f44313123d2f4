"""Traces TCP: chooses its hooks, and gathers its events from the ring, the tables and polls."""

import re
from contextlib import suppress

from cmtrace.batch import Batch
from cmtrace.errors import Unavailable
from cmtrace.kernel import tracefs
from cmtrace.kernel.namespaces import Namespaces
from cmtrace.kernel.objects import open_object
from cmtrace.kernel.probes import Probes
from cmtrace.kernel.ring import Ring
from cmtrace.kernel.session import Session
from cmtrace.options import Options
from cmtrace.tcp import hooks, older
from cmtrace.tcp.decode import Decoder
from cmtrace.tcp.listeners import Listeners
from cmtrace.tcp.queues import Queues
from cmtrace.tcp.tables import Tables

_NO_SUCH_REASON = 0xFFFFFFFF


def _drop_reasons(session: Session) -> dict[str, int]:
    """From the kernel's BTF, or else from the tracepoint's own format."""
    prefix = "SKB_DROP_REASON_"
    reasons = {name.removeprefix(prefix): n for name, n in session.drop_reasons.items()}
    if not reasons:
        with suppress(OSError, Unavailable):
            pairs = re.findall(r'\{ (\d+), "(\w+)" \}', tracefs.read("events/skb/kfree_skb/format"))
            reasons = {name: int(number) for number, name in pairs}
    return reasons


def _choices(options: Options) -> list[str]:
    if options.hooks != "auto":
        return [options.hooks]
    return [*hooks.FUNCTION_HOOKS, *["syscall"] * options.interactive, "tracepoint"]


class TcpTracer:
    name = "TCP"

    def __init__(self, session: Session) -> None:
        self._session = session
        self._object = open_object("tcp")
        self._reasons = _drop_reasons(session)
        self.probes = session.first_that_works(_choices(session.options), self._load)
        self.notes = [hooks.LIMITS[self.hooks]] if self.hooks in hooks.LIMITS else []
        self.notes += [
            f"{error.reason}, so these go unseen: {hook.without}"
            for hook, error in self.probes.skipped.items()
            if hook.target == "kfree_skb"
        ]

        self._listeners = Listeners(session)
        names = {number: name for name, number in self._reasons.items()}
        self._decoder = Decoder(session, self._object.types, self._listeners, names, self._phases)
        self._tables = Tables(session, self._object.types, self._decoder)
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
        options, kinds = self._session.options, self._session.filters.events
        if options.phases and choice == "tracepoint":
            raise Unavailable(
                "phases need hooks on the socket calls, and tracepoints alone see none",
                "use --hooks fentry, kprobe or syscall, or leave out --phases",
            )
        self.hooks = choice
        self._phases = options.phases is not False and choice != "tracepoint" and "connect" in kinds

        sizes = dict.fromkeys(("conns", "inode_owners"), options.max_connections)
        sizes["tcp_ring"] = options.buffer_size
        if options.counting:
            sizes |= {"folds": 1, "tallies": options.counting.rows}
        else:
            sizes |= {"tallies": 1, "other_tallies": 1}
        if options.phases is False:
            sizes["setups"] = 1
        return self._session.load(
            self._object,
            hooks.choose(choice, kinds, self._phases),
            sizes,
            call_hooks=choice != "tracepoint",
            phases=self._phases,
            counting=bool(options.counting),
            timing=bool(options.counting and options.counting.timing),
            drop_not_specified=self._reasons.get("NOT_SPECIFIED", _NO_SUCH_REASON),
            drop_netfilter=self._reasons.get("NETFILTER_DROP", _NO_SUCH_REASON),
            drop_neighbor=self._reasons.get("NEIGH_FAILED", _NO_SUCH_REASON),
            drop_other_host=self._reasons.get("OTHERHOST", _NO_SUCH_REASON),
            drop_purge=self._reasons.get("QUEUE_PURGE", _NO_SUCH_REASON),
        )
