"""`explain`, for the messages that people paste."""

import re

import pytest

from cmtrace.causes import CAUSES
from cmtrace.guide import messages
from cmtrace.guide.explain import HARMLESS, lookup_message
from cmtrace.rdma.completions import STATUSES
from tests.program import cmtrace

# fmt: off
PASTED = {
    "ECONNRESET": [
        "connection reset by peer", '"Connection Reset By Peer"', "Error: read ECONNRESET",
        "java.net.SocketException: Connection reset",
        "recv() failed (104: Connection reset by peer) while reading response header from upstream",
    ],
    "ECONNREFUSED": [
        "Connection refused", "dial tcp 10.0.0.1:502: connect: connection refused", "[Errno 111]",
        'psql: error: connection to server at "db" (10.0.0.1), port 5432 failed: '
        "Connection refused\n\tIs the server running on that host?",
    ],
    "EPIPE": ["broken pipe", "BrokenPipeError: [Errno 32] Broken pipe"],
    "EMFILE": ["accept4() failed (24: Too many open files)"],
    "ENFILE": ["too many open files in system"],
    "EADDRINUSE": ["listen tcp :80: bind: address already in use"],
    "ETIMEDOUT": ["Connection timed out"],
    "close_wait": ["CLOSE_WAIT", "tcp 1 0 10.0.0.1:80 10.0.0.2:4000 CLOSE-WAIT"],
    "A time-out": ["i/o timeout", "context deadline exceeded"],
    "A connect timed out": [
        "dial tcp 10.0.0.1:443: i/o timeout", "java.net.SocketTimeoutException: connect timed out",
        "upstream timed out (110: Connection timed out) while connecting to upstream",
    ],
    "No answer came": [
        "read tcp 10.0.0.1:1->10.0.0.2:2: i/o timeout", "Read timed out. (read timeout=5)",
        "upstream timed out (110: Connection timed out) while reading response header",
    ],
    "The peer closed": [
        "socket hang up", "upstream prematurely closed", "curl: (52) Empty reply from server",
        "server closed the connection unexpectedly", 'Get "http://web/": EOF',
    ],
    "HTTP 502": ["502", "502 Bad Gateway", '"GET / HTTP/1.1" 502 157'],
    "HTTP 504": ["504"],
    "A name lookup": [
        "curl: (6) Could not resolve host: nope.test", "getaddrinfo ENOTFOUND db",
        "dial tcp: lookup db on 10.0.0.53:53: read udp 10.0.0.1:1: connection refused",
    ],
    "A TLS error": ["x509: certificate signed by unknown authority", "SSLHandshakeException"],
}
COMPLETIONS = {
    4: ["Local protection on mlx5_0:1/IB (synd 0x4 vend 0x51 hw_synd 0/2)"],
    5: ["WR flushed", "iser: task_rsp failure: WR flushed (5) vend_err 0xf9"],
    6: ["memory bind operation error"],
    10: ["Remote access error on mlx5_0:1/IB (synd 0x13 vend 0x88)"],
    12: [
        "status 12", "status=12", "wc status 12", "12", "cq completion failed status 12",
        "NCCL WARN NET/IB : Got completion with error 12, opcode 1, len 0, vendor err 129",
        "NET/IB : Got completion from peer 192.0.2.1<5486> with error 12, opcode 0, vendor err 5",
        "NET/IB : Got completion from peer 192.0.2.1<5486> with status=12 opcode=0 len=0",
        "NET/IB: Got completion from peer 192.0.2.1<5486> with status=IBV_WC_RETRY_EXC_ERR(12) "
        "opcode=IBV_WC_SEND(0) vendor_err=129 hca mlx5_0",
        " Completion with error at client\n Failed status 12: wr_id 0 syndrom 0x81",
        "Failed status-transport retry counter exceeded (12): wr_id 0 syndrom 0x81",
        "Transport retry count exceeded on mlx5_0:1/RoCE (synd 0x15 vend 0x81 hw_synd 0/0)",
        "error polling LP CQ with status RETRY EXCEEDED ERROR status number 12 for wr_id 5756",
        "nvme nvme0: SEND for CQE 0x1f failed with status transport retry counter exceeded (12)",
    ],
    13: [
        "completion 13", "rnr", "13", "RNR retry count exceeded", "send: RNR_RETRY_EXC_ERR",
        "Error on QP 0x6b10 wqe[57]: Receive-no-ready retry count exceeded (synd 0x16 vend 0x87)",
        "error polling HP CQ with status RECEIVER NOT READY RETRY EXCEEDED ERROR status number 13",
    ],
    16: ["operation aborted"],
    21: ["nvme nvme0: RECV for CQE 0x1f failed with status general error (21)"],
}
NO_COMPLETIONS = [
    "exit status 12", "HTTP status 12", "job completion status 12", "-12", "errno 12", "5", "wc 24",
    "vendor err 12", "syndrom 0x12", "ib_write_bw: exit status 12", "wc failed with exit status 1",
    "nvme nvme0: Connect rejected: status 8 (invalid service ID).",
    "rdma: RDMA_CM_EVENT_REJECTED, status 12", "NCCL: fatal error in rank", "db: fatal error (19)",
    "vpn: remote access error", "upload: retry exceeded error", "parser: FATAL_ERR",
    "Got completion with error 120, vendor err 12", "mlx5_0: rnr retry 7", "wc status 0 wr_id 1",
]
SET_UP = {
    "resource_limit": [
        "NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
        "ibv_reg_mr(address=0x7f00, length=4096, access=0xf) failed: Cannot allocate memory",
        "Couldn't allocate MR", "libibverbs: Warning: RLIMIT_MEMLOCK is 32768 bytes.",
    ],
    "bad_gid": [
        "ibv_modify_qp failed", "Failed to modify QP to RTR", "Failed to modify QP 17 to RTR",
        "UCX ERROR ibv_modify_qp(DCI, RTR) failed : Invalid argument",
    ],
    "no_neighbor": ["Call to ibv_modify_qp failed with error Connection timed out errno 110"],
    "no_route": ["Call to ibv_modify_qp failed with error Network is unreachable"],
    "login_refused": [
        'nvme nvme0: Connect Invalid Data Parameter, subsysnqn "nqn.test"',
        "nvme nvme0: Connect for subsystem nqn.test is not allowed, hostnqn: nqn.host",
        "nvmet: connect by host nqn.host for subsystem nqn.test not allowed",
    ],
    "transport_error": ["starting error recovery", "[ 81.2] nvme nvme0: starting error recovery"],
}
# fmt: on


