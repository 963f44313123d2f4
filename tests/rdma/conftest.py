"""One fabric and one tracer serve all tests. Each test has a port of its own."""

import subprocess
from contextlib import ExitStack, closing

import pytest

from cmtrace.errors import Unavailable
from tests.rdma import fabric, tracing
from tests.rdma.librdmacm import Id
from tests.rdma.verbs import QueuePair


@pytest.fixture(scope="session")
def refusal_without_modules():
    """What a trace raised before the fabric was built."""
    fabric.remove()
    with pytest.raises(Unavailable) as refusal:
        tracing.Trace()
    return refusal.value


@pytest.fixture(scope="session", autouse=True)
def roce(refusal_without_modules):
    fabric.build()


@pytest.fixture(scope="session")
def trace(roce):
    with tracing.Trace(events="all", phases=tracing.ENGINE != "bcc") as shared:
        yield shared
    assert not shared.matching(event="lost")


@pytest.fixture(scope="session", autouse=True)
def unanswered(trace):
    """The kernel takes 98 s to give up on it, so it starts first and test_timeouts.py ends it."""
    with Id() as client:
        yield client.connect(fabric.SILENT, next(tracing.ports))


@pytest.fixture
def port():
    return next(tracing.ports)


@pytest.fixture
def keep():
    """Closes what it is given, at the end of the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def new_id(keep):
    return lambda *arguments: keep(Id(*arguments))


@pytest.fixture
def new_qp(keep):
    def make(*arguments):
        # An older Soft-RoCE gives its last number again if it is free, and tests go by it.
        with QueuePair(*arguments):
            return keep(QueuePair(*arguments))

    return make


@pytest.fixture
def rail():
    with fabric.second_rail() as made:
        yield made


@pytest.fixture
def far(keep):
    return keep(closing(fabric.FarHost()))


@pytest.fixture
def spawn():
    processes = []

    def start(command):
        processes.append(subprocess.Popen(command.split()))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
