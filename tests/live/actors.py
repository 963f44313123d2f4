"""Processes in network namespaces of their own, which a test drives call by call."""

import errno
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple

from cmtrace.host.namespaces import run_inside
from tests.conftest import IN_GUEST

#: On a slow, busy machine, a tracer in a guest can take over two minutes to start.
PATIENCE_S = 400 if IN_GUEST else 30
_SYN_SENT = 2
_IPTABLES = {4: "iptables", 6: "ip6tables"}


class Namespace:
    """Held by a descriptor alone, so that it goes however the tests end."""

    def __init__(self):
        def make():
            os.unshare(os.CLONE_NEWNET)
            self.fd = os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        thread = threading.Thread(target=make)
        thread.start()
        thread.join()
        self.inode = os.fstat(self.fd).st_ino
        self.path = Path(f"/proc/{os.getpid()}/fd/{self.fd}")

    def inside(self, function):
        return run_inside(self.path, function)

    def run(self, *argv, input=None):
        options = {"input": input, "text": True, "stdout": subprocess.PIPE, "check": True}
        return self.inside(lambda: subprocess.run(argv, **options)).stdout

    def popen(self, *argv, **options):
        return self.inside(lambda: subprocess.Popen(argv, **options))

    def ip(self, *commands):
        self.run("ip", "-batch", "-", input="\n".join(commands))

    def firewall(self, hook, rule, kind="filter"):
        chain = f"chain {kind}_{hook} {{ type {kind} hook {hook} priority 0; {rule}; }}"
        self.run("nft", "-f", "-", input=f"table inet test {{\n{chain}\n}}\n")

    def iptables(self, ip, tables, backend="nft"):
        """Adds to the ruleset. `tables` has the lines of iptables-restore for each table."""
        text = "".join(f"*{name}\n{lines}\nCOMMIT\n" for name, lines in tables.items())
        text = re.sub(r"\n\s+", "\n", text)
        self.run(f"{_IPTABLES[ip]}-{backend}-restore", "--noflush", input=text)

    def nft_count(self, rule=""):
        """The packets that nft has counted in the rules that have this text."""
        lines = "\n".join(n for n in self.run("nft", "list ruleset").splitlines() if rule in n)
        return sum(map(int, re.findall(r"counter packets (\d+)", lines)))

    def iptables_count(self, ip, rule, backend="nft"):
        """The same for iptables, where a chain's line has the count of its policy."""
        saved = self.run(f"{_IPTABLES[ip]}-{backend}-save", "--counters")
        lines = "\n".join(line for line in saved.splitlines() if rule in line)
        return sum(map(int, re.findall(r"\[(\d+):\d+\]", lines)))

    def sysctl(self, name, value):
        self.inside(lambda: Path("/proc/sys/net", name).write_text(str(value)))

    def ss(self, *filters):
        """What `ss` says of each TCP socket here, by its two ports."""
        found = {}
        for line in self.run("ss", "-HOtanpi", *filters).splitlines():
            state, received, sent, local, remote, *_ = line.split()
            ports = tuple(int(end.rpartition(":")[2].replace("*", "0")) for end in (local, remote))
            figures = dict(re.findall(r"\b(\w+):(?:\d+/)?(\d+)(?= |$)", line))
            found[ports] = {name: int(value) for name, value in figures.items()} | {
                "state": state,
                "recv_q": int(received),
                "send_q": int(sent),
                "pids": [*map(int, re.findall(r"pid=(\d+)", line))],
            }
        return found

    def counter(self, name):
        """Such as TcpActiveOpens, TcpExtListenOverflows or Ip6InNoRoutes."""
        if name.startswith(("Ip6", "Icmp6")):
            words = self.inside(Path("/proc/thread-self/net/snmp6").read_text).split()
            return int(words[words.index(name) + 1])
        for table in ("snmp", "netstat"):
            lines = self.inside(Path("/proc/thread-self/net", table).read_text).splitlines()
            for names, values in zip(lines[::2], lines[1::2], strict=True):
                group, *names = names.replace(":", "").split()
                for each, value in zip(names, values.split()[1:], strict=True):
                    if group + each == name:
                        return int(value)
        raise KeyError(name)

    def close(self):
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = -1


