"""The HTTP server of `serve`, on a free port of loopback."""

import gzip
import select
import socket
import threading
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest

from cmtrace.errors import CmtraceError
from cmtrace.model.batch import Health
from cmtrace.views import http
from cmtrace.views.metrics import Metrics

PATIENCE_S = 30
#: More than the kernel buffers for a client that does not read.
LARGE = 32 << 20


def application(environ, start_response):
    start_response("200 OK", [])
    return [bytes(LARGE) if environ["PATH_INFO"] == "/large" else b"page"]


@pytest.fixture
def stack(caplog):
    with ExitStack() as stack:
        yield stack
    assert not caplog.get_records("call")


def start(stack, application=application):
    """Gives a function that connects a client and sends its bytes."""
    server = stack.enter_context(closing(http.Server(application, "127.0.0.1", 0)))

    def client(request=b""):
        made = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE_S))
        made.sendall(request)
        return made

    return client


def get(path="/"):
    return f"GET {path} HTTP/1.1\r\nHost: db1\r\n\r\n".encode()


def readable(client, timeout_s):
    poller = select.poll()
    poller.register(client, select.POLLIN)
    return poller.poll(timeout_s * 1000)


def answer(client):
    """All that comes before the server hangs up."""
    chunks = []
    with suppress(ConnectionResetError):
        while chunk := client.recv(1 << 20):
            chunks.append(chunk)
    return b"".join(chunks)


def test_the_oldest_clients_make_room_for_a_scrape(stack):
    client = start(stack)
    idle = [client(b"GET /" * (number % 2)) for number in range(200)]
    assert answer(client(get())).endswith(b"page")
    gone = len(idle) + 1 - http.MAX_CLIENTS
    assert [answer(each) for each in idle[:gone]] == [b""] * gone
    assert not any(readable(each, 0) for each in idle[gone:])


def test_a_client_that_waits_for_its_page_keeps_its_place(stack, monkeypatch):
    monkeypatch.setattr(http, "MAX_CLIENTS", 2)
    begun, go_on = threading.Event(), threading.Event()

    def slow(*arguments):
        begun.set()
        go_on.wait(PATIENCE_S)
        return application(*arguments)

    client = start(stack, slow)
    clients = [client(get()) for _ in range(10)]
    assert begun.wait(PATIENCE_S)
    go_on.set()
    assert [answer(each)[-4:] for each in clients] == [b"page"] * 10


def test_idle_trickling_and_unreading_clients_time_out(stack, monkeypatch):
    client = start(stack)
    unreading = client(get("/large"))
    assert readable(unreading, PATIENCE_S)
    monkeypatch.setattr(http, "TIMEOUT_S", 0.5)
    idle, trickling = client(), client(b"GET /")
    with pytest.raises(ConnectionError):
        for _ in range(PATIENCE_S * 100):
            trickling.sendall(b"a")
            readable(trickling, 0.01)
    assert answer(idle) == b"" and len(answer(unreading)) < LARGE


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (get("/" + "a" * 65_536), b" 431 "),
        (b"POST / HTTP/1.1\r\nHost: db1\r\nContent-Length: 1000000\r\n\r\n", b" 413 "),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", b" 400 "),
        (get() * 100, b" 200 "),
    ],
    ids=["headers", "body", "junk", "pipelined"],
)
def test_a_connection_gets_one_answer(stack, sent, status):
    received = answer(start(stack)(sent))
    assert status in received[:20] and received.count(b"\r\nDate: ") == 1


def test_a_failure_to_listen_names_the_remedy(stack):
    taken = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    with pytest.raises(CmtraceError, match=r"\(Address already in use\): stop what has it, or"):
        http.Server(application, "127.0.0.1", taken)


@pytest.mark.parametrize("ending", ["finish", "abandon"])
def test_metrics_are_negotiated_on_any_path_until_the_run_ends(stack, ending):
    threads = set(threading.enumerate())
    metrics = Metrics(10, Health, {})
    scrape = stack.enter_context(closing(HTTPConnection(metrics.serve("127.0.0.1", 0))))
    wanted = {"Accept": "application/openmetrics-text; version=1.0.0", "Accept-Encoding": "gzip"}
    scrape.request("GET", "/any", headers=wanted)
    page = gzip.decompress(scrape.getresponse().read())
    assert b"cmtrace_info 1.0\n" in page and page.endswith(b"# EOF\n")

    scrape.connect()
    getattr(metrics, ending)()
    assert answer(scrape.sock) == b""
    for thread in set(threading.enumerate()) - threads:
        thread.join(PATIENCE_S)
        assert not thread.is_alive()
