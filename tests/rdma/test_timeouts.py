"""Silence. This file comes last, as its last test waits for a request made before the first."""

import errno

import pytest

from tests.rdma import mads
from tests.rdma.fabric import FAR, HERE, SILENT
from tests.rdma.librdmacm import TCP, Told
from tests.rdma.tracing import ENGINE, pick

pytestmark = pytest.mark.guest_only

#: BCC sees neither what the application is told, nor each resend.
TIMED_OUT = None if ENGINE == "bcc" else "ETIMEDOUT"


def sends(count):
    return [0] if ENGINE == "bcc" else [*range(count)]


@pytest.fixture
def accepted(new_id, keep, far, port):
    """The server's end of a connection from a far host that allows it two quick resends."""
    listener = new_id().listen(HERE, port)
    far.send(mads.request(FAR, HERE, TCP << 16 | port, sender=port))
    server = keep(listener.next_request())
    server.accept()
    return server


@pytest.mark.any_engine
def test_a_reply_that_is_never_confirmed(trace, accepted, port):
    assert accepted.told() == Told("UNREACHABLE", -errno.ETIMEDOUT)

    close = trace.only(event="close", port=port)
    assert pick(close, "cause", "errno", "raddr") == ("no_reply", TIMED_OUT, FAR)
    assert close["detail"] == "no answer to 3 REPs"


@pytest.mark.any_engine
def test_disconnect_timeout(trace, accepted, far, port):
    far.send(mads.answer("RTU", far.receive("REP"), sender=port))
    assert accepted.told() == Told("ESTABLISHED")
    accepted.disconnect()
    assert accepted.told() == Told("DISCONNECTED", -errno.ETIMEDOUT)

    close = trace.only(event="close", port=port)
    assert pick(close, "cause", "errno", "closed_by") == (
        "disconnect_timeout",
        TIMED_OUT,
        "local",
    )
    assert [event["retries"] for event in trace.matching(message="DREQ", port=port)] == sends(3)


def test_a_resend_shows_when_it_happens(trace, new_id, far, port):
    new_id().connect(FAR, port)
    assert far.receive("REQ") == far.receive("REQ")

    trace.wait(message="REQ", port=port, retries=1)
    assert not trace.matching(event="connect", port=port)


@pytest.mark.any_engine
def test_no_reply(trace, unanswered):
    assert unanswered.told(patience_s=150) == Told("UNREACHABLE", -errno.ETIMEDOUT)

    connect = trace.only(event="connect", raddr=SILENT)
    assert pick(connect, "cause", "errno", "retries") == ("no_reply", TIMED_OUT, 15)
    requests = trace.matching(message="REQ", conn=connect["conn"])
    assert [request["retries"] for request in requests] == sends(16)
