"""Offers TCP to live traces."""

from cmtrace.host.namespaces import Namespaces
from cmtrace.session.protocols import Protocol, register
from cmtrace.session.session import Session
from cmtrace.session.tracer import Tracer
from cmtrace.tcp import hooks, preexisting
from cmtrace.tcp.queues import QueuePoller
from cmtrace.tcp.tracer import TcpTracer, plan


def start(session: Session) -> list[Tracer]:
    tracer, namespaces = TcpTracer(session), Namespaces()
    drops = preexisting.seed(session, namespaces)
    hooks_see_queues = tracer.hooks in hooks.FUNCTION_HOOKS
    return [tracer, QueuePoller(session, tracer.listeners, namespaces, drops, hooks_see_queues)]


register(Protocol("tcp", start, plan, modules=hooks.MODULES))
