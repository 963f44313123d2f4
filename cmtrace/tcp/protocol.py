"""Offers TCP to live traces."""

from cmtrace.host.namespaces import Namespaces
from cmtrace.session.protocols import Protocol, register
from cmtrace.session.session import Session
from cmtrace.session.tracer import Tracer
from cmtrace.tcp import hooks, preexisting
from cmtrace.tcp.queues import QueuePoller
from cmtrace.tcp.tracer import TcpTracer, plan
from cmtrace.tcp.watched import Watched


def start(session: Session) -> list[Tracer]:
    namespaces = Namespaces()
    tracer = TcpTracer(session, namespaces)
    preexisting.seed(session, namespaces)
    watched = Watched(session, tracer.listeners, namespaces)
    return [tracer, QueuePoller(session, watched, tracer.hooks in hooks.FUNCTION_HOOKS)]


register(Protocol("tcp", start, plan, modules=hooks.MODULES))
