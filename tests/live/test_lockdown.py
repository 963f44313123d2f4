"""Lockdown can only be raised, so this is the last thing that a guest runs."""

from pathlib import Path

import pytest

import cmtrace
from tests import program
from tests.live import loads
from tests.live.world import PORT, SERVER, drained, only

pytestmark = pytest.mark.own_run

LOCKDOWN = Path("/sys/kernel/security/lockdown")


def test_integrity_allows_a_trace_and_confidentiality_is_named(net):
    LOCKDOWN.write_text("integrity")
    with cmtrace.trace(port=PORT) as tracer:
        net.client.call(loads.knock, SERVER[4], [PORT])
        assert only(drained(tracer), "connect").cause == "no_listener"
        assert tracer.notes == [] and tracer.source.tracers[0].hooks in ("fentry", "kprobe")

    LOCKDOWN.write_text("confidentiality")
    as_in_a_container = program.hiding("umount /sys/kernel/security")
    (line,) = program.cmtrace(prefix=as_in_a_container, status=1).stderr.splitlines()
    assert "lockdown is in confidentiality mode" in line and "lockdown=integrity" in line
    found = program.findings(status=1)
    for check in ("lockdown", "BCC", "kprobe hooks", "tracepoint hooks", "tracing"):
        assert not found[check]["available"] and "lockdown" in found[check]["reason"]
