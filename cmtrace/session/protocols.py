"""The protocols that a live trace can follow. Each registers itself, in its own protocol.py."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

from cmtrace.events import PROTOCOLS
from cmtrace.model.filters import Filters
from cmtrace.session.session import Plan, Session
from cmtrace.session.tracer import Tracer


class Protocol(NamedTuple):
    #: As in the `proto` field and in --proto.
    name: str
    #: Starts its tracers, or raises Unavailable.
    start: Callable[[Session], Sequence[Tracer]]
    #: What it would load for a choice of --hooks. None if it only polls.
    plan: Callable[[Session, str], Plan] | None = None
    #: The modules in which it has hooks.
    modules: tuple[str, ...] = ()
    #: If a host can be without the protocol: the modules that bring it, and whether it is here.
    brought_by: tuple[str, ...] = ()
    present: Callable[[Session], bool] = lambda session: True
    #: The filters that only its events can pass.
    own_filters: tuple[str, ...] = ()


REGISTRY: dict[str, Protocol] = {}


def register(protocol: Protocol) -> None:
    REGISTRY[protocol.name] = protocol


def registered() -> dict[str, Protocol]:
    """In the order of PROTOCOLS, whichever was imported first."""
    for name in PROTOCOLS:
        import_module(f"cmtrace.{name}.protocol")
    return {name: REGISTRY[name] for name in (*PROTOCOLS, *REGISTRY)}


def asked_for(filters: Filters) -> list[Protocol]:
    """Those that the filters name, if they name any."""
    known = registered().values()
    implied = [p for p in known if any(getattr(filters, name) for name in p.own_filters)]
    return implied or [protocol for protocol in known if protocol.name in filters.proto]
