"""`cmtrace --port N` and `cmtrace --pid N`, as the installed command."""

import re

import pytest

from tests.conftest import IN_GUEST
from tests.live.program import flags
from tests.live.world import PORT, SERVER, failing_with


@pytest.mark.parametrize("option", ["--port", "--pid"])
def test_it_shows_a_refused_connect_and_no_bystander(net, program, how, option):
    chosen = [option, PORT if option == "--port" else net.client.pid]
    tracer = program.start(*flags(how), scope=chosen + ([] if IN_GUEST else program.scope))
    for actor, port in ((net.actor(net.near, "bystander"), 81), (net.client, PORT)):
        with failing_with("ECONNREFUSED"):
            actor.connect(SERVER[4], port)
    shown = tracer.stop()
    (line,) = [line for line in shown.splitlines() if " connect " in line]
    assert re.search(rf" {net.client.pid} +client .*:{PORT} +ECONNREFUSED no_listener$", line)
    assert "bystander" not in shown and ":81 " not in shown
