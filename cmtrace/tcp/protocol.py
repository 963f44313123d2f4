"""Offers TCP to live traces."""

from cmtrace.host.namespaces import Namespaces
from cmtrace.session.protocols import Protocol, register
from cmtrace.session.session import Session
from cmtrace.session.tracer import Tracer
from cmtrace.tcp import hooks, preexisting
from cmtrace.tcp.inventory import Lister
from cmtrace.tcp.open_counts import OpenCounter
from cmtrace.tcp.queues import QueuePoller
from cmtrace.tcp.stalls import StallWatcher
from cmtrace.tcp.tracer import TcpTracer, plan
from cmtrace.tcp.walk import Walk
from cmtrace.tcp.watched import Watched


def start(session: Session) -> list[Tracer]:
    namespaces = Namespaces()
    tracer = TcpTracer(session, namespaces)
    preexisting.seed(session, namespaces)
    watched = Watched(session, tracer.listeners, namespaces)
    tracers = [tracer, QueuePoller(session, watched, tracer.hooks in hooks.FUNCTION_HOOKS)]
    options = session.options
    if not hooks.of_polling(session.filters.events, options):
        return tracers
    walk = Walk(session, tracer.probes, namespaces)
    tracers.append(stalls := StallWatcher(session, walk))
    if options.lists_sockets:
        tracers.append(
            Lister(session, tracer.types, walk, tracer.decoder, watched, stalls.look_now)
        )
    if options.counts_sockets is not None:
        tracers.append(OpenCounter(session, tracer.types, walk, tracer.decoder))
    return tracers


register(Protocol("tcp", start, plan, modules=hooks.MODULES))
