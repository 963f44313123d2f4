"""The verifier takes the probes with every setting. Each one leaves it different code to judge."""

import os
import random
from contextlib import closing
from itertools import cycle

import pytest

from cmtrace.events import KINDS
from cmtrace.host import cgroups
from cmtrace.host.syscalls import MACHINE
from cmtrace.model import filters
from cmtrace.model.filters import parse_filters
from cmtrace.model.options import Counting, Options
from cmtrace.rdma import tracer as rdma
from cmtrace.session.session import CGROUP_NAME, Session
from cmtrace.tcp import tracer as tcp
from tests.conftest import IN_GUEST
from tests.features import kernel_has
from tests.live.containers import CONTAINER
from tests.rdma import fabric

#: It takes minutes in a guest, and loads modules there.
pytestmark = [pytest.mark.own_run] * IN_GUEST

#: Every filter that the programs apply. The values go into maps, so only their presence matters.
FILTERS = {
    "pid": os.getpid(),
    "comm": "nginx",
    "uid": 0,
    "cgroup": "/",
    "container": CONTAINER,
    "pod": "shop/web",
    "unit": "nginx",
    "exclude_comm": "haproxy",
    "netns": 4026531840,
    "port": 5432,
    "lport": 5432,
    "rport": 5432,
    "exclude_port": 22,
    "addr": "192.0.2.0/24",
    "laddr": "2001:db8::1",
    "raddr": "192.0.2.2",
    "exclude_addr": "192.0.2.9",
    "ipv4": True,
    "ipv6": True,
    "failed": True,
    "problems": True,
    "cause": "no_listener",
    "slow": "1s",
}
PYTHONS_FILTERS = {"no_children", "proto", "device", "exclude_cause", "since", "until"}
PYTHONS_FILTERS |= {"errno", "harmless"}
#: CI loads these only together with the others.
NEVER_ALONE = {"pod", "unit", "exclude_comm", "exclude_addr"}
OPTIONS = {
    "counting": {"counting": Counting(())},
    "timing": {"counting": Counting((), timing=True)},
    "metrics": {"counting": Counting(("port",), timing=True, max_ports=100)},
    "phases": {"phases": None},
    "ancestors": {"ancestors": True},
    "lists": {"lists_sockets": True},
    "counts": {"counts_sockets": ("port",)},
}
SEED = int(os.getenv("LOAD_SEED", 1))
COMBINATIONS = int(os.getenv("LOAD_COMBINATIONS", 6))


def case(filtered=(), options=(), events=None):
    chosen = {name: value for each in options for name, value in OPTIONS[each].items()}
    return {name: FILTERS[name] for name in filtered} | {"events": events}, chosen


def combination(number):
    dice = random.Random(f"{SEED} {number}")

    def some(names, least=0):
        return dice.sample(list(names), dice.randint(least, len(names)))

    return case(some(FILTERS), some(OPTIONS), some(KINDS, least=1))


CASES = {
    "default": case(),
    **{name: case(filtered=[name]) for name in FILTERS},
    **{name: case(options=[name]) for name in OPTIONS},
    **{f"only_{kind}": case(events=kind) for kind in KINDS},
    "top": case(options=["timing", "phases", "counts"]),
    "record": case(options=["phases", "ancestors", "lists"], events="all"),
    "everything": case(FILTERS.keys() - {"ipv4"}, OPTIONS, "all"),
    **{f"seed_{SEED}_{number}": combination(number) for number in range(COMBINATIONS)},
}
SEEDS = [name for name in CASES if name.startswith("seed")]
EVERYTHING = "everything"
#: These are loaded as on a host that has cgroup v1, which is a setting too.
WITH_CGROUP_V1 = {EVERYTHING, "container", "record", *SEEDS[::2]}
ON_THE_STRICTEST = {"default", *FILTERS.keys() - NEVER_ALONE, "metrics", "top", "record"}
#: The RDMA programs read no other setting than these, and no other changes their hooks.
RDMA_CASES = ["default", "pid", "comm", "uid", "cgroup", "container", "phases", "ancestors"]
RDMA_CASES += ["pod", "unit", "exclude_comm"]
RDMA_CASES += ["only_state", "only_call", "record", "everything", *SEEDS]
#: Each is an engine and the kinds of hook that are loaded together, as they have the same settings.
TCP_WAYS = [("libbpf", "syscall"), ("libbpf", "tracepoint")]
RDMA_WAYS, SLOW_RDMA_WAYS = [], []
if IN_GUEST:
    FENTRY = MACHINE == "x86_64"  # on arm64, Linux 6.1 cannot attach it, so it is never loaded
    TCP_WAYS += [("libbpf", "fentry+" * FENTRY + "kprobe")]
    TCP_WAYS += [("bcc", "kprobe"), ("bcc", "syscall"), ("bcc", "tracepoint")]
    MODULE_BTF = kernel_has("module_btf")
    RDMA_WAYS += [*[("libbpf", "kprobe+tracepoint")] * MODULE_BTF, ("bcc", "kprobe")]
    # For each hook, an older libbpf searches all of the kernel's types again in every module.
    SLOW_RDMA_WAYS += [("libbpf", "fentry")] * (FENTRY and MODULE_BTF)


