"""The verifier takes the probes with every setting. Each one leaves it different code to judge."""

import os
import random
from contextlib import closing

import pytest

from cmtrace.events import KINDS
from cmtrace.filters import FilterOptions, parse_filters
from cmtrace.kernel.session import CGROUP_NAME, Session
from cmtrace.options import Counting, Options
from cmtrace.rdma import tracer as rdma
from cmtrace.tcp import tracer as tcp
from tests.conftest import IN_GUEST
from tests.live.containers import CONTAINER

#: Every filter that the programs apply. The values go into maps, so only their presence matters.
FILTERS = {
    "pid": os.getpid(),
    "comm": "nginx",
    "uid": 0,
    "cgroup": "/",
    "container": CONTAINER,
    "netns": 4026531840,
    "port": 5432,
    "lport": 5432,
    "rport": 5432,
    "exclude_port": 22,
    "addr": "192.0.2.0/24",
    "laddr": "2001:db8::1",
    "raddr": "192.0.2.2",
    "ipv4": True,
    "ipv6": True,
    "failed": True,
    "problems": True,
    "cause": "no_listener",
    "slow": "1s",
}
PYTHONS_FILTERS = {"no_children", "proto", "device", "exclude_cause", "since", "until"}
OPTIONS = {
    "counting": {"counting": Counting(())},
    "timing": {"counting": Counting((), timing=True)},
    "phases": {"phases": None},
    "ancestors": {"ancestors": True},
}
SEED = int(os.getenv("LOAD_SEED", 1))
COMBINATIONS = int(os.getenv("LOAD_COMBINATIONS", 6))


def case(filters=(), options=(), events=None):
    chosen = {name: value for each in options for name, value in OPTIONS[each].items()}
    return {name: FILTERS[name] for name in filters} | {"events": events}, chosen


def combination(number):
    dice = random.Random(f"{SEED} {number}")

    def some(names, least=0):
        return dice.sample(list(names), dice.randint(least, len(names)))

    return case(some(FILTERS), some(OPTIONS), some(KINDS, least=1))


CASES = {
    "default": case(),
    **{name: case(filters=[name]) for name in FILTERS},
    **{name: case(options=[name]) for name in OPTIONS},
    **{f"only_{kind}": case(events=kind) for kind in KINDS},
    "top": case(options=["timing", "phases"]),
    "record": case(options=["phases", "ancestors"], events="all"),
    "everything": case(FILTERS.keys() - {"ipv4"}, OPTIONS, "all"),
    **{f"seed_{SEED}_{number}": combination(number) for number in range(COMBINATIONS)},
}


def test_no_filter_is_left_out():
    assert {*FILTERS, *PYTHONS_FILTERS, "events"} == FilterOptions.__annotations__.keys()


@pytest.fixture(scope="module")
def protocols():
    if not IN_GUEST:
        return [tcp]
    os.system("modprobe -a nf_conntrack ib_uverbs rdma_cm")
    return [tcp, rdma]


def kinds_of_hook(engine, protocol):
    """fentry is refused on the machine that runs the tests, and on arm64 it loads but no more."""
    if protocol is rdma:
        return ["kprobe"] if engine == "bcc" else ["fentry", "kprobe", "tracepoint"]
    functions = ["fentry"] * (engine == "libbpf") + ["kprobe"]
    return functions * IN_GUEST + ["syscall", "tracepoint"]


def merged(plans):
    """Kinds of hook that have the same settings share most programs, so they load as one."""
    by_settings = {}
    for plan in plans:
        hooks = by_settings.setdefault(str(plan.settings), plan._replace(hooks=[CGROUP_NAME])).hooks
        hooks += [hook for hook in plan.hooks if hook.program not in {each.program for each in hooks}]
    return by_settings.values()


@pytest.mark.parametrize("engine", ["libbpf", "bcc"] if IN_GUEST else ["libbpf"])
@pytest.mark.parametrize("name", CASES)
def test_it_loads(name, engine, protocols, container_cgroup):
    filters, options = CASES[name]
    options = Options(engine=engine, buffer_size=1 << 16, max_connections=16, **options)
    with closing(Session(parse_filters(filters), options)) as session:
        for protocol in protocols:
            for plan in merged(protocol.plan(session, kind) for kind in kinds_of_hook(engine, protocol)):
                session.verify(plan)
