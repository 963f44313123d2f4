"""`top` and `trace` in a real terminal."""

import os
import re
import shlex
import socket
import subprocess

import pytest

from cmtrace.host import sock_diag
from tests.live import loads
from tests.live.networks import connected
from tests.live.traffic import SMALL_BUFFER, write_until_timed_out
from tests.live.world import NO_LINGER, PORT, SERVER, eventually
from tests.program import CMTRACE, cmtrace

pytestmark = pytest.mark.native


@pytest.fixture
def terminal(tmp_path, program):
    class Terminal:
        def tmux(self, *arguments):
            argv = ["tmux", "-S", tmp_path / "tmux", "-f", os.devnull, *arguments]
            return subprocess.run(argv, capture_output=True, text=True).stdout

        def run(self, *arguments, size=(120, 30), env=""):
            ready = tmp_path / "ready"
            command = shlex.join([CMTRACE, *arguments, *program.scope, "--ready-file", str(ready)])
            after = "echo status $? $(stty -a | grep -o '.icanon'); read _"
            script = f"trap : INT; {env} {command}; {after}"
            self.tmux("new-session", "-d", "-x", str(size[0]), "-y", str(size[1]), script)
            eventually(ready.exists, "the tracer")

        def showing(self, *texts, escapes=False, joined=False):
            def screen():
                shown = self.tmux("capture-pane", "-p", *["-e"] * escapes, *["-J"] * joined)
                return all(text in " ".join(shown.split()) for text in texts) and shown

            return eventually(screen, texts)

    terminal = Terminal()
    yield terminal
    print(terminal.tmux("capture-pane", "-p"))  # pytest shows it after a failure
    terminal.tmux("kill-server")


def traffic(net):
    loads.exchange(net, SERVER[4], PORT, 11)
    net.client.call(loads.knock, SERVER[4], [81] * 7)
    net.client.connect(SERVER[4], PORT)


def test_top_and_its_keys(net, terminal):
    terminal.run("top", "--interval", "200ms")
    traffic(net)
    terminal.showing("12 connects, 11 accepts, 14 failed", "no_listener 14", "1/128")
    terminal.tmux("send-keys", "s", "s")
    screen = terminal.showing("sorted by failed")
    assert screen.splitlines()[3].split()[1] == "81"
    terminal.tmux("send-keys", "g")
    terminal.showing("by pid,comm", f"{net.client.pid} client")
    terminal.tmux("send-keys", "p")
    terminal.showing("PAUSED")
    net.client.call(loads.knock, SERVER[4], [81])
    terminal.tmux("send-keys", "p")
    terminal.showing("16 failed")
    terminal.tmux("send-keys", "q")
    assert "sorted by" not in terminal.showing("status 0 icanon")


def test_top_has_the_open_and_the_stalled(net, terminal):
    listener = net.server.listen(SERVER[4], PORT)
    pairs = [connected(net.client, SERVER[4], PORT, listener, [SMALL_BUFFER]) for _ in range(3)]
    terminal.run("top", "--interval", "200ms", "--stall", "300ms", size=(80, 24))
    terminal.showing("6 open, 0 stalled", "OPEN STALLED", "client 5432 3 0", "server 5432 3 0")
    net.server.call(write_until_timed_out, pairs[0][1])
    terminal.showing("6 open, 2 stalled", "client 5432 3 1 not_reading", "3 1 zero_window")
    pairs[0][0].close()
    terminal.showing("4 open, 0 stalled")


def test_top_fits_a_small_terminal_and_follows_a_resize(net, terminal):
    terminal.run("top", size=(40, 8))
    traffic(net)
    lines = terminal.showing("12 connects", "client 5432").splitlines()
    assert lines[0].startswith("cmtrace top") and lines[7].startswith("q quit")
    terminal.tmux("resize-window", "-x", "120", "-y", "30")
    terminal.showing("TOP CAUSE", "LISTENER")


def test_top_counts_all_of_a_scan_and_keeps_the_service(net, terminal):
    terminal.run("top", "--interval", "200ms", "--sort", "count")
    loads.exchange(net, SERVER[4], PORT, 11)
    net.client.call(loads.knock, SERVER[4], range(10_000, 20_000))
    screen = terminal.showing("11 connects, 11 accepts, 20,000 failed")
    assert [line.split()[1] for line in screen.splitlines()[3:5]] == [str(PORT)] * 2