def once_each(names, ways):
    return [(name, *way) for name, way in zip(names, cycle(ways), strict=False)]


def share(names, ways, turn):
    """A guest's part of CI's loads. Turn 0 has the strictest verifier of those that load in CI."""
    single = [(engine, kind) for engine, kinds in ways for kind in kinds.split("+")]
    chosen = [] if turn else once_each([name for name in names if name in ON_THE_STRICTEST], single)
    return chosen + [(EVERYTHING, *way) for way in ways if "kprobe" in way[1]]


def pytest_generate_tests(metafunc):
    if "protocol" not in metafunc.fixturenames:
        return
    turn, loads = metafunc.config.getoption("--turn"), []
    for label, protocol, names, ways in (
        ("tcp", tcp, CASES, TCP_WAYS),
        ("rdma", rdma, RDMA_CASES, RDMA_WAYS + SLOW_RDMA_WAYS * (turn is None)),
    ):
        every = [(name, *way) for name in names for way in ways]
        if turn is not None and ways:
            chosen = share(names, ways, turn)
        elif metafunc.config.getoption("--all") or IN_GUEST:
            chosen = every
        else:
            chosen = once_each([name for name in names if name not in NEVER_ALONE], ways)
        loads += [pytest.param(protocol, *each, id="-".join([label, *each])) for each in chosen]
    metafunc.parametrize(("protocol", "name", "engine", "hooks"), loads)


@pytest.fixture(scope="module", autouse=True)
def modules():
    if IN_GUEST:
        fabric.shell(f"modprobe -a nf_conntrack {fabric.MODULES}")
    yield
    if IN_GUEST:
        fabric.remove()


def load(monkeypatch, protocol, name, engine, kinds, stand_ins=False):
    chosen, options = CASES[name]
    options = Options(engine=engine, buffer_size=1 << 16, max_connections=16, **options)
    with closing(Session(parse_filters(chosen), options)) as session:
        if name in WITH_CGROUP_V1:
            monkeypatch.setattr(cgroups, "v1_hierarchy", lambda: 8)
        plans = [protocol.plan(session, kind) for kind in kinds]
        assert all(plan.settings == plans[0].settings for plan in plans)
        programs = {hook.program: hook for plan in plans for hook in (CGROUP_NAME, *plan.hooks)}
        hooks = [hook for hook in programs.values() if stand_ins or not hook.stand_in]
        session.verify(plans[0]._replace(hooks=hooks))


def test_it_loads(pytestconfig, monkeypatch, protocol, name, engine, hooks, container_cgroup):
    # A stand-in repeats another program's code, and takes as long to verify.
    stand_ins = pytestconfig.getoption("--turn") is None or name == EVERYTHING
    load(monkeypatch, protocol, name, engine, hooks.split("+"), stand_ins)


def source_of_tcp():
    with closing(Session(parse_filters({}), Options(engine="libbpf"))) as session:
        return tcp.plan(session, "tracepoint").source.path.name


def test_plain_loads_are_used_where_the_kernel_has_them():
    assert ("plain" in source_of_tcp()) == (kernel_has("plain_loads") and MACHINE == "x86_64")


@pytest.mark.kernel_has("plain_loads")
@pytest.mark.parametrize("hooks", [hooks for engine, hooks in TCP_WAYS if engine == "libbpf"][-1:])
def test_a_new_kernel_takes_the_probes_without_plain_loads_too(
    monkeypatch, hooks, container_cgroup
):
    """As it must on arm64."""
    monkeypatch.setattr(Session, "plain_loads", False)
    assert "plain" not in source_of_tcp()
    load(monkeypatch, tcp, EVERYTHING, "libbpf", hooks.split("+")[-1:])


def test_no_filter_is_left_out():
    assert {*FILTERS, *PYTHONS_FILTERS, "events"} == {row.name for row in filters.FILTERS}
