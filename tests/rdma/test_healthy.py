"""Real programs at work give `why` no finding. One trace spans them all, as it is slow to start."""

import json
import os
import re
import subprocess
from pathlib import Path

import msgspec
import pytest

from tests.live.world import eventually
from tests.rdma import nvme
from tests.rdma.both import Why
from tests.rdma.fabric import DEVICE, HERE
from tests.rdma.nfs import nfs_server
from tests.rdma.tracing import ports

pytestmark = pytest.mark.guest_only

PATIENCE_S = 60
ROUNDS = 5


def run(*argv):
    result = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode == 0, result
    return result.stdout


def run_pair(why, server, client, **listener):
    """Gives what the client printed."""
    with subprocess.Popen(server.split(), stdout=subprocess.DEVNULL) as process:
        try:
            why.wait(event="listen", ok=True, **listener)
            said = run(*client.split())
            assert process.wait(PATIENCE_S) == 0
        finally:
            process.kill()
    return said


def saw_both_ends(why, **fields):
    for kind in ("connect", "accept"):
        why.wait(event=kind, ok=True, **fields)


def perftest(why, program, with_cm):
    port, proto = next(ports), "rdma" if with_cm else "tcp"
    command = f"{program} -d {DEVICE} -p {port} -s 512 -n {ROUNDS} -F {'-R' * with_cm}"
    said = run_pair(why, command, f"{command} {HERE}", proto=proto, port=port)
    assert re.search(rf"^ *512 +{ROUNDS} ", said, re.MULTILINE), said
    saw_both_ends(why, proto=proto, port=port, comm=program)


def libfabric(why):
    assert f"domain: {DEVICE}" in run("fi_info", "-p", "verbs")
    port, command = next(ports), f"fi_pingpong -p verbs -e msg -S 512 -I {ROUNDS} -c"
    said = run_pair(why, f"{command} -B {port}", f"{command} -P {port} {HERE}", port=port)
    assert re.search(rf"^512 +{ROUNDS} +={ROUNDS} ", said, re.MULTILINE), said
    for proto in ("tcp", "rdma"):
        saw_both_ends(why, proto=proto, comm="fi_pingpong")


def nvme_disk(why):
    port, data = next(ports), os.urandom(4096)
    with nvme.nvme_target(HERE, port) as nqn:
        assert nqn in run(*nvme.command("discover", HERE, port))
        run(*nvme.command("connect", HERE, port, "-n", nqn))
        [disk] = eventually(lambda: [*Path("/dev").glob("nvme*n1")], "the disk", PATIENCE_S)
        with disk.open("r+b", buffering=0) as file:
            file.write(data)
            os.fsync(file.fileno())
            assert read_afresh(file, len(data)) == data
        assert "disconnected 1 controller" in run("nvme", "disconnect", "-n", nqn)
    saw_both_ends(why, proto="rdma", port=port)


def nfs_file(why):
    port, data = next(ports), os.urandom(65536)
    with nfs_server(HERE, port) as export:
        run(*export.mount)
        (export.mount_point / "out").write_bytes(data)
        assert (export.folder / "out").read_bytes() == data
        (export.folder / "in").write_bytes(data)
        assert (export.mount_point / "in").read_bytes() == data
        run("umount", export.mount_point)
        why.wait(event="close", proto="rdma", port=port, role="client")
    saw_both_ends(why, proto="rdma", port=port)


def read_afresh(file, size):
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return os.pread(file.fileno(), size, 0)


def test_healthy_programs_give_no_finding():
    with Why() as why:
        for program in ("ib_write_bw", "ib_send_lat"):
            for with_cm in (False, True):
                perftest(why, program, with_cm)
        libfabric(why)
        nvme_disk(why)
        nfs_file(why)

    assert not why.matching(event="lost")
    for event in why.events:  # for pytest to show
        if not event.ok or event.cause:
            print(
                json.dumps({k: v for k, v in msgspec.to_builtins(event).items() if v is not None})
            )
    assert [(each.cause, each.summary, each.detail) for each in why.report.problems] == []
