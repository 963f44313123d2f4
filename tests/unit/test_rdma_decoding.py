"""Messages come from the network, so any bytes must decode."""

import struct

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from cmtrace.guide import explain
from cmtrace.rdma import causes, consumers, mad, vocabulary
from cmtrace.rdma.end import End
from tests.rdma import mads

NVME, RDS = 4420, 18634
SERVICE_IDS = st.sampled_from([0x0106_0000 | NVME, 0x0106_0000 | RDS, 0x0111_0001, 1 << 60])


@st.composite
def datagrams(draw):
    """Random bytes would almost never have a known attribute or service id."""
    raw = bytearray(draw(st.binary(min_size=mad.SIZE, max_size=mad.SIZE)))
    if draw(st.integers(0, 9)):
        raw[16:18] = draw(st.integers(0x0F, 0x1B)).to_bytes(2, "big")
    if draw(st.booleans()):
        raw[32:40] = draw(SERVICE_IDS).to_bytes(8, "big")
        raw[40:42] = raw[164:166] = bytes([0, draw(st.sampled_from([0x40, 0x60]))])
    elif draw(st.booleans()):
        raw[34:36] = draw(st.integers(0, 36)).to_bytes(2, "big")
    return bytes(raw)


@seed(5)
@settings(max_examples=1500, deadline=None, database=None)
@given(datagrams(), st.sampled_from([NVME, RDS, 1, None]))
def test_any_256_bytes_decode_or_are_unknown(raw, port):
    message = mad.decode(raw)

    known = {number: name for name, number in mads.ATTRIBUTES.items()}
    assert message.name == known.get(int.from_bytes(raw[16:18], "big"), "UNKNOWN")
    assert raw.endswith(message.private_data)
    assert (message.summary or "").isprintable()
    if message.name in ("REJ", "SIDR_REP") and message.refuses:
        detail = causes.of_refusal(End(1, role="client", rport=port), message, sent=False).detail
        assert detail.isascii()
        assert detail.isprintable()


@pytest.mark.parametrize("name", mads.ATTRIBUTES)
def test_private_data_is_in_no_other_field(name):
    size = {"REQ": 92, "MRA": 222, "REJ": 148, "REP": 196, "RTU": 224, "DREQ": 220, "DREP": 224}
    size |= {"SIDR_REQ": 216, "SIDR_REP": 136, "LAP": 168, "APR": 148}
    head, secret = mads.build(name, fields={9: b"\xfe"})[: -size[name]], b"k" * size[name]

    with_secret, without = mad.decode(head + secret), mad.decode(head + bytes(len(secret)))
    assert with_secret.private_data == secret
    assert with_secret._replace(private_data=b"") == without._replace(private_data=b"")


def test_a_request_has_its_addresses_apart_from_the_applications_data():
    request = mad.decode(mads.request("192.0.2.7", "192.0.2.1", 0x0106_1144, 77, data=b"hello"))

    assert request.addresses == ("192.0.2.7", 40000, "192.0.2.1", NVME)
    assert (request.sender_id, request.receiver_id, request.sender_qpn) == (77, 0, 77)
    assert request.private_data.rstrip(b"\0") == b"hello"


@pytest.mark.parametrize(
    ("reason", "ari", "words"),
    [
        (12, bytes.fromhex("fe80" + "00" * 13 + "01"), "it offers GID fe80::1"),
        (24, bytes(8) + bytes.fromhex("fe80" + "00" * 13 + "02"), "it offers GID fe80::2"),
        (25, b"\xfe\x80", "ARI fe80"),
        (26, b"\x50", "it offers MTU 4096"),
        (8, b"", None),
    ],
)
def test_the_ari_is_read_by_its_reason(reason, ari, words):
    assert mad.decode(mads.reject(mads.build("REQ"), reason, ari)).ari == words


@pytest.mark.parametrize(
    ("port", "module", "reject", "words"),
    [
        (NVME, None, struct.pack("<HH", 0, 8), "the NVMe target refused I/O queue 3: invalid ORD"),
        (1, "nvme_rdma", b"\0\0\6\0", "the NVMe target refused I/O queue 3: no resources"),
        (
            RDS,
            None,
            b"\1\0\0\0",
            "RDS refused with code 1, which it sends when both ends connect at once, for a stale "
            "connection, when it cannot make one, and for another protocol version",
        ),
        (None, None, b"\xc2\0\0\0\0\1\0\6", "the SRP target refused the login: the channel limit"),
        (NVME, None, b"", None),
        (NVME, None, struct.pack("<HH", 1, 8), None),
        (1, None, struct.pack("<HH", 0, 8), None),
        (1, None, b"\1\0\0\0", None),
    ],
)
def test_known_consumers_reasons(port, module, reject, words):
    request = struct.pack("<HHHH", 0, 3, 128, 127)
    said = consumers.refusal(port, module, request, reject.ljust(148, b"\0"))

    assert said.startswith(words) if words else said is None


def test_every_reject_reason_is_explained_by_number_and_name():
    for number in [*range(1, 34), 35]:
        [entry] = explain.lookup(f"rej {number}")
        name = vocabulary.REJECT_REASONS[number].name
        assert entry.title.startswith(f"REJ {number} {name}")
        assert entry.check
        assert entry in explain.lookup(name)
        assert entry in explain.lookup(f"IB_CM_REJ_{name}")


@pytest.mark.parametrize(
    ("word", "titles"),
    [
        ("UNREACHABLE", ["UNREACHABLE (an rdma_cm event)"]),
        ("RDMA_CM_EVENT_ADDR_ERROR", ["ADDR_ERROR (an rdma_cm event)"]),
        ("mra_req_sent", ["MRA_REQ_SENT (an RDMA CM state)"]),
        ("rej", ["REJ (an RDMA CM message)"]),
        ("listen", ["LISTEN (a TCP state)", "LISTEN (an RDMA CM state)"]),
        ("rejected", ["rejected (RDMA)", "REJECTED (an rdma_cm event)"]),
        ("28", ["ENOSPC (errno 28)"]),
        ("rej 34", []),
    ],
)
def test_a_word_gives_each_of_its_meanings(word, titles):
    assert [entry.title for entry in explain.lookup(word)] == titles
