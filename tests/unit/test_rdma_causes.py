"""From what RDMA's hooks saw to a cause and sentence. tests/rdma has the real conversations."""

import errno

import pytest

from cmtrace.causes import CAUSES
from cmtrace.rdma import causes, mad
from cmtrace.rdma.end import End
from tests.rdma import mads

CLIENT = End(1, role="client", laddr="192.0.2.1", lport=40000, raddr="192.0.2.2", rport=7000)
SERVER = End(2, role="server", laddr="192.0.2.2", lport=7000, raddr="192.0.2.1", rport=40000)


def refusal(reason, data=b""):
    message = mad.decode(mads.reject(mads.build("REQ"), reason, data=data))
    return causes.of_refusal(CLIENT, message, sent=False)


def step(end, name, holders=()):
    return causes.of_address_error(end, "binding", -getattr(errno, name), holders)


# fmt: off
CASES = [
    (refusal(8), "no_listener", "nothing listens on port 7000 for RDMA"),
    (refusal(4), "abandoned", "the peer gave up before the connection was complete"),
    (refusal(10), "stale_connection",
     "STALE_CONN: the peer still has a connection with this QP number or communication id"),
    (refusal(28, b"busy"), "consumer_reject",
     "the peer's application refused, with data that --private-data shows"),
    (refusal(28), "consumer_reject",
     "the peer gave no reason: its application refused, or listens on another address"),
    (refusal(3), "rejected", "NO_RESOURCES: the peer is short of resources"),
    (refusal(999), "rejected", "the peer refused with the unknown reason 999"),
    (causes.of_unoffered_request(SERVER, -errno.EINVAL, ["192.0.2.3 (rping, pid 7)"]),
     "listener_mismatch",
     "port 7000 has a listener on 192.0.2.3 (rping, pid 7), not for this address and QP type"),
    (causes.of_unoffered_request(SERVER, -errno.ECONNABORTED, []), "no_listener",
     "the listener on port 7000 was closing"),
    (causes.of_full_queue(SERVER, 4), "accept_queue_full",
     "the backlog of 4 on port 7000 was full, so the request was dropped unanswered"),
    (causes.of_silence(CLIENT, "REQ", 15, "ETIMEDOUT"), "no_reply", "no answer to 16 REQs"),
    (causes.of_silence(CLIENT, "DREQ", 0, None), "disconnect_timeout", "no answer to the DREQ"),
    (causes.of_neighbor_change(CLIENT), "neighbor_changed",
     "the MAC address of 192.0.2.2 changed or was dropped; nothing timed out"),
    (causes.of_abandonment(CLIENT), "abandoned", "the application closed before the peer answered"),
    (causes.DEVICE_REMOVED, "device_removed", "the RDMA device was removed"),
    (step(CLIENT, "ETIMEDOUT"), "no_neighbor", "the next hop to 192.0.2.2 did not answer"),
    (step(CLIENT, "ENETUNREACH"), "no_route", "there is no route to 192.0.2.2"),
    (step(CLIENT, "ENODEV"), "no_rdma_device", "no RDMA device serves the interface for 192.0.2.2"),
    (step(SERVER, "EADDRINUSE", ["0.0.0.0"]), "address_in_use", "port 7000 is held on 0.0.0.0"),
    (step(SERVER, "EADDRNOTAVAIL"), "address_unavailable", "this host does not have 192.0.2.2"),
    (step(SERVER, "EACCES"), "not_permitted", "the process may not bind port 7000"),
    (step(SERVER, "EINVAL"), None, "binding failed: invalid argument"),
]
# fmt: on


@pytest.mark.parametrize(("failure", "cause", "sentence"), CASES, ids=[case[1] for case in CASES])
def test_cause_and_sentence(failure, cause, sentence):
    assert (failure.cause, failure.detail) == (cause, sentence)


def test_the_table_has_every_cause_of_rdma():
    of_rdma = {name for name, cause in CAUSES.items() if "rdma" in cause.protocols}
    assert {cause for _, cause, _ in CASES} == of_rdma | {None}
