"""`doctor`: finds what this host can show by trying it. Its probes stay paused."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache
from typing import NamedTuple

from cmtrace.errors import Unavailable, descriptor_shortage
from cmtrace.events import DEFAULT_KINDS
from cmtrace.host import blind_spots, cgroups, privileges
from cmtrace.host.output import say
from cmtrace.loader import libbpf, verifier
from cmtrace.loader.btf import KERNEL_BTF
from cmtrace.model import values
from cmtrace.model.filters import Filters
from cmtrace.model.options import HOOKS, Counting, Options
from cmtrace.rdma.modules import USE_BCC
from cmtrace.session import protocols
from cmtrace.session.live import Live
from cmtrace.session.session import Session

TRACING = "tracing"


class Finding(NamedTuple):
    check: str
    available: bool
    reason: str
    remedy: str | None = None


#: Says each thing once, though every kind of hook that is tried would say it again.
_tell = cache(say)


def _refused(check: str, error: Unavailable) -> Finding:
    if descriptor_shortage(error):  # that says nothing of this host
        raise error
    return Finding(check, False, error.reason, error.remedy)


def _attempt(check: str, attempt: Callable[[], str]) -> Finding:
    try:
        return Finding(check, True, attempt())
    except Unavailable as error:
        return _refused(check, error)


def _privileges() -> str:
    privileges.require()
    return "root" if os.geteuid() == 0 else ", ".join(sorted(privileges.held()))


def _btf() -> str:
    libbpf.require_btf()
    return str(KERNEL_BTF)


def _unseen(check: str, spot: blind_spots.BlindSpot) -> Finding:
    return Finding(check, False, str(spot), spot.remedy)


def _every_filter(proto: str) -> Filters:
    """They let through nothing but what this process does."""
    ports, anywhere = (range(1, 2),), (values.network("::/0"),)
    return Filters(
        pid=(os.getpid(),), children=False, comm=(b"cmtrace",), uid=(0,), netns=(1,),
        cgroup=("/",) if cgroups.mounted() else (), ip_version=6,
        port=ports, lport=ports, rport=ports, exclude_port=ports,
        addr=anywhere, laddr=anywhere, raddr=anywhere, proto=(proto,),
        exclude_comm=(b"other",), exclude_addr=anywhere,
    )  # fmt: skip


def _probe(check: str, proto: str, hooks: str, engine: str = "auto") -> list[Finding]:
    """Each setting gives the verifier other code. So this attaches the probes with every filter
    and kind of event, and has them verified as a plain `trace` and as `top` would load them."""
    options = Options(engine=engine, hooks=hooks, paused=True)
    try:
        with Live(_every_filter(proto), options.but(phases=None, ancestors=True), _tell) as live:
            tracer = live.probing[proto]
            attached = (
                f"{len(tracer.probes.attached)} probes attach with {live.session.engine.name}"
            )
            findings = [Finding(check, True, "; ".join([attached, *tracer.notes]))]
            findings += [_unseen(f"  {spot.check}", spot) for spot in tracer.blind_spots()]
        for usual in (options, options.but(counting=Counting((), timing=True), phases=None)):
            with closing(Session(Filters(events=DEFAULT_KINDS), usual, _tell)) as session:
                if plan := protocols.registered()[proto].plan:
                    session.verify(plan(session, tracer.hooks))
    except Unavailable as error:
        return [_refused(check, error)]
    return findings


def _examine_host() -> Iterator[Finding]:
    yield Finding("kernel", True, f"Linux {os.uname().release} on {os.uname().machine}")
    yield (privileged := _attempt("privileges", _privileges))
    for name, adds in privileges.ADDS.items() if privileged.available else ():
        if name not in privileges.held():
            yield Finding(name, False, f"it would add {adds}", f"grant {name}, or run as root")
    if (lockdown := _attempt("lockdown", verifier.require_no_lockdown)).reason == "integrity":
        yield lockdown._replace(reason="its integrity mode allows tracing")
    elif not lockdown.available:
        yield lockdown
    partial = [_unseen(spot.check, spot) for spot in blind_spots.of_cgroups()]
    yield from partial or [Finding("cgroups", True, ", and ".join(map(str, cgroups.mounted())))]
    yield _attempt("BTF", _btf)
    yield _attempt("libbpf", lambda: libbpf.library().libbpf_version_string().decode())


def examine() -> Iterator[Finding]:
    yield from _examine_host()
    yield _probe("BCC", "tcp", "auto", "bcc")[0]

    tried = {}
    for hooks in HOOKS[1:]:
        findings = _probe(f"{hooks} hooks", "tcp", hooks)
        tried[hooks] = findings[0]
        yield from findings
    yield from (rdma := _probe("RDMA", "rdma", "auto"))
    if rdma[0].remedy == USE_BCC:
        yield from _probe("RDMA with BCC", "rdma", "auto", "bcc")

    if working := [hooks for hooks, finding in tried.items() if finding.available]:
        quiet = next((hooks for hooks in working if hooks != "syscall"), None)
        services = "" if quiet == working[0] else f", and {quiet} for record and serve"
        yield Finding(TRACING, True, f"--hooks auto takes {working[0]}{services}")
    else:
        yield tried["tracepoint"]._replace(check=TRACING)
