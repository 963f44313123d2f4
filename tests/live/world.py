"""Two namespaces joined by a veth pair, with no way out, and a process in each."""

import errno
import re
import socket
import struct
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.conftest import CONFIRMED_CAUSES
from tests.live.actors import PATIENCE_S, Actor

PORT = 5432
CLIENT = {4: "192.0.2.1", 6: "2001:db8::1"}
SERVER = {4: "192.0.2.2", 6: "2001:db8::2"}
LOOPBACK = {4: "127.0.0.1", 6: "::1"}
#: Addresses to which neither namespace has a route.
BEYOND = {4: "198.51.100.7", 6: "2001:db8:1::7"}
CALL_HOOKS = ("fentry", "kprobe", "syscall")
FUNCTION_HOOKS = ("fentry", "kprobe")
NO_LINGER = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
_FIN_WAIT2 = 5

both_versions = pytest.mark.parametrize("ip", [4, 6], ids=["ipv4", "ipv6"])
#: The same, but the slow guests run only IPv4.
both_versions_natively = pytest.mark.parametrize(
    "ip", [4, pytest.param(6, marks=pytest.mark.native)], ids=["ipv4", "ipv6"]
)
#: For a scenario to which a second run, with tracepoints alone, would add nothing.
once = pytest.mark.needs(*CALL_HOOKS)


def drained(tracer):
    """Its events so far. It stays open, so its counts can still be read."""
    tracer.stop()
    return [event for batch in tracer.batches() for event in batch.events]


def eventually(condition, what="the condition", patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.01)
    return value


def wait_channel(task):
    """Where a task of /proc sleeps. Linux 5.10 says 0 for all on x86, but shows their stacks."""
    if (channel := (task / "wchan").read_text()) != "0":
        return channel
    innermost = re.search(r" (\w+)", (task / "stack").read_text())
    return innermost and innermost[1]


def wait_until_blocked(pid, wait_channels):
    task = Path(f"/proc/{pid}")
    eventually(lambda: wait_channel(task) in wait_channels, f"{pid} to block in {wait_channels}")


@contextmanager
def failing_with(name):
    """The application's own view, which the events are compared with."""
    with pytest.raises(OSError) as caught:
        yield
    assert errno.errorcode.get(caught.value.errno) == name


def close_alone(end):
    """Closes one end while the other stays open, so that the socket ends within the call.

    After a plain close(), an ACK that comes while the call still holds the socket leaves it in
    FIN_WAIT2 for a minute, and the kernel then ends it with a reset.
    """
    end.shutdown(socket.SHUT_WR)
    eventually(lambda: end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _FIN_WAIT2)
    end.close()


def brief(event):
    return " ".join(filter(None, (event.event, event.errno, event.cause)))


def only(events, kind, **fields):
    (event,) = [
        each
        for each in events
        if each.event == kind and all(getattr(each, name) == fields[name] for name in fields)
    ]
    CONFIRMED_CAUSES.add((event.proto, event.cause))
    return event


def assert_has(event, **fields):
    found = {name: getattr(event, name) for name in fields}
    wrong = {name: (found[name], fields[name]) for name in fields if found[name] != fields[name]}
    assert not wrong, f"(found, wanted): {wrong} in {brief(event)}: {event.detail}"


def assert_mentions(text, *facts):
    """Each as a whole word or number. An actor stands for its name and its pid."""
    for fact in facts:
        for word in (fact.comm, fact.pid) if isinstance(fact, Actor) else (fact,):
            whole = rf"(?<!\w){re.escape(str(word))}(?!\w)"
            assert re.search(whole, text or ""), f"{word!r} is not in {text!r}"


def addressing(device, addresses):
    """The commands of `ip` that bring a device up with an address of each version."""
    return [
        "link set lo up",
        f"link set {device} addrgenmode none",
        f"address add {addresses[4]}/24 dev {device}",
        f"address add {addresses[6]}/64 dev {device} nodad",
        f"link set {device} up",
    ]


def await_carrier(namespace, device):
    """A link carries nothing until a worker has noticed its carrier, and then adds this route."""
    routes = Path("/proc/thread-self/net/ipv6_route").read_text
    eventually(lambda: re.search(rf"^ff00.* {device}$", namespace.inside(routes), re.MULTILINE))


class World:
    #: How many it is made of. The first is the client's, and the second the server's.
    NAMESPACES = 2

    def __init__(self, *namespaces):
        self.namespaces, self._actors = namespaces, []
        self.near, self.far = namespaces[:2]
        self.client, self.server = self.actor(self.near, "client"), self.actor(self.far, "server")
        self.wire()

    def wire(self):
        # With equal indexes, the kernel would take a second to notice the carrier.
        link = f"link add veth0 index 90 type veth peer name veth1 index 91 netns {self.server.pid}"
        self.near.ip(link, *addressing("veth0", CLIENT))
        self.far.ip(*addressing("veth1", SERVER))
        await_carrier(self.near, "veth0")
        await_carrier(self.far, "veth1")

    def actor(self, namespace, comm):
        self._actors.append(Actor(namespace, comm))
        return self._actors[-1]

    def pair(self, ip=4, options=()):
        """An established connection: the client's socket, and the server's."""
        self.listener = self.server.listen(SERVER[ip], PORT)
        return self.client.connect(SERVER[ip], PORT, options), self.listener.take()

    def kill_actors(self):
        for actor in self._actors:
            actor.kill()

    def close(self):
        self.kill_actors()
        for namespace in self.namespaces:
            namespace.close()


class TracedWorld(World):
    def __init__(self, *namespaces, live=None):
        self.live, self._seen = live, []
        self.inodes = [namespace.inode for namespace in namespaces]
        super().__init__(*namespaces)

    def events(self):
        """All of this world's events so far, of every kind."""
        self.live.collect()
        for batch in self.live.pending():
            for event in batch.events:
                assert event.event != "lost"
                if event.netns in self.inodes:
                    self._seen.append(event)
        return sorted(self._seen, key=lambda event: event.time)

    def outcomes(self):
        """Without the steps, and without a listener's opening and closing."""
        return [
            event
            for event in self.events()
            if event.event not in ("state", "message")
            and not (event.ok and event.event in ("listen", "close") and not event.raddr)
        ]

    def find(self, kind, **fields):
        """The first such outcome. It may have to wait, as an event does for its rule."""
        deadline = time.monotonic() + PATIENCE_S / 6
        while True:
            events = self.outcomes()
            for event in events:
                if event.event == kind and all(getattr(event, n) == fields[n] for n in fields):
                    CONFIRMED_CAUSES.add((event.proto, event.cause))
                    return event
            assert time.monotonic() < deadline, f"no {kind} {fields} in {list(map(brief, events))}"
            time.sleep(0.02)

    def expect(self, client=(), server=()):
        """Exactly these outcomes at each end. Gives the events."""
        wanted = {"client": Counter(client), "server": Counter(server)}
        deadline = time.monotonic() + PATIENCE_S / 6
        while True:
            events, seen = self.outcomes(), {"client": Counter(), "server": Counter()}
            for event in events:
                seen[event.role][brief(event)] += event.count
            if seen == wanted or time.monotonic() > deadline:
                assert seen == wanted, "\n".join(map(str, events))
                CONFIRMED_CAUSES.update((event.proto, event.cause) for event in events)
                return events
            time.sleep(0.02)
