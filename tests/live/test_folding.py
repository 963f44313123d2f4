"""A flood gives a few lines, with the right counts."""

import time

from tests.live import loads
from tests.live.world import SERVER


def flood(world, ports):
    began = time.monotonic()
    assert world.client.call(loads.knock, SERVER[4], ports) == len(ports)
    budget = 11 * (time.monotonic() - began + 2)
    rejects = [event for event in world.outcomes() if event.event == "reject"]
    assert sum(event.count for event in rejects) == len(ports) == world.far.counter("TcpOutRsts")
    assert len(rejects) <= budget
    return [event for event in rejects if event.count > 1]


def test_a_scan(world):
    folded = flood(world, range(1000, 1307))
    assert {(e.lport, e.rport, e.laddr, e.cause) for e in folded} == {
        (None, None, SERVER[4], "no_listener")
    }


def test_a_flood_on_one_port_keeps_the_port_and_every_connect(world):
    assert {event.lport for event in flood(world, [80] * 307)} == {80}
    connects = [event for event in world.outcomes() if event.event == "connect"]
    assert [event.cause for event in connects] == ["no_listener"] * 307
