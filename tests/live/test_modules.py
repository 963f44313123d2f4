"""Modules that are loaded after the trace has started."""

import subprocess
from pathlib import Path

import pytest

import cmtrace
from tests.live.timeouts import overflow_conntrack
from tests.live.world import FUNCTION_HOOKS, PORT, SERVER, drained, eventually, failing_with, only
from tests.program import CMTRACE
from tests.rdma import fabric

pytestmark = [pytest.mark.own_run, pytest.mark.needs(*FUNCTION_HOOKS)]


def wait_for_hook(tracer, target):
    """A trace looks for modules as it is read."""

    def hooked():
        assert not [event for batch in tracer.source.pending() for event in batch.events]
        return any(
            hook.target == target for each in tracer.source.session.probes for hook in each.attached
        )

    eventually(hooked, f"a hook on {target}")


def unload_conntrack():
    command = ["modprobe", "-qr", "nft_ct", "nf_conntrack"]
    eventually(lambda: subprocess.run(command).returncode == 0, "conntrack to be free")


def test_conntrack(request, net, how):
    unload_conntrack()
    request.addfinalizer(lambda: net.far.run("nft", "flush", "ruleset"))
    with cmtrace.trace(**how) as tracer:
        fabric.shell("modprobe nf_conntrack")
        wait_for_hook(tracer, "early_drop")
        if how["hooks"] == "kprobe":  # fentry keeps a module from being unloaded
            unload_conntrack()
            fabric.shell("modprobe nf_conntrack")
            list(tracer.source.pending())
        overflow_conntrack(net, request.getfixturevalue("conntrack_limit"))
        assert only(drained(tracer), "connect", ok=False).cause == "conntrack_full"
        assert tracer.notes == []


def test_a_refusal_does_not_load_rdma(net, how):
    """Its detail would name a listener for RDMA, and to ask for those loads ib_core."""
    fabric.remove()
    fabric.shell("modprobe -ra iw_cm ib_uverbs ib_core")
    with cmtrace.trace(events="connect", **how) as tracer:
        with failing_with("ECONNREFUSED"):
            net.client.connect(SERVER[4], PORT)
        assert only(drained(tracer), "connect").detail == f"nothing listens on {SERVER[4]}:{PORT}"
    assert not Path("/sys/module/ib_core").exists()


def test_rdma(request, how):
    fabric.remove()
    request.addfinalizer(fabric.remove)
    with cmtrace.trace(events="connect", **how) as tracer:
        fabric.shell("modprobe ib_cm")
        wait_for_hook(tracer, "cm_send_handler")
        assert "ib_cm was loaded, so RDMA is traced from now on" in tracer.notes
        fabric.build()
        wait_for_hook(tracer, "cma_ib_req_handler")
        with subprocess.Popen(["rping", "-c", "-a", fabric.HERE, "-p", str(PORT)]) as client:
            assert client.wait() != 0
        connect = only(drained(tracer), "connect")
    owner = None if "engine" in how else client.pid
    assert (connect.proto, connect.cause, connect.pid) == ("rdma", "no_listener", owner)


def test_a_command_that_loads_its_module_is_not_said_to_have_made_no_connection(request, variant):
    fabric.remove()
    request.addfinalizer(fabric.remove)
    fabric.shell("modprobe -a rdma_cm nvme_fabrics")
    how = "--engine=bcc" if variant == "bcc" else f"--hooks={variant}"
    command = [CMTRACE, "--proto", "rdma", how, "--", "modprobe", "nvme_rdma"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "nvme_rdma was loaded just now" in said and "made no connection" not in said
