"""Text on a terminal: it fits, loses no result, and folds repeats. A pipe is left as it was."""

import os
import re
import termios
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fcntl import ioctl
from pathlib import Path
from struct import pack
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from hypothesis import given, seed
from hypothesis import strategies as st

from cmtrace.cli import main
from cmtrace.host.output import Output, say
from cmtrace.host.widths import cut, width_of, wrap
from cmtrace.model.batch import Batch, Health
from cmtrace.model.filters import Filters
from cmtrace.model.options import Options
from cmtrace.run.status import Status
from cmtrace.tcp.hooks import LIMITS
from cmtrace.views import words
from cmtrace.views.repeats import Repeats
from cmtrace.views.stream import TextStream
from cmtrace.views.terminal import Folding
from cmtrace.views.times import Times
from tests.program import cmtrace, rows
from tests.unit.samples import SERVER, event, recording

REFUSED = {"ok": False, "errno": "ECONNREFUSED", "cause": "no_listener"}
RESET = {"ok": False, "errno": "ECONNRESET", "cause": "peer_reset"}
V6 = [f"2001:db88:85a3:1234:5678:8a2e:3700:733{n}" for n in range(3)]
HOSTILE = "数据库\x1b[2J\n\u202e" + "checkout-api-" * 19 + "x7k2p"


class Terminal:
    """A pseudo-terminal. What was written to `path` is in `raw` and `lines` after the block."""

    def __init__(self, width):
        self._ours, self._theirs = os.openpty()
        self.path = Path(os.ttyname(self._theirs))
        self.resize(width)

    def resize(self, width):
        ioctl(self._ours, termios.TIOCSWINSZ, pack("HH4x", 24, width))

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._reading = self._pool.submit(self._read)
        return self

    def __exit__(self, *exception):
        os.write(self._theirs, b"\0")
        self.raw = self._reading.result(30).decode().replace("\r\n", "\n")
        self._pool.shutdown()
        os.close(self._ours)
        os.close(self._theirs)
        self.text = re.sub(r"\x1b\[\d+m", "", self.raw)
        self.lines = self.text.splitlines()
        self.words = " ".join(self.text.split())

    def _read(self):
        data = b""
        with suppress(OSError):
            while not data.endswith(b"\0"):
                data += os.read(self._ours, 1 << 16)
        return data[:-1]


@pytest.fixture(autouse=True)
def colour(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)


def shown(width, *arguments):
    with Terminal(width) as terminal:
        result = CliRunner().invoke(main, [*map(str, arguments), "-o", str(terminal.path)])
    assert result.exit_code == 0, result.output
    assert max(map(width_of, terminal.lines)) <= width, terminal.text
    return terminal


