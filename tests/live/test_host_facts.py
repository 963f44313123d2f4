"""Sockets, their owners, namespaces and symbols, against `ss` and the like."""

import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from cmtrace.host import processes, sock_diag, symbols
from cmtrace.host.namespaces import Namespaces
from cmtrace.host.privileges import kernel_release
from tests.live.actors import Actor, Namespace, family_of
from tests.live.wired import ends
from tests.live.world import CLIENT, PORT, SERVER, both_versions, eventually

native = pytest.mark.native


def shown_by_ss(namespace):
    def endpoint(text):
        address, _, port = text.rpartition(":")
        return address.strip("[]").removeprefix("::ffff:"), int(port)

    found = set()
    for line in namespace.run("ss", "-Htne", "state", "connected").splitlines():
        state, unread, to_send, local, remote, *rest = line.split()
        (inode,) = [int(word[4:]) for word in rest if word.startswith("ino:")]
        name = {"ESTAB": "ESTABLISHED"}.get(state, state.replace("-", "_"))
        found.add((name, *endpoint(local), *endpoint(remote), inode, int(unread), int(to_send)))
    return found


@both_versions
@native
def test_sockets(net, ip):
    def sockets(*arguments):
        return set(net.near.inside(partial(sock_diag.sockets, *arguments)))

    listener, _ = net.server.listen("::", PORT), net.server.listen("::", PORT + 1)
    net.client.connect(SERVER[ip], PORT).close()
    listener.take().close()
    plain = net.client.connect(SERVER[ip], PORT)
    net.client.connect("::ffff:" + SERVER[4], PORT + 1)
    eventually(lambda: "TIME_WAIT" in {each[0] for each in shown_by_ss(net.near)})
    everything = sockets()
    assert everything == shown_by_ss(net.near) and len(everything) == 3
    for lports in (None, range(plain.port, plain.port + 1), range(1, plain.port), range(0)):
        for raddr in (None, SERVER[4], SERVER[6], CLIENT[ip]):
            for rport in (None, PORT, PORT + 1):
                assert sockets(lports, raddr, rport) == {
                    each
                    for each in everything
                    if (lports is None or each.lport in lports)
                    and raddr in (None, each.raddr)
                    and rport in (None, each.rport)
                }
    for each in everything:
        assert net.near.inside(partial(sock_diag.lookup, each[1:3], each[3:5])) == each
    local, remote = ends(plain)
    assert net.far.inside(partial(sock_diag.lookup, remote, local)).state == "ESTABLISHED"
    assert net.far.inside(partial(sock_diag.lookup, remote, (local[0], 1))) is None

    bound = net.client.socket(family_of(CLIENT[ip]))
    bound.bind((CLIENT[ip], 99))
    expected = [("CLOSE", CLIENT[ip], 99)] if kernel_release() >= (6, 8) else []
    assert [each[:3] for each in sockets(range(99, 100))] == expected


@native
def test_owners(net):
    client, _ = net.pair()
    theirs = net.near.inside(partial(sock_diag.lookup, *ends(client))).inode
    with net.near.inside(socket.socket) as shared:
        ours = os.fstat(shared.fileno()).st_ino
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[shared.fileno()]):
            owners = processes.owners_of([theirs, ours, 0], net.near.inode, limit_s=5)
    assert {inode: owner.pid for inode, owner in owners.items()} == {
        theirs: net.client.pid,
        ours: os.getpid(),
    }


@native
def test_namespaces_that_were_just_made(tmp_path):
    ours = set()
    namespaces = Namespaces(only=ours)
    made = [Namespace() for _ in range(3)]
    held, mounted, entered = made
    actor = Actor(entered, "actor")
    place = tmp_path / "with space"
    place.touch()
    subprocess.run(["mount", "--bind", mounted.path, place], check=True)
    try:
        mounted.close()
        entered.close()
        for each in made:
            assert namespaces.find(each.inode) is None
            ours.add(each.inode)
            assert namespaces.find(each.inode).stat().st_ino == each.inode
            assert namespaces.describe(each.inode) == f"netns {each.inode}"
        assert namespaces.find(mounted.inode) == place
    finally:
        subprocess.run(["umount", place], check=True)
        actor.kill()
        held.close()
    assert [namespaces.find(each.inode) for each in (held, mounted)] == [None, None]


@native
def test_descriptions():
    name = f"cmtrace-test-{os.getpid()}"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        describe = Namespaces(only=()).describe
        assert describe(Path("/run/netns", name).stat().st_ino) == f"netns {name}"
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


@pytest.mark.guest_only
def test_the_hosts_namespace():
    """A container may be barred from pid 1."""
    assert Namespaces().describe(Path("/proc/self/ns/net").stat().st_ino) == "the host's netns"


def kernel_symbols():
    table = map(str.split, Path("/proc/kallsyms").read_text().splitlines())
    return {name: int(address, 16) for address, kind, name, *_ in table if kind in "tT"}


@native
def test_functions():
    address = kernel_symbols()["tcp_v4_rcv"]
    assert {symbols.function_at(address + offset) for offset in (0, 1, 200)} == {"tcp_v4_rcv"}
    assert symbols.function_at(0) is symbols.function_at(1 << 40) is None

    script = f"from cmtrace.host import symbols; print(symbols.function_at({address}))"
    without = ["setpriv", "--bounding-set", "-syslog", "--inh-caps", "-syslog"]
    hidden = not int(subprocess.check_output([*without, "head", "-c16", "/proc/kallsyms"]), 16)
    said = subprocess.check_output([*without, sys.executable, "-c", script], text=True)
    assert said.strip() == ("None" if hidden else "tcp_v4_rcv")


@pytest.mark.guest_only
def test_functions_with_suffixes_and_in_modules():
    subprocess.run(["modprobe", "bridge"], check=True)
    addresses = kernel_symbols()
    suffixed = next(name for name in addresses if name.startswith("tcp_") and "." in name)
    for name in (suffixed, "br_forward"):
        assert symbols.function_at(addresses[name] + 1) == name.split(".")[0]
