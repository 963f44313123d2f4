"""What `cmtrace demo` traces. Its network namespace has no way out, and goes when it exits."""

import fcntl
import os
import resource
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cmtrace.kernel.namespaces import CLONE_NEWNET
from cmtrace.kernel.syscalls import libc
from cmtrace.output import say
from cmtrace.rdma.demo import available, provoke

HOST = "192.0.2.2"
_SET_FLAGS, _SET_ADDRESS, _UP = 0x8914, 0x8916, 1
_TCP_MD5SIG = 14
_PATIENCE_S = 5


def _name(comm: str) -> None:
    Path("/proc/self/comm").write_text(comm)


@contextmanager
def _client(comm: str, act: Callable[[], object]) -> Iterator[None]:
    """Runs `act` in a process of its own while the block runs, and waits for it."""
    if not (pid := os.fork()):
        try:
            os.closerange(3, 256)
            _name(comm)
            act()
        finally:
            os._exit(0)  # failing is what it is for
    try:
        yield
    finally:
        os.waitpid(pid, 0)


def _run(comm: str, act: Callable[[], object]) -> None:
    with _client(comm, act):
        pass


def _connect(port: int, host: str = HOST, timeout: float = _PATIENCE_S) -> socket.socket:
    return socket.create_connection((host, port), timeout)


def _ask(port: int) -> None:
    with _connect(port) as connection:
        connection.sendall(b"SELECT 1")
        connection.recv(100)


def _listen(comm: str, port: int, host: str = HOST, backlog: int = 16) -> socket.socket:
    _name(comm)
    return socket.create_server((host, port), backlog=backlog)


def a_good_connection_and_a_second_bind() -> None:
    with _listen("web", 8080) as listener:
        with _client("browser", lambda: _ask(8080)), listener.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"200 OK")
            connection.recv(100)
        _run("web-again", lambda: socket.create_server((HOST, 8080)))


def a_listener_on_another_address() -> None:
    with _listen("database", 5432, "127.0.0.1"):
        _run("app", lambda: _connect(5432))


def no_route() -> None:
    _run("app", lambda: _connect(443, "198.51.100.7"))


def a_close_with_data_unread() -> None:
    with (
        _listen("cache", 6379) as listener,
        _client("app", lambda: _ask(6379)),
        listener.accept()[0] as connection,
    ):
        connection.recv(1, socket.MSG_PEEK)


def a_server_that_is_out_of_files_and_behind() -> None:
    with _listen("queue", 5672, backlog=0) as listener:
        _run("worker", lambda: (_connect(5672), _connect(5672, timeout=0.3)))
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (listener.fileno() + 1, limits[1]))
        with suppress(OSError):
            listener.accept()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def a_missing_key() -> None:
    with _listen("router", 179) as listener, suppress(OSError):
        peer = struct.pack("H2x4s120x", socket.AF_INET, socket.inet_aton(HOST))
        listener.setsockopt(
            socket.IPPROTO_TCP, _TCP_MD5SIG, peer + struct.pack("2xH4x80s", 3, b"key")
        )
        _run("peer", lambda: _connect(179, timeout=0.2))


def _tcp_cases() -> int:
    if libc.unshare(CLONE_NEWNET):
        say("the demo needs CAP_SYS_ADMIN to make its network namespace: run it with sudo")
        return 1
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        address = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(HOST))
        fcntl.ioctl(handle, _SET_ADDRESS, address)
    socket.setdefaulttimeout(_PATIENCE_S)
    a_good_connection_and_a_second_bind()
    a_listener_on_another_address()
    no_route()
    a_close_with_data_unread()
    a_server_that_is_out_of_files_and_behind()
    a_missing_key()
    return 0


def _rdma_cases() -> None:
    if available():
        provoke()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        # RDMA devices belong to the host's namespace, so these come before it is left.
        _run("rdma-demo", _rdma_cases)
        sys.exit(_tcp_cases())
