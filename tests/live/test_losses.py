"""A connection loses much of what it sends."""

import pytest

from tests.live import traffic
from tests.live.traffic import ask, close_at_the_end
from tests.live.world import assert_has, assert_mentions, both_versions_natively, once

pytestmark = once


def lose_every_second_packet(world):
    traffic.one_packet_at_a_time(world.far, "veth1")
    world.near.firewall("input", "meta length > 1000 numgen inc mod 2 0 counter drop")


@both_versions_natively
def test_every_second_packet_of_a_download_is_lost(world, ip):
    lose_every_second_packet(world)
    client, server = world.pair(ip)
    ask(client, server)
    traffic.transfer(server, client, 40_000)
    server.close()
    close_at_the_end(client)
    theirs = world.find("close", role="server")
    assert_has(
        theirs, ok=True, cause="packet_loss", retransmits=world.far.counter("TcpRetransSegs")
    )
    assert theirs.retransmits >= world.near.nft_count() > 10
    assert_mentions(theirs.detail, theirs.retransmits)
    assert "%" in theirs.detail


@pytest.mark.native
def test_the_client_leaves_a_lossy_download(world):
    lose_every_second_packet(world)
    client, server = world.pair()
    ask(client, server)
    traffic.transfer(server, client, 30_000)
    world.far.firewall("output", "meta length > 1000 counter drop")
    server.send(bytes(10_000))
    client.close()
    world.far.run("nft", "flush ruleset")
    assert_has(world.find("close", role="server"), ok=False, cause="packet_loss")


@pytest.mark.native
def test_problems_has_a_lossy_success(untraced, watch):
    watch(problems=True)
    traffic.one_packet_at_a_time(untraced.far, "eth0")
    untraced.router.firewall("forward", "meta length > 1000 numgen inc mod 5 0 drop")
    client, server = untraced.pair()
    traffic.transfer(server, client, 200_000)
    server.close()
    close_at_the_end(client)
    untraced.expect(server=["close packet_loss"])
