"""`doctor`: finds what this host can show by trying it. Its probes stay paused."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cmtrace.errors import Unavailable
from cmtrace.events import KINDS
from cmtrace.filters import Filters
from cmtrace.kernel import bcc, libbpf, privileges
from cmtrace.kernel.btf import KERNEL_BTF
from cmtrace.live import Live
from cmtrace.options import HOOKS, Options

TRACING = "tracing"


class Finding(NamedTuple):
    check: str
    available: bool
    reason: str
    remedy: str | None = None


def _refused(check: str, error: Unavailable) -> Finding:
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


def _bcc() -> str:
    bcc.Bcc()
    bcc.run_compiler("", [], [])
    return f"headers in {bcc.headers()}"


def _probe(check: str, proto: str, hooks: str) -> list[Finding]:
    filters = Filters(pid=(os.getpid(),), children=False, proto=(proto,), events=KINDS)
    options = Options(hooks=hooks, paused=True, buffer_size=1 << 16, max_connections=1 << 12)
    try:
        with Live(filters, options) as live:
            tracer = live.tracers[0]
            attached = (
                f"{len(tracer.probes.attached)} probes attach with {live.session.engine.name}"
            )
            findings = [Finding(check, True, "; ".join([attached, *tracer.notes]))]
            for hook, error in tracer.probes.skipped.items():
                reason = f"{error.reason}, so this goes unseen: {hook.without}"
                findings.append(Finding(f"  {hook.target}", False, reason))
            return findings
    except Unavailable as error:
        return [_refused(check, error)]


def examine() -> Iterator[Finding]:
    yield Finding("kernel", True, f"Linux {os.uname().release} on {os.uname().machine}")
    yield (privileged := _attempt("privileges", _privileges))
    for name, adds in privileges.ADDS.items() if privileged.available else ():
        if name not in privileges.held():
            yield Finding(name, False, f"it would add {adds}", f"grant {name}, or run as root")
    yield _attempt("BTF", _btf)
    yield _attempt("libbpf", lambda: libbpf.library().libbpf_version_string().decode())
    yield _attempt("BCC", _bcc)

    tried = {}
    for hooks in HOOKS[1:]:
        findings = _probe(f"{hooks} hooks", "tcp", hooks)
        tried[hooks] = findings[0]
        yield from findings
    yield from _probe("RDMA", "rdma", "auto")

    if working := [hooks for hooks, finding in tried.items() if finding.available]:
        quiet = next((hooks for hooks in working if hooks != "syscall"), None)
        services = "" if quiet == working[0] else f", and {quiet} for record and serve"
        yield Finding(TRACING, True, f"--hooks auto takes {working[0]}{services}")
    else:
        yield tried["tracepoint"]._replace(check=TRACING)