def titles(message):
    return [entry.title for entry in lookup_message(message)]


def statuses(message):
    return [int(n) for n in re.findall(r"completion status (\d+)", " ".join(titles(message)))]


@pytest.mark.parametrize(
    ("title", "message"), [(title, each) for title in PASTED for each in PASTED[title]]
)
def test_a_message_leads_to_its_meaning(title, message):
    assert lookup_message(message)[0].title.startswith(title)


@pytest.mark.parametrize("message", ["10.0.0.1:502", "pid 5021", "please close the door", ""])
def test_what_is_no_error_has_no_meaning(message):
    assert lookup_message(message) == []


def test_every_wording_names_real_causes():
    for wording in (*messages.WORDINGS, *messages.RDMA, *messages.VAGUE):
        assert set(wording.causes.split()) <= CAUSES.keys()


@pytest.mark.parametrize("word", HARMLESS)
def test_the_harmless_words(word):
    assert [entry.title for entry in lookup_message(word)] == [f"{word} (a harmless failure)"]


def test_the_command_takes_a_message_without_quotes_and_admits_what_it_cannot_see():
    assert "peer_reset (TCP)" in cmtrace("explain", "connection", "reset", "by", "peer").stdout
    assert "does not see name lookups" in " ".join(
        cmtrace("explain", "no such host").stdout.split()
    )


@pytest.mark.parametrize("number", range(24))
def test_a_status_is_known_by_number_name_and_words(number):
    name, text, *_ = STATUSES[number]
    for asked in (f"wc {number}", name, f"IBV_WC_{name}", f"IB_WC_{name}", text):
        assert statuses(asked) == [number]


@pytest.mark.parametrize(
    ("number", "message"), [(n, each) for n in COMPLETIONS for each in COMPLETIONS[n]]
)
def test_a_line_leads_to_its_status_and_to_what_cmtrace_cannot_see(number, message):
    assert statuses(message) == [number]
    assert "no event has their status" in lookup_message(message)[-1].meaning


@pytest.mark.parametrize("message", NO_COMPLETIONS)
def test_other_numbers_and_words_are_no_status(message):
    assert statuses(message) == []


def test_several_statuses_keep_their_order_and_share_one_note():
    log = "\n".join(f"Got completion with error {number}, opcode 0" for number in (12, 5, 5))
    assert statuses(log) == [12, 5]
    assert len(titles(log)) == 3


@pytest.mark.parametrize(("cause", "message"), [(c, each) for c in SET_UP for each in SET_UP[c]])
def test_a_failed_set_up_leads_to_its_likeliest_cause(cause, message):
    causes = [name for title in titles(message) if (name := title.split()[0]) in CAUSES]
    assert causes[0] == cause
    assert all("rdma" in CAUSES[name].protocols for name in causes)


def test_an_errno_stays_first():
    assert titles("12")[0] == "ENOMEM (errno 12)"
    assert titles("13")[0] == "EACCES (errno 13)"
    assert titles("ibv_reg_mr failed: Cannot allocate memory")[0] == "ENOMEM (errno 12)"
    assert titles("ETIMEDOUT")[1] == "firewall_drop (TCP)"
