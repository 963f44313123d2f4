"""Chooses the tests for this kernel. One that is chosen and cannot run fails; none is skipped."""

import os
from itertools import cycle
from pathlib import Path

from tests.features import kernel_has

IN_GUEST = bool(os.getenv("CMTRACE_GUEST"))
#: The protocol and cause of each event that a scenario has looked for and found. tests/guest adds
#: up those of all guests.
CONFIRMED_CAUSES = set()
_TURNS = 4


def pytest_sessionfinish():
    if folder := os.getenv("KEEP"):
        with Path(folder, "causes").open("a") as file:
            file.writelines(f"{proto} {cause}\n" for proto, cause in CONFIRMED_CAUSES if cause)


def pytest_addoption(parser):
    parser.addoption(
        "--hooks",
        default="fentry,kprobe" if IN_GUEST else "syscall,tracepoint",
        help="the kinds of hook to run the live scenarios with; bcc is kprobes through BCC",
    )
    parser.addoption("--all", action="store_true", help="run the whole matrix of guests")
    parser.addoption("--turn", type=int, help="run only this guest's share: 0 to 3")
    parser.addoption(
        "--spread", action="store_true", help="with --turn, run a quarter of the tests"
    )


def pytest_generate_tests(metafunc):
    if "variant" in metafunc.fixturenames:
        variants = metafunc.config.getoption("--hooks").split(",")
        metafunc.parametrize("variant", variants, scope="session")


def _suits_the_kernel(item):
    needed, barred = (
        [mark.args[0] for mark in item.iter_markers(name)]
        for name in ("kernel_has", "kernel_lacks")
    )
    if item.path.parent.name == "rdma" and not item.get_closest_marker("any_engine"):
        needed.append("module_btf")
    return all(map(kernel_has, needed)) and not any(map(kernel_has, barred))


def _runs_here(item):
    if item.get_closest_marker("own_run"):
        named = any(
            argument.partition("::")[0].endswith(item.path.name) for argument in item.config.args
        )
        if not (IN_GUEST and named):
            return False
    if item.get_closest_marker("native" if IN_GUEST else "guest_only"):
        return False
    if item.get_closest_marker("whole_matrix") and not item.config.getoption("--all"):
        return False
    needs = item.get_closest_marker("needs")
    return not needs or item.callspec.params["variant"].replace("bcc", "kprobe") in needs.args


def _share(items, turn):
    """Every guest deals them out alike. The last turn has the oldest kernel, so it takes all the
    tests that need a feature to be missing, and none that need one."""
    newer, anyone = cycle(range(_TURNS - 1)), cycle(range(_TURNS))

    def turn_of(item):
        if item.get_closest_marker("kernel_lacks"):
            return _TURNS - 1
        return next(newer if item.get_closest_marker("kernel_has") else anyone)

    return [item for item in items if turn_of(item) == turn]


def pytest_collection_modifyitems(config, items):
    chosen = list(filter(_runs_here, items))
    if config.getoption("--spread") and (turn := config.getoption("--turn")) is not None:
        chosen = _share(chosen, turn)
    chosen = list(filter(_suits_the_kernel, chosen))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = chosen
