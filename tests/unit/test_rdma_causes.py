"""From what RDMA's hooks saw to a cause and sentence. tests/rdma has the real conversations."""

import errno
from dataclasses import replace

import pytest

from cmtrace.causes import CAUSES
from cmtrace.host.rdma_ports import Gid
from cmtrace.rdma import causes, mad, qp_causes, recovery, resources
from cmtrace.rdma.decode import HookRecord, Peer, Qp, Resource
from cmtrace.rdma.end import End, Failure
from cmtrace.rdma.outages import Outages
from tests.rdma import mads

CLIENT = End(1, role="client", laddr="192.0.2.1", lport=40000, raddr="192.0.2.2", rport=7000)
SERVER = End(2, role="server", laddr="192.0.2.2", lport=7000, raddr="192.0.2.1", rport=40000)
S = 10**9
ROCE = [
    Gid(0, "fe80::1", "RoCE v2", "eth0"),
    Gid(1, "::ffff:192.0.2.1", "RoCE v1", "eth0"),
    Gid(2, "::ffff:192.0.2.1", "RoCE v2", "eth0"),
]
INFINIBAND = [Gid(0, "fe80::2:c903:0:1", "IB", None)]
PEER = "::ffff:192.0.2.2"


def refusal(reason, data=b""):
    message = mad.decode(mads.reject(mads.build("REQ"), reason, data=data))
    return causes.of_refusal(CLIENT, message, sent=False)


def step(end, name, way=None):
    return causes.of_address_error(end, "binding", -getattr(errno, name), way)


def change(name, rgid, index, table=ROCE):
    end = End(3, "verbs", device="mlx5_0", device_port=1, rgid=rgid)
    qp = Qp(b"", 0, 17, "RC", "RTR", 0, None, Peer(18, 0, rgid, index))
    return qp_causes.of_change(end, -getattr(errno, name), qp, table, lambda end: None)


def outage(begin, failure=None, mend=lambda outages: None):
    """It begins at 1 s, and the end finishes at 3 s."""
    end = replace(CLIENT, device="mlx5_0", device_port=1, lgid=ROCE[2].gid, gid_index=2)
    begin(outages := Outages())
    mend(outages)
    return outages.explain(end, failure, 3 * S)


def port_down(outages):
    outages.port_down("mlx5_0", 1, "eth0", S)


def memory(name, size, pinned, limit):
    record = HookRecord("memory_pinned", 0, 0, status=-getattr(errno, name))
    return resources.of_request(record, Resource(b"", 0, size, pinned, limit, 0, 0))


# fmt: off
CASES = [
    (refusal(8), "no_listener", "nothing listens on port 7000 for RDMA on the peer's device"),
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
    (step(replace(CLIENT, netdev="eth1"), "ETIMEDOUT", "eth0"), "no_neighbor",
     "the next hop to 192.0.2.2 did not answer on eth1, which has the source address 192.0.2.1; "
     "the route to it is on eth0"),
    (causes.of_taken_port(SERVER, -errno.EADDRNOTAVAIL, ["0.0.0.0"]), "address_in_use",
     "port 7000 is held on 0.0.0.0"),
    (causes.of_taken_port(End(3), -errno.EADDRNOTAVAIL, []), "ports_exhausted",
     "every port of net.ipv4.ip_local_port_range is held for RDMA"),
    (step(SERVER, "EADDRNOTAVAIL"), "address_unavailable", "this host does not have 192.0.2.2"),
    (step(SERVER, "EACCES"), "not_permitted", "the process may not bind port 7000"),
    (step(SERVER, "EINVAL"), None, "binding failed: invalid argument"),
    (causes.of_failed_send(replace(CLIENT, device="rxe0", send_status=2), "REQ", None),
     "local_error", "rxe0 could not send the REQ: status 2 (local QP operation error)"),
    (causes.of_failed_send(replace(CLIENT, send_status=20), "REQ", None), "no_reply",
     "no answer to the REQ"),
    (causes.of_silence(replace(CLIENT, acknowledged=True), "REQ", 15, None), "slow_accept",
     "the peer has the REQ, and its application has not answered"),
    (change("ENODATA", PEER, 9), "bad_gid",
     "port 1 of mlx5_0 has no GID at index 9; it has 2 (192.0.2.1, RoCE v2), "
     "1 (192.0.2.1, RoCE v1) for this peer"),
    (change("EINVAL", "2001:db8::2", 2), "bad_gid",
     "GID 2 (192.0.2.1, RoCE v2) is IPv4, and the peer's is IPv6; port 1 of mlx5_0 has no IPv6 GID "
     "for this peer"),
    (change("EINVAL", None, None), "bad_gid",
     "it names no GID, which RoCE needs; port 1 of mlx5_0 has 2 (192.0.2.1, RoCE v2)"),
    (change("EINVAL", None, 2), "bad_gid",
     "the peer's GID is all zeroes: check the GID index there"),
    (change("EINVAL", PEER, 2), None, "moving the queue pair to RTR failed: invalid argument"),
    (change("EINVAL", None, None, INFINIBAND), None,
     "moving the queue pair to RTR failed: invalid argument"),
    (outage(port_down), "port_down", "port 1 of mlx5_0 (eth0) went down 2.00 s earlier"),
    (outage(lambda o: o.gid_removed("mlx5_0", 1, ROCE[2], S)), "address_removed",
     "the address 192.0.2.1 of eth0 was removed 2.00 s earlier"),
    (outage(port_down, refusal(3)), "rejected", "NO_RESOURCES: the peer is short of resources"),
    (outage(port_down, Failure("transport_error", "it gave up"),
            lambda o: o.port_up("mlx5_0", 1, 2 * S)), "transport_error",
     "it gave up; port 1 of mlx5_0 (eth0) was down for 1.00 s, until 1.00 s earlier"),
    (memory("ENOMEM", 1 << 20, 7 << 20 | 1 << 19, 8 << 20), "resource_limit",
     "it could not register 1.0M of memory: RLIMIT_MEMLOCK is 8.0M, and 7.5M is pinned already"),
    (memory("ENOMEM", 1 << 20, 0, 8 << 20), "resource_limit",
     "it could not register 1.0M of memory: cannot allocate memory"),
    (recovery.of_login(0x4184, "nqn.h"), "login_refused",
     "the NVMe target does not allow the host nqn.h (status 0x4184)"),
    (recovery.of_login(0x370, "nqn.s"), "transport_error", "NVMe's Connect command got no answer"),
]
# fmt: on


@pytest.mark.parametrize(("failure", "cause", "sentence"), CASES, ids=[case[1] for case in CASES])
def test_cause_and_sentence(failure, cause, sentence):
    assert (failure.cause, failure.detail) == (cause, sentence)


def test_the_table_has_every_cause_of_rdma():
    of_rdma = {name for name, cause in CAUSES.items() if "rdma" in cause.protocols}
    assert {cause for _, cause, _ in CASES} == of_rdma | {None}


@pytest.mark.parametrize(
    "elsewhere",
    [
        lambda outages: outages.port_down("mlx5_0", 2, "eth1", S),
        lambda outages: outages.port_down("mlx5_1", 1, "eth2", S),
        lambda outages: outages.gid_removed("mlx5_0", 1, ROCE[0], S),
        lambda outages: outages.gid_removed("mlx5_0", 1, ROCE[2]._replace(place=7), S),
    ],
)
def test_anothers_outage_leaves_a_close_healthy(elsewhere):
    assert outage(elsewhere) is None
