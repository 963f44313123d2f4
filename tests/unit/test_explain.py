"""`explain`, for the messages that people paste."""

import pytest

from cmtrace.causes import CAUSES
from cmtrace.guide import messages
from cmtrace.guide.explain import HARMLESS, lookup_message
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
# fmt: on


@pytest.mark.parametrize(
    ("title", "message"), [(title, each) for title in PASTED for each in PASTED[title]]
)
def test_a_message_leads_to_its_meaning(title, message):
    assert lookup_message(message)[0].title.startswith(title)


@pytest.mark.parametrize("message", ["10.0.0.1:502", "pid 5021", "please close the door", ""])
def test_what_is_no_error_has_no_meaning(message):
    assert lookup_message(message) == []


def test_every_wording_names_real_causes():
    for wording in (*messages.WORDINGS, *messages.VAGUE):
        assert set(wording.causes.split()) <= CAUSES.keys()


@pytest.mark.parametrize("word", HARMLESS)
def test_the_harmless_words(word):
    assert [entry.title for entry in lookup_message(word)] == [f"{word} (a harmless failure)"]


def test_the_command_takes_a_message_without_quotes_and_admits_what_it_cannot_see():
    assert "peer_reset (TCP)" in cmtrace("explain", "connection", "reset", "by", "peer").stdout
    assert "does not see name lookups" in " ".join(
        cmtrace("explain", "no such host").stdout.split()
    )
