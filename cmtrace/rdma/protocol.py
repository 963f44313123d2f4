"""Offers RDMA to live traces. Most hosts have none, so the rest is imported only when needed."""

from cmtrace.host import modules
from cmtrace.rdma.modules import BRINGING, MODULES, built_in
from cmtrace.session.protocols import Protocol, register
from cmtrace.session.session import Plan, Session
from cmtrace.session.tracer import Tracer
lazy from cmtrace.rdma.inventory import Lister
lazy from cmtrace.rdma.tracer import RdmaTracer, plan


def _start(session: Session) -> list[Tracer]:
    tracer = RdmaTracer(session) if session.filters.events else None
    tracers: list[Tracer] = [tracer] if tracer else []
    lists = session.options.lists_sockets or session.options.counts_sockets is not None
    return [*tracers, Lister(session, tracer)] if lists and _present(session) else tracers


def _plan(session: Session, choice: str) -> Plan:
    return plan(session, choice)


def _present(session: Session) -> bool:
    return any(modules.instance(name) or built_in(session, name) for name in BRINGING)


register(
    Protocol(
        "rdma",
        _start,
        _plan,
        modules=MODULES,
        brought_by=BRINGING,
        present=_present,
        own_filters=("device",),
    )
)
