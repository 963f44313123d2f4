"""The HTTP server behind `serve`: waitress, with its clients bounded in number and in time."""

import errno
import logging
import resource
import socket
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
lazy from wsgiref.types import WSGIApplication

from waitress import wasyncore
from waitress.adjustments import Adjustments
from waitress.channel import HTTPChannel
from waitress.server import TcpWSGIServer

from cmtrace.errors import CmtraceError
from cmtrace.model.text import endpoint

MAX_CLIENTS = 64
#: From connecting to the end of the answer. Unlike waitress's idle timer, no byte renews it.
TIMEOUT_S = 30.0
_MAX_REQUEST = 64 << 10
_REMEDIES: dict[int | None, str] = {
    errno.EADDRINUSE: "stop what has it, or give another --listen",
    errno.EMFILE: "raise `ulimit -n`",
}


class _Client(HTTPChannel):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.connected_at = time.monotonic()
        super().__init__(*arguments, **options)

    def service(self) -> None:
        # One request for each connection, so that none can queue up work or outstay its time.
        request = self.requests[0]
        request.headers = {**request.headers, "CONNECTION": "close"}
        super().service()


class _Listener(TcpWSGIServer):
    channel_class = _Client

    def accept(self) -> Any:
        try:
            return super().accept()
        except OSError:
            time.sleep(0.1)  # out of descriptors or memory: trying again at once would spin
            return None


def _room_for_clients() -> int:
    """At most half of the free descriptors: the tracer needs some as it runs."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    free = limit - sum(1 for _ in Path("/proc/self/fd").iterdir())
    return max(min(MAX_CLIENTS, free // 2), 1)


def _listen(
    application: WSGIApplication, address: str, port: int, clients: int, sockets: dict[int, Any]
) -> _Listener:
    settings = Adjustments(
        threads=1,
        # waitress counts its listener and its wake-up pipe. One more lets a newcomer in when full.
        connection_limit=clients + 3,
        max_request_header_size=_MAX_REQUEST,
        max_request_body_size=_MAX_REQUEST,
        outbuf_overflow=1 << 40,  # never spill an answer to a temporary file
    )
    family, kind, protocol, _, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    with ExitStack() as on_failure:
        # A socket that waitress made would be IPv6 only, and [::] must take IPv4 too.
        bound = on_failure.enter_context(socket.socket(family, kind, protocol))
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(place)
        bound.listen()
        listener = _Listener(application, sockets, _sock=bound, adj=settings, bind_socket=False)
        on_failure.pop_all()
    return listener


class Server:
    """Serves from two threads of its own, from when it is made until close()."""

    def __init__(self, application: WSGIApplication, address: str, port: int) -> None:
        # Its log is of clients that misbehave, which a stranger could fill.
        logging.getLogger("waitress").setLevel(logging.CRITICAL + 1)
        #: By descriptor, oldest first.
        self._sockets: dict[int, Any] = {}
        try:
            self._room = _room_for_clients()
            self._listener = _listen(application, address, port, self._room, self._sockets)
        except OSError as error:
            remedy = _REMEDIES.get(error.errno, "give another --listen")
            raise CmtraceError(
                f"cannot listen on {endpoint(address, port)} ({error.strerror}): {remedy}"
            ) from None
        self.port = int(self._listener.getsockname()[1])
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="http", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Waits for the page that is being made, if any, but for no client."""
        if not self._closing:
            self._closing = True
            self._listener.pull_trigger()
            self._thread.join()
            self._listener.task_dispatcher.shutdown()
            wasyncore.close_all(self._sockets)

    def _run(self) -> None:
        while not self._closing:
            wasyncore.loop(timeout=1, use_poll=True, map=self._sockets, count=1)
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        """Those past their time, and one to make room. One whose page is being made is spared."""
        clients = [each for each in self._sockets.values() if isinstance(each, _Client)]
        too_many, too_old = len(clients) - self._room, time.monotonic() - TIMEOUT_S
        for index, client in enumerate(clients):
            if not client.requests and (index < too_many or client.connected_at < too_old):
                client.handle_close()