class _Handle(NamedTuple):
    number: int


def _serve(pipe):
    sockets = []

    def export(value):
        if isinstance(value, socket.socket):
            sockets.append(value)
            return _Handle(len(sockets) - 1)
        return value

    while True:
        function, arguments = pipe.recv()
        arguments = [sockets[a.number] if isinstance(a, _Handle) else a for a in arguments]
        try:
            pipe.send(export(function(*arguments)))
        except Exception as error:
            pipe.send(error)


def _method(target, name, *arguments):
    return getattr(target, name)(*arguments)


class Socket:
    """A socket in an actor. Its methods run there."""

    def __init__(self, actor, handle):
        self.actor, self.handle = actor, handle

    def __getattr__(self, name):
        return lambda *arguments: self.actor.call(_method, self, name, *arguments)

    @property
    def port(self):
        return self.getsockname()[1]

    def take(self):
        return self.actor.call(take, self)


def take(listener):
    return listener.accept()[0]


def listen(address, port, backlog=128, protocol=0):
    listener = socket.socket(family_of(address), socket.SOCK_STREAM, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((address, port))
    listener.listen(backlog)
    return listener


def connect(address, port, options=(), timeout=None, protocol=0):
    connection = socket.socket(family_of(address), socket.SOCK_STREAM, protocol)
    try:
        for option in options:
            connection.setsockopt(*option)
        connection.settimeout(timeout)
        connection.connect((address, port))
    except OSError:
        connection.close()
        raise
    return connection


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class Actor:
    def __init__(self, namespace, comm):
        self.namespace, self.comm = namespace, comm
        self._pipe, theirs = multiprocessing.Pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.setns(namespace.fd, os.CLONE_NEWNET)
                os.closerange(3, theirs.fileno())
                os.closerange(theirs.fileno() + 1, 1 << 16)
                Path("/proc/self/comm").write_bytes(os.fsencode(comm))
                theirs.send(None)
                _serve(theirs)
            finally:
                os._exit(0)
        theirs.close()
        self.result()

    def begin(self, function, *arguments):
        self._pipe.send((function, [a.handle if isinstance(a, Socket) else a for a in arguments]))

    def has_result(self):
        return self._pipe.poll(0.02)

    def result(self, timeout=PATIENCE_S):
        assert self._pipe.poll(timeout), f"{self.comm} does not answer"
        value = self._pipe.recv()
        if isinstance(value, Exception):
            raise value
        return Socket(self, value) if isinstance(value, _Handle) else value

    def call(self, function, *arguments):
        self.begin(function, *arguments)
        return self.result()

    def socket(self, *arguments):
        return self.call(socket.socket, *arguments)

    def listen(self, address, port, backlog=128, protocol=0):
        return self.call(listen, address, port, backlog, protocol)

    def connect(self, address, port, options=(), timeout=None, protocol=0):
        return self.call(connect, address, port, options, timeout, protocol)

    def start_connect(self, address, port):
        connection = self.socket(family_of(address))
        connection.setblocking(False)
        assert connection.connect_ex((address, port)) == errno.EINPROGRESS
        return connection

    def give_up(self, address, port, after):
        """Connects, and closes with no answer once `after()` is true. Gives the local port."""
        connection, deadline = self.start_connect(address, port), time.monotonic() + PATIENCE_S
        while not after():
            assert time.monotonic() < deadline, "the kernel did not count the SYN"
            time.sleep(0.01)
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _SYN_SENT
        port = connection.port
        connection.close()
        return port

    def kill(self, number=signal.SIGKILL):
        if not self._pipe.closed:
            os.kill(self.pid, number)
            os.waitpid(self.pid, 0)
            self._pipe.close()
