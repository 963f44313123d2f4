"""On random rulesets, the rule named is never another than the kernel's, and nine in ten are named.

RULE_SEEDS=100-2000 chooses other seeds, and `pytest -rP` shows each drop that was not named.
"""

import itertools
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import pytest

import cmtrace
from tests.conftest import IN_GUEST
from tests.live.actors import Namespace
from tests.live.conftest import MODULES
from tests.live.networks import Routed
from tests.live.oracles import (
    IPTABLES_TRACING,
    TRACING,
    LegacyCounters,
    Trace,
    know_all_neighbours,
    send_syn,
)
from tests.live.random_rules import Ruleset
from tests.live.world import eventually, once

#: It takes a minute in a guest.
pytestmark = [pytest.mark.whole_matrix] * IN_GUEST

BACKENDS = ("nftables", "iptables-nft", "iptables-legacy")
#: For each of those.
SEEDS = range(*map(int, os.getenv("RULE_SEEDS", "0-2" if IN_GUEST else "0-50").split("-")))
#: The second drop meets a ruleset that has been read before, and counters that are not zero.
DROPS_PER_RULESET, SYNS_PER_RULESET = 2, 8
_SOURCE_PORTS = itertools.count(1024)


def load(router, ruleset, backend):
    if backend == "nftables":
        router.run("nft", "-f", "-", input=f"flush ruleset\n{TRACING}{ruleset.script}")
        return
    script = ruleset.script
    if backend == "iptables-nft":
        script = script.replace("COMMIT", f"{IPTABLES_TRACING}COMMIT", 1)
    if ruleset.ipsets:
        router.run("ipset", "restore", input=ruleset.ipsets)
    router.run(f"ip{'6' * (ruleset.ip == 6)}{backend[2:]}-restore", input=script)


class Connects:
    """One tracer's events, for several threads."""

    def __init__(self, live):
        self._live, self._lock, self._by_port = live, threading.Lock(), {}

    def _find(self, port):
        with self._lock:
            self._live.collect()
            for batch in self._live.pending():
                self._by_port |= {event.lport: event for event in batch.events}
            return self._by_port.pop(port, None)

    def from_port(self, port):
        return eventually(lambda: self._find(port), "the connect")


def drops(world, ruleset, backend, trace, connects):
    """The kernel's rule and cmtrace's event, for some SYNs that this ruleset drops."""
    senders = {"client": world.client, "server": world.server, "router": world.daemon}
    found = []
    while not found:
        ruleset.renew()
        load(world.router, ruleset, backend)
        counters = LegacyCounters(world.router, ruleset.ip)
        for port in itertools.islice(_SOURCE_PORTS, SYNS_PER_RULESET):
            syn = ruleset.syn()
            senders[syn.sender].call(
                send_syn, syn.address, syn.port, port, syn.ttl, syn.tos, syn.mark
            )
            if backend == "iptables-legacy":
                rule = counters.dropper()
            else:
                rule = trace.dropper(through_iptables=backend == "iptables-nft")
            if rule:
                found.append((syn, rule, connects.from_port(port)))
            if len(found) == DROPS_PER_RULESET:
                break
    return found


def try_seeds(world, backend, connects):
    """Gives whether each drop was named."""
    know_all_neighbours(world)
    named = []
    with closing(Trace(world.router)) as trace:
        for seed in SEEDS:
            ruleset = Ruleset(seed, backend)
            for syn, rule, event in drops(world, ruleset, backend, trace, connects):
                report = f"{backend} {seed}, {syn}\n  {rule}\n  {event.cause}: {event.detail}"
                assert event.rule in (rule, None), f"{report}\n{ruleset.script}"
                assert event.cause in ("firewall_drop", "firewall_reject"), report
                assert "no rule matches" not in event.detail, f"{report}\n{ruleset.script}"
                named.append(event.rule == rule)
                if not event.rule:
                    print(report)
    print(f"{backend}: {sum(named)} of {len(named)} drops were named")
    return named


@once
def test_the_rule_is_the_kernels(how):
    with ExitStack() as stack:
        worlds = [Routed(*(Namespace() for _ in range(Routed.NAMESPACES))) for _ in BACKENDS]
        for world in worlds:
            stack.callback(world.close)
        if IN_GUEST:
            subprocess.run(["modprobe", "-a", *MODULES], check=True)
        inodes = [inode for world in worlds for inode in world.inodes]
        tracer = stack.enter_context(cmtrace.trace(netns=inodes, events="connect", **how))
        # Most of the time goes in waiting for the kernel to take a new ruleset.
        with ThreadPoolExecutor() as pool:
            each = pool.map(partial(try_seeds, connects=Connects(tracer.source)), worlds, BACKENDS)
            named = [*itertools.chain(*each)]
    # A guest has too few seeds for that share to mean much.
    assert sum(named) >= (0.5 if IN_GUEST else 0.9) * len(named)