def health_checks(net, count):
    """As haproxy's do, they end in a reset that takes the place of the handshake's last ACK."""
    delayed_ack = (socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
    for _ in range(count):
        net.client.connect(SERVER[4], PORT, [NO_LINGER, delayed_ack]).close()


def overflow(net, port):
    with pytest.raises(TimeoutError):
        net.client.connect(SERVER[4], port, timeout=0.1)


def test_top_counts_only_overflows_and_only_since_its_start(net, terminal):
    net.server.listen(SERVER[4], PORT)
    full = net.server.listen(SERVER[4], 80, backlog=0)
    net.client.connect(SERVER[4], 80)
    overflow(net, 80)
    terminal.run("top", "--interval", "200ms", size=(80, 24))
    health_checks(net, 5)
    overflow(net, 80)
    assert net.far.counter("TcpExtListenOverflows") == 2
    assert net.far.inside(lambda: sock_diag.listening([PORT]))[0].drops > 0
    owner = f"server, pid {net.server.pid}"
    terminal.showing("5 connects", f":80 {owner} 1/0 1", f":{PORT} {owner} 0/128 0")
    full.take()
    terminal.showing(f":80 {owner} 0/0 1", f":{PORT} {owner} 0/128 0")


def test_enter_opens_a_rows_events_within_the_filters(net, terminal):
    terminal.run("top", "--interval", "200ms", "--sort", "count", "-6", size=(80, 24))
    net.client.call(loads.knock, SERVER[6], [81] * 7 + [82] * 3)
    rows = terminal.showing("20 failed").splitlines()[3:7]
    place = [row.split()[:2] for row in rows].index(["client", "82"])
    terminal.tmux("send-keys", *["Down"] * place, "j", "k", "Enter")
    terminal.showing("events of comm client, port 82", "no_listener x3", "the newest on top")
    net.client.call(loads.knock, SERVER[4], [82])
    net.client.call(loads.knock, SERVER[6], [81, 82, 82])
    screen = terminal.showing("5 events", f"-> [{SERVER[6]}]:82", "x5", "nothing listens on [")
    assert SERVER[4] not in screen and ":81" not in screen
    terminal.tmux("send-keys", "Escape")
    terminal.showing("sorted by count", "26 failed")
    terminal.tmux("send-keys", "q")
    terminal.showing("status 0 icanon")


def test_trace_folds_repeats_and_follows_a_resize(net, terminal):
    terminal.run("trace", size=(80, 40))
    net.client.call(loads.knock, SERVER[6], [81] * 23)
    terminal.showing("ECONNREFUSED no_listener", "repeating:", "connect no_listener x22")
    screen = terminal.showing(
        "2001:db8::1 no_listener x22 more", "]:81 no_listener x22 more", joined=True
    )
    assert screen.count("x22 more") == screen.count("nothing listens") == 2
    assert max(len(line.rstrip()) for line in screen.splitlines()) <= 80
    assert "repeating" not in screen and "LOCAL" not in screen and "slow every" not in screen
    terminal.tmux("resize-window", "-x", "160", "-y", "50")
    net.client.call(loads.knock, SERVER[6], [82, 81])
    assert re.search(r"\]:\d+ +-> \S+:82 +ECONNREFUSED", terminal.showing("LOCAL REMOTE"))
    terminal.tmux("send-keys", "C-c")
    assert terminal.showing("50 events", "50 failed").count("x1 more") == 2


def test_top_needs_a_terminal(program):
    assert "summary --interval" in cmtrace("top", *program.scope, status=2).stderr


@pytest.mark.parametrize(("env", "coloured"), [("NO_COLOR=", True), ("NO_COLOR=1", False)])
def test_colour(net, terminal, env, coloured):
    terminal.run("trace", env=env)
    net.client.call(loads.knock, SERVER[4], [81])
    assert ("\x1b[31m" in terminal.showing("no_listener", escapes=True)) == coloured
