"""Each cause, provoked for real, beside what the application was told."""

import errno
import os
import signal

import pytest

from tests.rdma import fabric, mads
from tests.rdma.fabric import ABSENT, FAR, HERE, HERE_TOO, NETDEV, PLAIN
from tests.rdma.librdmacm import UDP, Told, join
from tests.rdma.tracing import owner, pick

pytestmark = pytest.mark.guest_only


def refusal(trace, port):
    """Both ends are on this host, so both must give the same cause."""
    connect, reject = trace.only(event="connect", port=port), trace.only(event="reject", port=port)
    same = ("ok", "cause", "reject_reason")
    assert pick(connect, *same) == pick(reject, *same)
    assert pick(connect, "ok", "errno", "pid") == (False, None, owner(os.getpid()))
    assert pick(connect, "laddr", "lport") == pick(reject, "raddr", "rport")
    return connect, reject


@pytest.mark.any_engine
def test_no_listener(trace, new_id, port):
    assert new_id().connect(HERE, port).told() == Told("REJECTED", 8)

    connect, reject = refusal(trace, port)
    assert pick(connect, "cause", "reject_reason") == ("no_listener", 8)
    assert pick(reject, "pid", "comm", "netdev") == (None, None, NETDEV)


def test_listener_mismatch(trace, new_id, port):
    new_id().listen(HERE_TOO, port)
    assert new_id().connect(HERE, port).told() == Told("REJECTED", 28)

    connect, reject = refusal(trace, port)
    assert pick(connect, "cause", "reject_reason") == ("listener_mismatch", 28)
    assert HERE_TOO in connect["detail"]
    assert f"pid {os.getpid()}" in connect["detail"]
    assert reject["pid"] is None


@pytest.mark.parametrize("how", ["reject", "close"])
@pytest.mark.any_engine
def test_consumer_reject(trace, new_id, keep, port, how):
    listener = new_id().listen(HERE, port)
    client = new_id().connect(HERE, port)
    getattr(keep(listener.next_request()), how)()
    assert client.told() == Told("REJECTED", 28)

    connect, reject = refusal(trace, port)
    assert pick(connect, "cause", "reject_reason") == ("consumer_reject", 28)
    assert reject["pid"] == owner(os.getpid())


@pytest.mark.any_engine
def test_no_listener_for_datagrams(trace, new_id, port):
    assert new_id(UDP).connect(HERE, port).told() == Told("UNREACHABLE", 1)

    assert refusal(trace, port)[0]["cause"] == "no_listener"


@pytest.mark.any_engine
def test_consumer_reject_for_datagrams(trace, new_id, keep, port):
    listener = new_id(UDP).listen(HERE, port)
    client = new_id(UDP).connect(HERE, port)
    keep(listener.next_request()).reject()
    assert client.told() == Told("UNREACHABLE", 2)

    assert refusal(trace, port)[0]["cause"] == "consumer_reject"


@pytest.mark.any_engine
def test_stale_connection(trace, new_id, keep, port):
    listener = new_id().listen(HERE, port)
    first, second = new_id().connect(HERE, port), new_id()
    keep(join(listener, first))
    second.qpn = first.qpn
    assert second.connect(HERE, port).told() == Told("REJECTED", 10)

    assert trace.only(event="connect", port=port, ok=False)["cause"] == "stale_connection"
    assert trace.only(event="reject", port=port)["cause"] == "stale_connection"


@pytest.mark.any_engine
def test_rejected_with_an_ari(trace, new_id, far, port):
    client = new_id().connect(FAR, port)
    far.send(mads.reject(far.receive("REQ"), 26, ari=bytes([2 << 4])))
    assert client.told() == Told("REJECTED", 26)

    connect = trace.only(event="connect", port=port)
    assert pick(connect, "cause", "reject_name") == ("rejected", "INVALID_MTU")
    assert connect["detail"].endswith("it offers MTU 512")


@pytest.mark.any_engine
def test_abandoned(trace, new_id, keep, port):
    listener = new_id().listen(HERE, port)
    client = new_id().connect(HERE, port)
    server = keep(listener.next_request())
    client.close()
    trace.wait(event="accept", port=port)
    with pytest.raises(OSError, match="rdma_accept"):
        server.accept()

    accept = trace.only(event="accept", port=port)
    assert pick(accept, "ok", "cause", "reject_reason") == (False, "abandoned", 4)
    assert pick(trace.only(event="connect", port=port), "cause", "errno") == ("abandoned", None)
    assert trace.only(message="REJ", direction="sent", port=port)["role"] == "client"