def deploy(count, gap=0.3):
    """Refusals at both ends, which differ in the client's port and pid, and in their ages."""
    for n in range(count):
        at, detail = n * gap, f"its listener closed {n * 300} {'ms' if n < 4 else 's'} ago"
        unowned = {"pid": None, "comm": None, "conn": None, "ok": False, "cause": "no_listener"}
        yield event("reject", at, SERVER, rport=1024 + n, detail=detail, **unowned)
        yield event(at=at + 0.001, conn=n + 1, pid=n + 1, lport=1024 + n, detail=detail, **REFUSED)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Two hosts, with IPv6, NAT, RDMA, and names that are long, wide and hostile."""
    folder = tmp_path_factory.mktemp("awkward")
    long = {"laddr": V6[0], "raddr": V6[1], "nat_addr": V6[2], "nat_port": 8080, "pid": 4194303}
    long |= {"comm": "数据库服务", "pod": HOSTILE, "detail": f"nothing came from [{V6[1]}]:5432"}
    long |= {"ok": False, "errno": "EHOSTUNREACH", "cause": "retransmit_timeout"}
    rdma = {"proto": "rdma", "device": "mlx5_0", "conn": 3, "lport": 3, "netns_name": "blue"}
    first = [event("socket", state="ESTABLISHED", unsent_bytes=9999, **long)]
    first += [event("socket", state="CONNECT", **rdma), event("close", 1, **long)]
    recording(folder / "a.jsonl", first, "ip-10-0-12-34.eu-west-1.compute.internal")
    second = [event("socket", 0, SERVER, state="LISTEN", raddr=None, rport=None)]
    second += [event(at=2, **rdma), event("accept", 3, SERVER, container="c0ffee12" * 8)]
    recording(folder / "b.jsonl", second, "db")
    return folder


@pytest.mark.parametrize("width", [80, 97, 120, 160])
@pytest.mark.parametrize(
    ("view", "result"),
    [
        ("trace", "EHOSTUNREACH retransmit_timeout"),
        ("trace --time-format iso", "EHOSTUNREACH retransmit_timeout"),
        ("trace --fields pod,netns_name,proto,laddr,raddr,nat_addr,cause", "retransmit_timeout"),
        ("timeline", "EHOSTUNREACH retransmit_timeout"),
        ("sockets", "retransmit_timeout"),
        ("sockets --by laddr,raddr,nat_addr,cause,proto,netns_name", "retransmit_timeout"),
    ],
)
def test_nothing_wraps_and_no_result_or_address_is_cut(awkward, view, result, width):
    terminal = shown(width, *view.split(), "-r", awkward)
    assert result in terminal.words and all(address in terminal.text for address in V6)
    assert terminal.text.count("2001:") == sum(map(terminal.text.count, V6))
    assert "rdma" in terminal.text and "blue" in terminal.text
    assert all(line.isprintable() for line in terminal.lines)


@pytest.mark.parametrize("view", ["trace", "timeline", "sockets", "summary", "latency"])
def test_a_tiny_terminal_still_gets_its_output(awkward, view):
    for width in (1, 20):
        with Terminal(width) as terminal:
            result = CliRunner().invoke(main, [view, "-r", str(awkward), "-o", str(terminal.path)])
        assert result.exit_code == 0 and terminal.words


@seed(1)
@given(st.text("ab 数", max_size=60), st.integers(4, 30))
def test_cutting_and_wrapping_count_cells(text, width):
    lines = wrap(text, width, "  ")
    assert max(map(width_of, [*lines, cut(text, width)])) <= width
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")


def test_the_place_is_the_most_telling_name():
    names = {"pod": "web-1", "container_name": "nginx", "container": "ab" * 32, "netns_name": "x\n"}
    places = [words.place(event(**dict([*names.items()][skip:]))) for skip in range(5)]
    assert places == ["web-1", "nginx", "ab" * 6, r"x\n", None]


def test_a_deploy_is_two_entries_and_two_counts(tmp_path):
    path = recording(tmp_path / "deploy.jsonl", [*deploy(23)])
    terminal = shown(120, "-r", path)
    assert [" ".join(line.split()[1:]) for line in terminal.lines[2:]] == [
        "- - reject 192.0.2.2:5432 <- 192.0.2.1:1024 no_listener",
        "listener closed 0 ms ago",
        "1 psql connect 192.0.2.1:1024 -> 192.0.2.2:5432 ECONNREFUSED no_listener",
        "listener closed 0 ms ago",
        "- - reject 192.0.2.2:5432 <- 192.0.2.1:* no_listener x22 more in 6.30 s",
        "* psql connect 192.0.2.1:* -> 192.0.2.2:5432 ECONNREFUSED no_listener x22 more in 6.30 s",
    ]
    assert shown(80, "-r", path, "--no-fold").text.count("its listener") == 46
    assert cmtrace("-r", path).stdout.count("its listener") == 46
    ladders = shown(80, "timeline", "-r", path).text
    assert ladders.count("verdict") + sum(map(int, re.findall(r"(\d+) more ladder", ladders))) == 23
    assert ladders.count("verdict") == 1


@pytest.mark.parametrize(
    "change",
    [{"raddr": "192.0.2.9"}, {"port": 1}, {"comm": "x"}, {"pod": "x"}, {"proto": "rdma"},
     {"cause": "refused"}, {"harmless": "probe"}, {"detail": "it was killed"}, {"host": "x"}],
)  # fmt: skip
def test_what_differs_in_more_than_its_figures_is_no_repeat(change):
    repeats = Repeats(of_successes=True)
    events = [event(**REFUSED), event(**REFUSED | change), event(**REFUSED)]
    assert [repeats.absorbs(each) for each in events] == [False, False, True]


@seed(1)
@given(st.lists(st.tuples(st.floats(0, 70), st.integers(1, 2), st.booleans(), st.integers(1, 9))))
def test_every_event_is_shown_or_counted_once(script):
    repeats, at, told = Repeats(of_successes=True), 0, 0
    for pause, port, ok, count in script:
        at += pause**3 / 4900
        each = event(at=at, port=port, ok=ok, count=count)
        told += sum(run.count for run in repeats.due(each.time_ns))
        told += 0 if repeats.absorbs(each) else count
    assert told + sum(run.count for run in repeats.rest()) == sum(step[3] for step in script)


def test_a_burst_of_successes_folds_and_keeps_its_slowest(tmp_path):
    events = [
        event(at=n / 100, lport=1 + n, handshake_ns=10**9 if n == 20 else 9) for n in range(50)
    ]
    path = recording(tmp_path / "burst.jsonl", events)
    terminal = shown(120, "-r", path)
    assert terminal.text.count("connect") == 6 and "x45 more" in terminal.text
    assert "slowest 1.00 s" in terminal.text


def test_a_jobs_queue_pairs_fold_by_device(tmp_path):
    verbs = {"proto": "rdma", "via": "verbs", "lport": None, "rport": None, "port": None}
    verbs |= {"ok": False, "cause": "bad_gid", "qp_type": "RC"}
    events = [
        event(at=n / 100, qpn=100 + n, device=f"mlx5_{n % 2}", detail=f"no GID at {n}", **verbs)
        for n in range(40)
    ]
    text = shown(120, "-r", recording(tmp_path / "job.jsonl", events)).text
    assert text.count("x19 more") == 2 and "RC qp 101, mlx5_1" in text


def test_the_footer_has_the_count_at_once_and_gives_way(monkeypatch):
    monkeypatch.setattr(os, "tcgetpgrp", lambda fd: os.getpgrp())
    with Terminal(80) as terminal:
        output = Output(terminal.path)
        stream = TextStream(output, Times("clock"), folding=Folding(footer=True))
        stream.add(Batch([*deploy(3)]))
        say("a warning")
        output.print("after it")
        terminal.resize(160)
        stream.finish()
        output.close()
    assert "repeating: reject no_listener x2, connect no_listener x2\r\x1b[Kafter" in terminal.text
    assert terminal.text.index("CONNECTION") < terminal.text.index("LOCAL")


@pytest.mark.parametrize("view", ["trace", "timeline"])
def test_a_harmless_failure_is_marked_and_not_red(tmp_path, view):
    for harmless in ("deliberate_reset", None):
        path = recording(
            tmp_path / f"{harmless}.jsonl", [event("close", harmless=harmless, **RESET)]
        )
        terminal = shown(80, view, "-r", path)
        assert ("(harmless: deliberate_reset)" in terminal.words) == bool(harmless)
        assert ("\x1b[31m" in terminal.raw) != bool(harmless)


def test_a_pipe_has_the_place_and_the_protocol_after_its_columns(tmp_path):
    events = [event(), event(proto="rdma"), event(container_name="db\x1b", proto="rdma")]
    events.append(event("socket", state="CLOSE_WAIT", pod="web-1"))
    path = recording(tmp_path / "placed.jsonl", events)
    plain, *others = cmtrace("-r", path).stdout.splitlines()[2:]
    assert others == [f"{plain} [rdma]", rf"{plain} [rdma, in db\x1b]"]
    assert cmtrace("sockets", "-r", path).stdout.endswith(" [in web-1]\n")


def test_fields_pick_the_columns_in_every_format(tmp_path):
    events = [
        event(container_name="=db", count=3, **REFUSED),
        event("lost", 1, {}, count=2),
        event(),
    ]
    asked = ("-r", recording(tmp_path / "f.jsonl", events), "--fields", "container_name,cause,port")
    assert rows("trace", *asked, "-c", 1) == [
        {"container_name": "=db", "cause": "no_listener", "port": 5432}
    ]
    table = cmtrace(*asked, "--format", "csv")
    assert table.stdout == "container_name,cause,port\n'=db,no_listener,5432\n,,5432\n"
    assert "2 events more" in table.stderr and "2 events had been lost" in table.stderr
    assert [line.split() for line in cmtrace(*asked).stdout.splitlines()] == [
        ["CONTAINER_NAME", "CAUSE", "PORT"],
        ["=db", "no_listener", "5432"],
        ["-", "-", "5432"],
    ]


@pytest.mark.parametrize("view", ["trace", "summary", "timeline"])
def test_json_is_short_for_its_format(awkward, view):
    long = cmtrace(view, "-r", awkward, "--format", "json").stdout
    assert cmtrace(view, "-r", awkward, "--json").stdout == long != ""


def test_latency_says_what_it_leaves_out(awkward):
    assert "name lookups" in cmtrace("latency", "-r", awkward).stderr


def test_a_note_wraps_between_words(monkeypatch):
    note = "these go unseen: " + "older cgroups, " * 12 + "/a/path" * 20
    with Terminal(80) as terminal, terminal.path.open("w") as stderr:
        monkeypatch.setattr("sys.stderr", stderr)
        say(note)
        monkeypatch.undo()
    assert terminal.words == f"cmtrace: {note}" and max(map(len, terminal.lines[:-1])) <= 80


def fake_live(filters, hooks):
    session = SimpleNamespace(filters=filters, options=Options(), refusals=Counter)
    session.engine = SimpleNamespace(name="libbpf")
    probing = {name: SimpleNamespace(hooks=kind) for name, kind in hooks.items()}
    notes = [LIMITS[hooks["tcp"]], "another note"]
    return SimpleNamespace(
        session=session,
        traced=[*hooks],
        probing=probing,
        notes=notes,
        health=Health,
        pending_attempts=list,
    )


@pytest.mark.parametrize("rdma", [{}, {"rdma": "tracepoint"}])
@pytest.mark.parametrize("hooks", LIMITS)
def test_the_banner_is_one_short_line(capsys, hooks, rdma):
    Status(fake_live(Filters(), {"tcp": hooks} | rdma)).say_banner()
    banner, note = capsys.readouterr().err.splitlines()
    assert len(banner) <= 80 and "`cmtrace doctor`" in banner and note.endswith("another note")


@pytest.mark.parametrize(
    ("filters", "events", "last"),
    [
        (Filters(pid=(7,)), [], "made no connection; name lookups (DNS) are not traced"),
        (Filters(pid=(7,), failed=True), [], "no such event; name lookups (DNS) are not traced"),
        (Filters(), [event(**RESET), event(harmless="probe", count=2, **RESET)],
         "3 failed (2 harmless), 0 lost"),
    ],
)  # fmt: skip
def test_the_closing_words(capsys, filters, events, last):
    status = Status(fake_live(filters, {"tcp": "syscall"}), of_command=True)
    status.add(Batch(events))
    status.finish()
    assert capsys.readouterr().err.endswith(f"{last}\n")
