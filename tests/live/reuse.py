"""Makes the kernel give a pid, or a namespace's number, to another."""

import ctypes
import os
import signal
import threading
from pathlib import Path

from cmtrace.host.syscalls import libc
from tests.live import loads
from tests.live.actors import Namespace
from tests.live.world import eventually

_CLONE3 = 435


def fork_as(pid):
    """As os.fork(), but the child gets this pid."""
    wanted = ctypes.c_int(pid)
    arguments = (ctypes.c_uint64 * 11)()
    arguments[4], arguments[8], arguments[9] = signal.SIGCHLD, ctypes.addressof(wanted), 1
    child = libc.syscall(ctypes.c_long(_CLONE3), arguments, ctypes.c_size_t(len(arguments) * 8))
    assert child >= 0, os.strerror(ctypes.get_errno())
    return child


def knock_as_child(port, pid=None):
    """Gives the pid of the child, which has exited."""
    if not (child := fork_as(pid) if pid else os.fork()):
        Path("/proc/self/comm").write_text("worker")
        os._exit(loads.knock("127.0.0.1", [port]))
    os.waitpid(child, 0)
    return child


def knock_as_orphan(port):
    """From a grandchild, once its parent has exited."""
    orphaned, tell_orphaned = os.pipe()
    done, tell_done = os.pipe()
    if not (child := os.fork()):
        if not os.fork():
            os.read(orphaned, 1)
            loads.knock("127.0.0.1", [port])
            os.write(tell_done, b".")
        os._exit(0)
    os.waitpid(child, 0)
    os.write(tell_orphaned, b".")
    os.read(done, 1)


def _take_numbers_below(inode, kept):
    """The kernel gives out the lowest that is free, to any kind of namespace."""
    while True:
        os.unshare(os.CLONE_NEWUTS)
        fd = os.open("/proc/thread-self/ns/uts", os.O_RDONLY)
        if os.fstat(fd).st_ino >= inode:
            os.close(fd)
            os.unshare(os.CLONE_NEWUTS)  # this frees the last one at once
            return
        kept.append(fd)


def successor_of(inode):
    """A new namespace with the number of one that has been closed."""
    kept = []

    def attempt():
        thread = threading.Thread(target=_take_numbers_below, args=[inode, kept])
        thread.start()
        thread.join()
        namespace = Namespace()
        return namespace if namespace.inode == inode else namespace.close()

    try:
        return eventually(attempt, "the namespace's number to be free")
    finally:
        for fd in kept:
            os.close(fd)