def test_accept_queue_full(trace, new_id, keep, port):
    listener = new_id().listen(HERE, port, backlog=1)
    first = new_id().connect(HERE, port)
    trace.wait(function="RDMA_CM_EVENT_CONNECT_REQUEST", port=port)
    second = new_id().connect(HERE, port)
    [reject, *_] = trace.wait(event="reject", port=port)
    keep(join(listener, first))
    keep(join(listener, second))

    assert pick(reject, "cause", "rport", "pid") == ("accept_queue_full", second.port, os.getpid())
    assert "backlog of 1" in reject["detail"]
    late = trace.only(event="connect", lport=second.port, port=port)
    assert pick(late, "ok", "cause") == (True, "accept_queue_full")
    assert late["retries"] == len(trace.matching(event="reject", port=port))
    assert not trace.matching(message="REJ", port=port)


@pytest.mark.parametrize(
    ("address", "error", "cause"),
    [(PLAIN, errno.ENODEV, "no_rdma_device"), (ABSENT, errno.ETIMEDOUT, "no_neighbor")],
)
def test_an_address_that_does_not_resolve(trace, new_id, port, address, error, cause):
    assert new_id().resolve_address(address, port, timeout_ms=200) == Told("ADDR_ERROR", -error)

    connect = trace.only(event="connect", port=port)
    assert pick(connect, "cause", "errno") == (cause, errno.errorcode[error])
    assert pick(connect, "laddr", "raddr", "handshake_ns") == (None, address, None)


@pytest.mark.parametrize(
    ("address", "cause"),
    [(HERE, "address_in_use"), (ABSENT, "address_unavailable"), (PLAIN, "no_rdma_device")],
)
def test_an_address_that_cannot_be_bound(trace, new_id, port, address, cause):
    new_id().listen(HERE, port)
    with pytest.raises(OSError, match="rdma_bind_addr") as failure:
        new_id().bind(address, port)

    listen = trace.only(event="listen", port=port, ok=False)
    assert pick(listen, "cause", "laddr") == (cause, address)
    assert listen["errno"] == errno.errorcode[failure.value.errno]
    assert (f"pid {os.getpid()}" in listen["detail"]) == (cause == "address_in_use")


def test_no_route(trace, new_id, port):
    with pytest.raises(OSError, match="ENETUNREACH"):
        new_id().resolve_address("203.0.113.1", port)

    connect = trace.only(event="connect", port=port)
    assert pick(connect, "cause", "errno", "raddr") == ("no_route", "ENETUNREACH", "203.0.113.1")


def test_not_permitted(trace, spawn):
    server = spawn(f"setpriv --bounding-set=-net_bind_service rping -s -a {HERE} -p 81")
    assert server.wait(60) != 0

    listen = trace.only(event="listen", pid=server.pid)
    assert pick(listen, "cause", "errno", "port") == ("not_permitted", "EACCES", 81)


def test_neighbor_changed(trace, new_id, port):
    moved = "192.0.2.103"
    fabric.shell(f"ip neighbor replace {moved} lladdr 02:00:00:00:00:67 dev {NETDEV}")
    client = new_id().connect(moved, port)
    fabric.shell(f"ip neighbor replace {moved} lladdr 02:00:00:00:00:68 dev {NETDEV}")
    assert client.told() == Told("UNREACHABLE", -errno.ETIMEDOUT)
    client.close()

    connect = trace.only(event="connect", port=port)
    assert pick(connect, "cause", "errno") == ("neighbor_changed", "ETIMEDOUT")


def test_device_removed(trace, spawn, port):
    address = "198.51.100.129"
    fabric.shell(f"""
        ip link add gone0 up type veth peer name gone1; ip link set gone1 up
        ip address add {address}/25 dev gone0; rdma link add rxe1 type rxe netdev gone0
    """)
    # Without -C it pings for ever; stopped, it leaves the processor to the rest.
    programs = [spawn(f"rping -s -a {address} -p {port}")]
    trace.wait(event="listen", port=port)
    programs.append(spawn(f"rping -c -a {address} -p {port}"))
    trace.wait(function="RDMA_CM_EVENT_ESTABLISHED", port=port)
    for program in programs:
        program.send_signal(signal.SIGSTOP)
    removal = spawn("rdma link delete rxe1")

    closes = trace.wait(3, event="close", port=port)
    for program in programs:
        program.kill()
    assert removal.wait(60) == 0
    fabric.shell("ip link delete gone0")
    # The end that is told first disconnects, and the other may hear of that first.
    local = [pick(close, "cause", "device") for close in closes if close["closed_by"] == "local"]
    assert local in ([("device_removed", "rxe1")] * count for count in (2, 3))
    trace.catch_up()
    assert trace.matching(event="close", port=port) == closes
