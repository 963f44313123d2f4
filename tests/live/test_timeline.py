"""A live `timeline`."""

import resource
import time
from contextlib import suppress

import pytest

from tests.live import loads
from tests.live.actors import PATIENCE_S
from tests.live.world import PORT, SERVER, eventually

pytestmark = pytest.mark.native


def fail_to_accept(listener, stop):
    """Gives how often, once the file `stop` exists."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    failures, deadline = 0, time.monotonic() + 2 * PATIENCE_S
    while not stop.exists() and time.monotonic() < deadline:
        with suppress(OSError):
            failures += 1
            listener.accept()
        time.sleep(0.001)
    return failures


def test_a_server_that_loops_on_emfile_holds_up_no_other_ladder(net, program, tmp_path):
    timeline = program.json("timeline", "--failed")
    listener = net.server.listen(SERVER[4], PORT)
    net.client.connect(SERVER[4], PORT)
    net.server.begin(fail_to_accept, listener, tmp_path / "stop")
    eventually(lambda: "fd_limit" in timeline.out.read_text(), "the server's own ladder")
    net.client.call(loads.knock, SERVER[4], [81])
    eventually(lambda: "no_listener" in timeline.out.read_text(), "the other ladder")
    (tmp_path / "stop").touch()
    failures = net.server.result()

    ladders = [row for row in timeline.rows() if row["cause"] == "fd_limit"]
    events = [event for row in ladders for event in row["events"] if event["errno"] == "EMFILE"]
    shown = sum(event.get("count", 1) for event in events)
    assert shown + sum(row["left_out"] for row in ladders) == failures
