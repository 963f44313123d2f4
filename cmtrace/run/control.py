"""The control socket: a program says when to trace, and is told once that has taken effect."""

import errno
import os
import socket
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from cmtrace.errors import BadValue, CmtraceError, is_out_of_descriptors
from cmtrace.host import sudo
from cmtrace.host.files import remove_if_same

WORDS = ("enable", "disable", "dump")
_ACK = b"ack\n"
_MAX_CLIENTS, _MAX_LINE = 64, 64


class Poller(Protocol):
    def watch(self, fd: int, on_readable: Callable[[], None]) -> None: ...
    def unwatch(self, fd: int) -> None: ...


def _remove_if_stale(path: Path) -> None:
    """A datagram socket finds out whether anything is bound there, and is never seen by it."""
    if not os.path.lexists(path) or not stat.S_ISSOCK((found := path.lstat()).st_mode):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            remove_if_same(path, found)


def _remove_own(path: Path, made: os.stat_result) -> None:
    """For a socket that is still open: that keeps its inode's number from any other file."""
    with suppress(OSError):
        if os.path.samestat(path.lstat(), made):
            path.unlink()


@contextmanager
def _listening(path: Path) -> Iterator[socket.socket]:
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    with socket.socket(socket.AF_UNIX, kind) as listener, ExitStack() as made:
        try:
            _remove_if_stale(path)
            os.fchmod(listener.fileno(), 0o600)  # bind gives the file this mode
            listener.bind(str(path))
            made.callback(_remove_own, path, path.lstat())
            if ids := sudo.caller():
                os.chown(path, *ids, follow_symlinks=False)
        except OSError as error:
            reason = error.strerror or str(error)
            if error.errno == errno.EADDRINUSE:
                taken = path.is_socket() and not path.is_symlink()
                reason = "a running program has it" if taken else "another file is there"
            raise BadValue(
                f"cannot listen at {str(path)!r} ({reason}): give another path", "control"
            ) from None
        listener.listen(_MAX_CLIENTS)
        yield listener


class Control:
    """Never waits for a client: one that is too slow to take its answer is dropped."""

    def __init__(self, path: Path, poller: Poller) -> None:
        self._poller = poller
        self._resources = ExitStack()
        self._listener = self._resources.enter_context(_listening(path))
        self._unread: dict[socket.socket, bytes] = {}
        self._requests: list[tuple[socket.socket, str]] = []
        poller.watch(self._listener.fileno(), self._accept)

    def serve(self, obey: Callable[[str], None]) -> None:
        requests, self._requests = self._requests, []
        for client, word in requests:
            answer = _ACK
            if word in WORDS:
                obey(word)
            else:
                answer = f"error: {word!a} is not one of {', '.join(WORDS)}\n".encode()
            try:
                client.sendall(answer, socket.MSG_NOSIGNAL)
            except OSError:
                self._drop(client)

    def close(self) -> None:
        for client in list(self._unread):
            self._drop(client)
        self._poller.unwatch(self._listener.fileno())
        self._resources.close()

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except OSError as error:
            if is_out_of_descriptors(error):  # the client still waits, so the loop would spin
                if not self._unread:
                    raise
                self._drop(next(iter(self._unread)))
            return
        client.setblocking(False)
        if len(self._unread) >= _MAX_CLIENTS:
            self._drop(next(iter(self._unread)))
        self._unread[client] = b""
        self._poller.watch(client.fileno(), partial(self._receive, client))

    def _receive(self, client: socket.socket) -> None:
        try:
            data = client.recv(_MAX_LINE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        # Taken out and put back, so that the longest silent client is the first in line to go.
        *lines, rest = (self._unread.pop(client) + (data or b"\n")).split(b"\n")
        self._unread[client] = rest
        words = [word for line in lines if (word := line.decode(errors="replace").strip())]
        self._requests += [(client, word) for word in words]
        if len(rest) > _MAX_LINE or not (data or words):
            self._drop(client)

    def _drop(self, client: socket.socket) -> None:
        if self._unread.pop(client, None) is not None:
            self._poller.unwatch(client.fileno())
            client.close()


def send(path: str | os.PathLike[str], word: str, timeout: float = 30) -> None:
    """Returns once the tracer that listens at `path` has obeyed."""
    try:
        with socket.socket(socket.AF_UNIX) as tracer:
            tracer.settimeout(timeout)
            tracer.connect(os.fspath(path))
            tracer.sendall(f"{word}\n".encode())
            with tracer.makefile("rb") as answers:
                answer = answers.readline(256)
    except OSError as error:
        raise CmtraceError(
            f"no tracer answers at {os.fspath(path)!r} ({error.strerror or error}): "
            "start one with --control, as the same user"
        ) from None
    if answer != _ACK:
        raise CmtraceError(f"the tracer did not take {word!r}: it answered {answer!r}")


@contextmanager
def window(path: str | os.PathLike[str], timeout: float = 30) -> Iterator[None]:
    """Has the tracer with `--control path` trace while the block runs. It needs no privilege."""
    send(path, "enable", timeout)
    try:
        yield
    finally:
        send(path, "disable", timeout)
