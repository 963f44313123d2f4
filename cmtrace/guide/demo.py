"""What `cmtrace demo` traces. Its network namespace has no way out, and goes when it exits."""

import fcntl
import os
import resource
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_char
from pathlib import Path

from cmtrace.guide.rdma_demo import available, provoke
from cmtrace.host.output import say
from cmtrace.host.syscalls import U8, U16, U32, c_struct

HOST = "192.0.2.2"
_SET_FLAGS, _SET_ADDRESS, _UP = 0x8914, 0x8916, 1
_TCP_MD5SIG = 14
_PATIENCE_S = 5

_Address = c_struct("sockaddr_in", family=U16, port=U16, address=U32, zeroes=U8 * 8)
_Flags = c_struct("ifreq", name=c_char * 16, flags=U16, rest=U8 * 22)
_Interface = c_struct("ifreq", name=c_char * 16, address=_Address, rest=U8 * 8)
# fmt: off
_Md5Key = c_struct(
    "tcp_md5sig", peer=_Address, rest_of_peer=U8 * 112, flags=U8, prefixlen=U8, keylen=U16,
    ifindex=U32, key=c_char * 80,
)
# fmt: on
_HOST_ADDRESS = _Address(socket.AF_INET, 0, int.from_bytes(socket.inet_aton(HOST), sys.byteorder))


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
        key = _Md5Key(peer=_HOST_ADDRESS, key=b"key", keylen=3)
        listener.setsockopt(socket.IPPROTO_TCP, _TCP_MD5SIG, bytes(key))
        _run("peer", lambda: _connect(179, timeout=0.2))


def _tcp_cases() -> int:
    try:
        os.unshare(os.CLONE_NEWNET)
    except OSError:
        say("the demo needs CAP_SYS_ADMIN to make its network namespace: run it with sudo")
        return 1
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_FLAGS, _Flags(name=b"lo", flags=_UP))
        fcntl.ioctl(handle, _SET_ADDRESS, _Interface(name=b"lo:1", address=_HOST_ADDRESS))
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
